//! Copies of a replay at earlier counts, within a limit on their memory.
//!
//! A checkpoint is a fork of the sandbox, and costs the pages that the replay writes afterwards.
//! The first one is never dropped, so every later count can be reached again.

use std::collections::BTreeMap;
use std::time::Duration;

use pinball_guest::Count;

use crate::{Error, Session};

/// What checkpoints may take, unless the user says otherwise.
pub const CHECKPOINT_MEMORY: u64 = 1 << 30;
/// The time of replaying between two checkpoints.
pub(super) const INTERVAL: Duration = Duration::from_millis(200);
const MOST_CHECKPOINTS: usize = 100;

/// The checkpoints of one process. They are densest near the one that was added last.
pub struct Checkpoints {
    sessions: BTreeMap<Count, Session>,
    limit: u64,
    /// An upper bound on their memory, which is measured only once this passes the limit.
    estimate: u64,
}

/// A figure of the kernel's summary of a sandbox's memory, in bytes.
fn memory(session: &Session, field: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", session.sandbox_id()));
    let text = text.unwrap_or_default();
    let figure = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    figure.and_then(|kilobytes| kilobytes.parse().ok()).map_or(0, |kilobytes: u64| kilobytes << 10)
}

impl Checkpoints {
    /// All but the first may take `limit` bytes.
    pub fn new(limit: u64) -> Self {
        Self { sessions: BTreeMap::new(), limit, estimate: 0 }
    }

    /// Keeps a copy of `live`, which must have just reached its count: before any switch or signal.
    pub fn add(&mut self, live: &mut Session) -> Result<(), Error> {
        let count = live.count();
        if self.sessions.contains_key(&count) {
            return Ok(());
        }
        // No other checkpoint shares these pages.
        self.estimate += memory(live, "Private_Dirty:");
        self.sessions.insert(count, live.fork()?);
        if self.sessions.len() > MOST_CHECKPOINTS {
            self.drop_least_useful(count);
        }
        while self.estimate > self.limit && self.sessions.len() > 1 {
            self.estimate = self.bytes();
            if self.estimate > self.limit {
                (0..self.sessions.len().div_ceil(4)).for_each(|_| self.drop_least_useful(count));
            }
        }
        Ok(())
    }

    /// Drops all that there are, and makes a copy of `live` the first.
    pub fn restart(&mut self, live: &mut Session) -> Result<(), Error> {
        *self = Self::new(self.limit);
        self.add(live)
    }

    /// Drops the one whose loss leaves the smallest gap, for its distance from `now`.
    fn drop_least_useful(&mut self, now: Count) {
        let counts: Vec<_> = self.sessions.keys().copied().chain([Count::MAX]).collect();
        let worth =
            |near: &[Count]| (near[2] - near[0]) as f64 / (near[1].0.abs_diff(now.0) as f64).sqrt();
        let least = counts.windows(3).min_by(|one, other| worth(one).total_cmp(&worth(other)));
        least.into_iter().for_each(|near| _ = self.sessions.remove(&near[1]));
    }

    /// The counts of those at or before `count`, the nearest first.
    pub fn up_to(&self, count: Count) -> impl Iterator<Item = Count> {
        self.sessions.range(..=count).rev().map(|(&count, _)| count)
    }

    /// A copy of the nearest one at or before `count`, with the settings that it was taken with.
    pub fn restore(&mut self, count: Count) -> Result<Session, Error> {
        let nearest = self.sessions.range_mut(..=count).next_back();
        nearest.ok_or_else(|| Error::sandbox("its first checkpoint is gone"))?.1.fork()
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.sessions.len()
    }

    /// The memory that counts towards the limit.
    pub fn bytes(&self) -> u64 {
        self.sessions.values().skip(1).map(|it| memory(it, "Pss_Anon:")).sum()
    }
}
