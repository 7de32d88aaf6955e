//! What a run reports to its caller, in the order in which it happened.

use pinball_format::event::{Event, Registers, Task};
use pinball_guest::{Count, GuestAddr};
use pinball_protocol::{Moment, Output, unpack_count};

use crate::Error;

/// Hears what a run reports, in the order in which it happened. An error ends the run, and the
/// session with it.
pub trait Listener {
    /// Output of any process of the stream. One output may come in several parts.
    fn output(&mut self, _output: Output, _data: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    /// Whole records of the trace (see `pinball_engine::observe`), as little-endian words.
    fn trace(&mut self, _words: &[[u8; 8]]) -> Result<(), Error> {
        Ok(())
    }

    /// The bounds of the functions that reach into a page, in rising order.
    fn function_bounds(&mut self, _page: GuestAddr) -> Vec<u64> {
        Vec::new()
    }

    /// An event that is about to be applied.
    fn event(&mut self, _at: Moment, _event: &Event) -> Result<(), Error> {
        Ok(())
    }

    /// With counted blocks: a slice that has ended at `count`.
    fn slice(&mut self, _count: Count, _blocks: SliceCounts) -> Result<(), Error> {
        Ok(())
    }

    /// With samples: the timer has fired.
    fn sample(&mut self, _task: Task, _sample: pinball_protocol::Sample) {}

    /// With events: the name of a task that is about to die, followed by zeros.
    fn last_name(&mut self, _task: Task, _name: [u8; 16]) {}

    /// A long run has come to this count of this process. It is told about ten times a second.
    fn progress(&mut self, _process: u32, _count: Count) -> Result<(), Error> {
        Ok(())
    }

    /// A task is about to run a probed instruction.
    fn probe(&mut self, _task: Task, _count: Count, _registers: &Registers) -> Result<(), Error> {
        Ok(())
    }
}

/// The instructions of one slice by block number, in rising order.
pub struct SliceCounts<'a>(&'a [[u8; 12]]);

impl<'a> SliceCounts<'a> {
    pub(super) fn new(packed: &'a [u8]) -> Self {
        Self(packed.as_chunks().0)
    }

    /// Each number, with its instructions.
    pub fn iter(&self) -> impl Iterator<Item = (u32, u64)> {
        self.0.iter().map(unpack_count)
    }
}

/// Hears nothing.
impl Listener for () {}
