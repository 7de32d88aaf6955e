//! Block vectors from a replay, in slices of exactly the same number of instructions.

use std::io::{self, Write};
use std::sync::Arc;

use pinball_format::event::Task;
use pinball_replayer::{
    Blocks, Error, Goal, Listener, Observation, Recording, Session, SliceCounts, ThreadClock,
};

use crate::bb::{BlockCount, write_slice};

pub const DEFAULT_SLICE_SIZE: u64 = 30_000_000;
const SLICES_AT_ONCE: usize = 1024;

/// Whose instructions are counted, and how many make a slice.
#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    pub process: u32,
    /// `None` for all of them, in recorded order.
    pub thread: Option<u32>,
    pub slice_size: u64,
}

/// Whether a thread runs any instruction. A region keeps its source's numbers, which leaves gaps.
pub fn has_thread(recording: &Recording, process: u32, thread: u32) -> Result<bool, Error> {
    Ok(ThreadClock::new(recording, Task { process, thread })?.count_at(1)?.is_some())
}

/// Writes a `.bb` file, and returns the instructions in it. `progress` hears the process's count.
pub fn write(
    recording: &Arc<Recording>,
    slicing: Slicing,
    out: &mut impl Write,
    progress: impl FnMut(u64),
) -> Result<u64, Error> {
    for_each_slice(recording, slicing, |blocks| write_slice(out, blocks), progress)
}

/// As [`write()`]. The replay goes on while `each` runs.
pub fn for_each_slice(
    recording: &Arc<Recording>,
    Slicing { process, thread, slice_size }: Slicing,
    each: impl FnMut(&[BlockCount]) -> io::Result<()>,
    progress: impl FnMut(u64),
) -> Result<u64, Error> {
    let mut session = Session::open(recording, process)?;
    let observation = Observation { blocks: Blocks::Counted, thread, ..Observation::default() };
    session.observe(Observation { process: Some(process), ..observation })?;
    let first = session.position().map_or(0, |halt| halt.count);
    let clock = thread.map(|thread| ThreadClock::new(recording, Task { process, thread }));
    let mut clock = clock.transpose()?;
    let mut ends =
        (1..).map_while(|slices| slice_size.checked_mul(slices)).map_while(
            |own| match &mut clock {
                Some(clock) => clock.count_at(own).transpose(),
                None => first.checked_add(own).map(Ok),
            },
        );
    let mut taker = Taker { each, progress, blocks: Vec::new(), total: 0 };
    while !session.is_over() {
        let next: Vec<u64> = ends.by_ref().take(SLICES_AT_ONCE).collect::<Result<_, _>>()?;
        let count = next.get(SLICES_AT_ONCE - 1).map(|&last| (process, last));
        session.set_slice_ends(next)?;
        session.run(Goal { count, ..Goal::default() }, &mut taker)?;
    }
    session.end_slice(&mut taker)?;
    Ok(taker.total)
}

struct Taker<Each, Progress> {
    each: Each,
    progress: Progress,
    blocks: Vec<BlockCount>,
    total: u64,
}

impl<Each, Progress> Listener for Taker<Each, Progress>
where
    Each: FnMut(&[BlockCount]) -> io::Result<()>,
    Progress: FnMut(u64),
{
    fn slice(&mut self, count: u64, blocks: SliceCounts) -> Result<(), Error> {
        (self.progress)(count);
        self.blocks.clear();
        self.blocks.extend(blocks.iter().map(|(block, instructions)| {
            self.total = self.total.saturating_add(instructions);
            BlockCount { block: block.into(), instructions }
        }));
        if self.blocks.is_empty() {
            Ok(())
        } else {
            (self.each)(&self.blocks).map_err(Error::Output)
        }
    }
}
