//! Block vectors from a replay, in slices of exactly the same number of instructions.

use std::io::Write;
use std::sync::Arc;

use pinball_format::event::Task;
use pinball_replayer::{Error, Goal, Observation, Recording, Session, ThreadClock};
use rustc_hash::FxHashMap;

use crate::bb::{BlockCount, write_slice};

pub const DEFAULT_SLICE_SIZE: u64 = 30_000_000;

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
    Slicing { process, thread, slice_size }: Slicing,
    out: &mut impl Write,
    mut progress: impl FnMut(u64),
) -> Result<u64, Error> {
    let mut session = Session::open(recording, process)?;
    let observation = Observation { counts: true, thread, ..Observation::default() };
    session.observe(Observation { process: Some(process), ..observation })?;
    let first = session.position().map_or(0, |halt| halt.count);
    let clock = thread.map(|thread| ThreadClock::new(recording, Task { process, thread }));
    let mut clock = clock.transpose()?;
    let (mut numbers, mut total) = (FxHashMap::default(), 0u64);
    while !session.is_over() {
        let own = total.saturating_add(slice_size);
        let end = match &mut clock {
            Some(clock) => clock.count_at(own)?,
            None => first.checked_add(own),
        };
        let goal = Goal { count: end.map(|end| (process, end)), ..Goal::default() };
        progress(session.run(goal, &mut ())?.count);
        let blocks = number(session.take_counts()?, &mut numbers);
        if !blocks.is_empty() {
            total += blocks.iter().map(|block| block.instructions).sum::<u64>();
            write_slice(out, &blocks).map_err(Error::Output)?;
        }
    }
    Ok(total)
}

/// Blocks are numbered from 1, slice by slice as they first occur.
fn number(counts: Vec<(u64, u64)>, numbers: &mut FxHashMap<u64, u64>) -> Vec<BlockCount> {
    Vec::from_iter(counts.into_iter().map(|(address, instructions)| {
        let next = numbers.len() as u64 + 1;
        BlockCount { block: *numbers.entry(address).or_insert(next), instructions }
    }))
}
