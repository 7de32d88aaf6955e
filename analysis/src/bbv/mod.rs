//! Block vectors from a replay, in slices of exactly the same number of instructions.
//!
//! A long run is replayed in parts, side by side, each from a checkpoint.

mod parts;

use std::io;

use pinball_replayer::{Count, Error, Listener, SliceCounts};

use crate::bb::{self, BlockCount};
use crate::regions::markers::{Counter, Ledger};
use crate::regions::runs::Runs;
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
    /// How many replays may run at once. The vectors do not depend on it.
    pub jobs: usize,
}

/// Replays the process, and returns what a search for markers can start from. The replay goes on
/// while `each` takes a slice. `progress` is given a count of the process.
pub fn for_each_slice(
    subject: &Subject,
    slicing: Slicing,
    mut each: impl FnMut(&[BlockCount]) -> io::Result<()>,
    mut progress: impl FnMut(u64),
) -> Result<Ledger, Error> {
    let mut emit = |blocks: &mut Vec<BlockCount>| {
        bb::fit_line(blocks);
        if blocks.is_empty() { Ok(()) } else { each(blocks).map_err(Error::Output) }
    };
    let parts = parts::plan(subject, slicing)?;
    let [whole] = &parts[..] else {
        return parts::replay_side_by_side(subject, slicing, &parts, emit, progress);
    };
    let (mut blocks, mut ledger) = (Vec::new(), Ledger::default());
    let take = |count: Count, counts: SliceCounts| {
        progress(count.0);
        blocks.clear();
        blocks.extend(counts.iter().map(|(block, sum)| BlockCount::new(block, sum)));
        emit(&mut blocks)
    };
    replay_part(subject, slicing, whole, &mut ledger, take).map(|_| ledger)
}

/// Replays from the first of `stations` to the last, and adds the runs between them to `ledger`.
fn replay_part(
    subject: &Subject,
    Slicing { thread, slice_size, .. }: Slicing,
    stations: &[u64],
    ledger: &mut Ledger,
    take: impl FnMut(Count, SliceCounts) -> Result<(), Error>,
) -> Result<Counter, Error> {
    let (first, mut listener) = (stations[0], SliceListener(take));
    let mut counter = Counter::open_at(&subject.recording, (subject.index(), thread), first)?;
    let mut clock = thread.map(|thread| subject.clock(thread)).transpose()?;
    let owns = (1..).map_while(|slices| slice_size.checked_mul(slices));
    let mut ends = owns
        .map_while(|own| match &mut clock {
            Some(clock) => clock.count_at(own).transpose(),
            None => first.checked_add(own).map(Ok),
        })
        .peekable();
    for &station in &stations[1..] {
        let (mut runs, mut goal) = (Runs::default(), first);
        while goal < station && !counter.session.is_over() {
            let is_due = |end: &Result<u64, _>| !matches!(*end, Ok(end) if end > station);
            let next = std::iter::from_fn(|| ends.next_if(is_due)).take(SLICES_AT_ONCE);
            let next: Vec<Count> = next.map(|end| end.map(Count)).collect::<Result<_, _>>()?;
            goal = next.get(SLICES_AT_ONCE - 1).map_or(station, |last| last.0);
            counter.session.set_slice_ends(next)?;
            counter.run_adding(goal, &mut runs, &mut listener)?;
        }
        ledger.add(station, runs);
    }
    counter.session.end_slice(&mut listener).map(|()| counter)
}

struct SliceListener<Take>(Take);

impl<Take: FnMut(Count, SliceCounts) -> Result<(), Error>> Listener for SliceListener<Take> {
    fn slice(&mut self, count: Count, blocks: SliceCounts) -> Result<(), Error> {
        (self.0)(count, blocks)
    }
}
