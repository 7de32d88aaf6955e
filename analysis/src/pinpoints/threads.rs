//! How the instructions of a stretch of a run are shared among its threads.

use std::collections::BTreeMap;
use std::ops::Range;

use pinball_replayer::history::Timeline;
use pinball_replayer::{Count, Error};

use crate::subject::Subject;

/// A thread with less of a region than this gets no trace, nor a warm-up of its own.
const SMALLEST_SHARE: f64 = 0.01;

/// Every turn of a process's threads, in order.
pub struct Turns(Vec<(u32, Range<u64>)>);

impl Turns {
    /// Reads them from the events, with no replay.
    pub fn of(subject: &Subject) -> Result<Self, Error> {
        let timeline = Timeline::read(&subject.recording, subject.index())?;
        let all = timeline.turns_before(Count(subject.process.instructions));
        let mut turns = Vec::from_iter(all.map(|(thread, it)| (thread, it.start.0..it.end.0)));
        turns.reverse();
        Ok(Self(turns))
    }

    /// The threads that matter in a region, each with its instructions there, the busiest first.
    pub fn busy_in(&self, region: &Range<u64>) -> Vec<(u32, u64)> {
        let mut totals = BTreeMap::<u32, u64>::new();
        for (thread, turn) in &self.0 {
            *totals.entry(*thread).or_default() +=
                turn.end.min(region.end).saturating_sub(turn.start.max(region.start));
        }
        let mut busy = Vec::from_iter(totals);
        busy.sort_by_key(|&(_, ran)| std::cmp::Reverse(ran));
        let least = SMALLEST_SHARE * (region.end - region.start) as f64;
        busy.truncate(busy.partition_point(|&(_, ran)| ran as f64 >= least).max(1));
        busy
    }

    /// The count from which a thread runs `warmup` instructions before `start`, or all that it has.
    pub fn warmup_start(&self, thread: u32, start: u64, warmup: u64) -> u64 {
        let (mut first, mut left) = (start, warmup);
        let earlier =
            self.0.iter().rev().filter(|(own, turn)| *own == thread && turn.start < start);
        for (_, turn) in earlier {
            if left == 0 {
                break;
            }
            let end = turn.end.min(start);
            let taken = left.min(end.saturating_sub(turn.start));
            (first, left) = (end - taken, left - taken);
        }
        first
    }
}
