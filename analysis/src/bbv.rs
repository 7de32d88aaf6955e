//! Block vectors from a replay, in slices of exactly the same number of instructions.

use std::io;

use pinball_replayer::{Blocks, Count, Error, Goal, Listener, Observation, SliceCounts};

use crate::bb::{self, BlockCount};
use crate::subject::Subject;

pub const DEFAULT_SLICE_SIZE: u64 = 30_000_000;
/// How many ends of slices the sandbox is told at a time.
const SLICES_AT_ONCE: usize = 1024;

/// Whose instructions are counted, and how many make a slice.
#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    /// `None` for all of the process's threads, in recorded order.
    pub thread: Option<u32>,
    pub slice_size: u64,
}

/// Replays the process, and returns its instructions. The replay goes on while `each` takes a
/// slice. `progress` is given the process's count.
pub fn for_each_slice(
    subject: &Subject,
    Slicing { thread, slice_size }: Slicing,
    each: impl FnMut(&[BlockCount]) -> io::Result<()>,
    progress: impl FnMut(u64),
) -> Result<u64, Error> {
    let (mut session, process) = (subject.open()?, subject.index());
    let observation = Observation { blocks: Blocks::Counted, thread, ..Observation::default() };
    session.observe(Observation { process: Some(process), ..observation })?;
    let first = session.count().0;
    let mut clock = thread.map(|thread| subject.clock(thread)).transpose()?;
    let mut ends =
        (1..).map_while(|slices| slice_size.checked_mul(slices)).map_while(
            |own| match &mut clock {
                Some(clock) => clock.count_at(own).transpose(),
                None => first.checked_add(own).map(Ok),
            },
        );
    let mut listener = SliceListener { each, progress, blocks: Vec::new(), total: 0 };
    while !session.is_over() {
        let next = ends.by_ref().take(SLICES_AT_ONCE).map(|end| end.map(Count));
        let next: Vec<Count> = next.collect::<Result<_, _>>()?;
        let count = next.get(SLICES_AT_ONCE - 1).map(|&last| (process, last));
        session.set_slice_ends(next)?;
        session.run(Goal { count, ..Goal::default() }, &mut listener)?;
    }
    session.end_slice(&mut listener)?;
    Ok(listener.total)
}

struct SliceListener<Each, Progress> {
    each: Each,
    progress: Progress,
    blocks: Vec<BlockCount>,
    total: u64,
}

impl<Each, Progress> Listener for SliceListener<Each, Progress>
where
    Each: FnMut(&[BlockCount]) -> io::Result<()>,
    Progress: FnMut(u64),
{
    fn slice(&mut self, count: Count, blocks: SliceCounts) -> Result<(), Error> {
        (self.progress)(count.0);
        self.blocks.clear();
        self.blocks.extend(blocks.iter().map(|(block, instructions)| {
            self.total = self.total.saturating_add(instructions);
            BlockCount { block: block.into(), instructions }
        }));
        bb::fit_line(&mut self.blocks);
        if self.blocks.is_empty() {
            Ok(())
        } else {
            (self.each)(&self.blocks).map_err(Error::Output)
        }
    }
}
