//! Cuts a run into parts at its checkpoints, replays them side by side, and joins their vectors.
//!
//! Which block a stepped instruction counts for depends on where a replay began. So the parts follow
//! from the pinball alone, and any number of jobs gives the same vectors.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pinball_replayer::{Count, Error, SliceCounts};
use rustc_hash::FxHashMap;

use super::{Slicing, replay_part};
use crate::bb::BlockCount;
use crate::regions::markers::{Ledger, WORTH_A_REPLAY};
use crate::subject::Subject;

/// Each station keeps the runs of all code that ran since the last.
const MOST_STATIONS: u64 = 128;
const MOST_PARTS: u64 = 64;
/// Between two reports of progress.
const PATIENCE: Duration = Duration::from_millis(100);

/// The parts, each as its *stations*: counts at which a slice begins soon after a checkpoint. A part
/// ends at the first station of the next.
pub fn plan(subject: &Subject, slicing: Slicing) -> Result<Vec<Vec<u64>>, Error> {
    let (first, total) = (subject.process.first_count, subject.instructions());
    // The slices of one thread end at counts that only the events before them give.
    let checkpoints = match slicing.thread {
        None => subject.recording.checkpoints(subject.index())?,
        Some(_) => Vec::new(),
    };
    let mut stations = vec![0];
    for count in checkpoints {
        let own = count.0.saturating_sub(first).checked_next_multiple_of(slicing.slice_size);
        let least = stations[stations.len() - 1] + total / MOST_STATIONS;
        stations.extend(own.filter(|&own| least < own && own < total));
    }
    // A power of two keeps the usual numbers of cores busy to the end.
    let number = 1 << (total / WORTH_A_REPLAY).clamp(1, MOST_PARTS).ilog2();
    let nearest = |at: u64| (0..stations.len()).min_by_key(|&it| stations[it].abs_diff(at));
    let mut starts = Vec::from_iter((0..number).filter_map(|part| nearest(total / number * part)));
    starts.push(stations.len());
    starts.dedup();
    let counts = Vec::from_iter(stations.iter().map(|own| first + own).chain([u64::MAX]));
    Ok(starts.windows(2).map(|pair| counts[pair[0]..=pair[1]].to_vec()).collect())
}

/// What the replay of one part has found.
#[derive(Default)]
struct Gathered {
    slices: Vec<Vec<BlockCount>>,
    /// The address that each of its block numbers stands for, from 1.
    names: Vec<u64>,
    ledger: Ledger,
}

/// What the jobs share.
struct Work<'a> {
    subject: &'a Subject,
    slicing: Slicing,
    parts: &'a [Vec<u64>],
    next: AtomicUsize,
    replayed: AtomicU64,
    is_called_off: AtomicBool,
}

impl Work<'_> {
    /// Replays the first part that no job has taken.
    fn next_part(&self) -> Option<(usize, Result<Gathered, Error>)> {
        let number = self.next.fetch_add(1, Relaxed);
        let stations = self.parts.get(number).filter(|_| !self.is_called_off.load(Relaxed))?;
        Some((number, self.gather(stations)))
    }

    fn gather(&self, stations: &[u64]) -> Result<Gathered, Error> {
        let (Gathered { mut slices, mut ledger, .. }, mut reached) =
            (Gathered::default(), stations[0]);
        let take = |count: Count, counts: SliceCounts| {
            let before = std::mem::replace(&mut reached, count.0);
            self.replayed.fetch_add(count.0.saturating_sub(before), Relaxed);
            slices.push(counts.iter().map(|(block, sum)| BlockCount::new(block, sum)).collect());
            if self.is_called_off.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
        };
        let mut counter = replay_part(self.subject, self.slicing, stations, &mut ledger, take)?;
        let names = counter.session.block_names()?.into_iter().map(|it| it.0).collect();
        Ok(Gathered { slices, names, ledger })
    }
}

/// Gives `emit` the slices of all parts in order, with blocks numbered as they first run.
pub fn replay_side_by_side(
    subject: &Subject,
    slicing: Slicing,
    parts: &[Vec<u64>],
    mut emit: impl FnMut(&mut Vec<BlockCount>) -> Result<(), Error>,
    mut progress: impl FnMut(u64),
) -> Result<Ledger, Error> {
    let (next, replayed, is_called_off) = Default::default();
    let work = &Work { subject, slicing, parts, next, replayed, is_called_off };
    let (mut ledger, mut numbers) = (Ledger::default(), FxHashMap::default());
    let (sender, results) = mpsc::channel::<(usize, Result<Gathered, Error>)>();
    let mut join = move || {
        let mut early = BTreeMap::new();
        for number in 0..parts.len() {
            let mut part = loop {
                if let Some(part) = early.remove(&number) {
                    break part;
                }
                match results.recv_timeout(PATIENCE) {
                    Ok((number, part)) => _ = early.insert(number, part?),
                    Err(RecvTimeoutError::Timeout) => {}
                    // A job has panicked, which the scope passes on.
                    Err(RecvTimeoutError::Disconnected) => return Err(Error::Interrupted),
                }
                progress(subject.process.first_count.saturating_add(work.replayed.load(Relaxed)));
            };
            renumber(&mut part, &mut numbers);
            part.slices.iter_mut().try_for_each(&mut emit)?;
            ledger.append(part.ledger);
        }
        Ok(std::mem::take(&mut ledger))
    };
    thread::scope(|scope| {
        for sender in vec![sender; slicing.jobs.clamp(1, parts.len())] {
            let done = std::iter::from_fn(|| work.next_part());
            scope.spawn(move || done.for_each(|result| _ = sender.send(result)));
        }
        let joined = join();
        work.is_called_off.store(true, Relaxed);
        joined
    })
}

/// Replaces a part's own block numbers by those of the whole run, which `numbers` has by address.
fn renumber(part: &mut Gathered, numbers: &mut FxHashMap<u64, u64>) {
    let mut known = vec![0; part.names.len()];
    for slice in &mut part.slices {
        slice.retain(|it| (1..=known.len() as u64).contains(&it.block));
        for BlockCount { block, .. } in slice.iter_mut() {
            let (own, next) = (*block as usize - 1, numbers.len() as u64 + 1);
            if known[own] == 0 {
                known[own] = *numbers.entry(part.names[own]).or_insert(next);
            }
            *block = known[own];
        }
        slice.sort_unstable_by_key(|it| it.block);
    }
}
