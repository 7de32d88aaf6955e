//! Copies of a replay at earlier counts: dense near where it stands, and within a memory limit.

use std::collections::BTreeMap;

use crate::{Error, Session};

const MOST_CHECKPOINTS: usize = 100;

pub struct Checkpoints {
    sessions: BTreeMap<u64, Session>,
    limit: u64,
    /// At least what they take: it is only measured once this passes the limit.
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
    pub fn new(limit: u64) -> Self {
        Self { sessions: BTreeMap::new(), limit, estimate: 0 }
    }

    /// `live` must stand at `count`, before any switch or signal. The first checkpoint always stays.
    pub fn add(&mut self, count: u64, live: &mut Session) -> Result<(), Error> {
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
            self.estimate = self.sessions.values().skip(1).map(|it| memory(it, "Pss_Anon:")).sum();
            if self.estimate > self.limit {
                (0..self.sessions.len().div_ceil(4)).for_each(|_| self.drop_least_useful(count));
            }
        }
        Ok(())
    }

    /// Drops the one that leaves the smallest gap, for its distance from `now`.
    fn drop_least_useful(&mut self, now: u64) {
        let counts: Vec<_> = self.sessions.keys().copied().chain([u64::MAX]).collect();
        let worth =
            |near: &[u64]| (near[2] - near[0]) as f64 / (near[1].abs_diff(now) as f64).sqrt();
        let least = counts.windows(3).min_by(|one, other| worth(one).total_cmp(&worth(other)));
        least.into_iter().for_each(|near| _ = self.sessions.remove(&near[1]));
    }

    /// The counts of those at or before `count`, the nearest first.
    pub fn up_to(&self, count: u64) -> impl Iterator<Item = u64> {
        self.sessions.range(..=count).rev().map(|(&count, _)| count)
    }

    /// A copy of the nearest one at or before `count`.
    pub fn restore(&mut self, count: u64) -> Result<Session, Error> {
        let nearest = self.sessions.range_mut(..=count).next_back();
        nearest.ok_or_else(|| Error::sandbox("its first checkpoint is gone"))?.1.fork()
    }

    pub fn summary(&self) -> (usize, u64) {
        (
            self.sessions.len(),
            self.sessions.values().skip(1).map(|it| memory(it, "Pss_Anon:")).sum(),
        )
    }
}
