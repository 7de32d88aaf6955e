//! Block vectors from a replay, in slices of exactly the same number of instructions.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::thread;

use pinball_format::event::Task;
use pinball_replayer::{Blocks, Error, Goal, Observation, Recording, Session, ThreadClock};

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
    slicing: Slicing,
    out: &mut (impl Write + Send),
    progress: impl FnMut(u64),
) -> Result<u64, Error> {
    for_each_slice(recording, slicing, |blocks| write_slice(out, blocks), progress)
}

/// As [`write()`]. `each` runs on a thread of its own, while the replay goes on.
pub fn for_each_slice(
    recording: &Arc<Recording>,
    slicing: Slicing,
    mut each: impl FnMut(&[BlockCount]) -> io::Result<()> + Send,
    progress: impl FnMut(u64),
) -> Result<u64, Error> {
    let (slices, waiting) = mpsc::sync_channel::<Vec<BlockCount>>(2);
    thread::scope(|scope| {
        let taker = scope.spawn(move || waiting.into_iter().try_for_each(|slice| each(&slice)));
        let total = replay(recording, slicing, slices, progress);
        taker.join().unwrap_or_else(|it| std::panic::resume_unwind(it)).map_err(Error::Output)?;
        total
    })
}

/// Ends early if nobody takes the slices.
fn replay(
    recording: &Arc<Recording>,
    Slicing { process, thread, slice_size }: Slicing,
    slices: mpsc::SyncSender<Vec<BlockCount>>,
    mut progress: impl FnMut(u64),
) -> Result<u64, Error> {
    let mut session = Session::open(recording, process)?;
    let observation = Observation { blocks: Blocks::Counted, thread, ..Observation::default() };
    session.observe(Observation { process: Some(process), ..observation })?;
    let first = session.position().map_or(0, |halt| halt.count);
    let clock = thread.map(|thread| ThreadClock::new(recording, Task { process, thread }));
    let (mut clock, mut total) = (clock.transpose()?, 0u64);
    while !session.is_over() {
        let own = total.saturating_add(slice_size);
        let end = match &mut clock {
            Some(clock) => clock.count_at(own)?,
            None => first.checked_add(own),
        };
        let goal = Goal { count: end.map(|end| (process, end)), ..Goal::default() };
        progress(session.run(goal, &mut ())?.count);
        let counts = session.take_counts()?.into_iter();
        let blocks = counts.map(|(it, instructions)| BlockCount { block: it.into(), instructions });
        let blocks = Vec::from_iter(blocks);
        total += blocks.iter().map(|block| block.instructions).sum::<u64>();
        if !blocks.is_empty() && slices.send(blocks).is_err() {
            break;
        }
    }
    Ok(total)
}
