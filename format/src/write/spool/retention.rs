//! Decides which segments of a spool are still needed.
//!
//! The *span* of a process is the last so many seconds in which it did anything, so that of one that
//! hangs shows how it came to. A process that has ended stays for as long as its end is that recent,
//! or its birth is in its parent's span. A forked child without a checkpoint also *pins* the
//! segments that lead up to its fork.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::spool::{Lineage, SegmentId};

/// What is known about a stream.
pub struct Life {
    pub lineage: Lineage,
    /// The segments that exist. With each that a replay can start from comes when it began.
    pub segments: BTreeMap<u32, Option<Instant>>,
    /// When its last event came.
    pub active_at: Instant,
    /// When it has ended, or will be taken to have.
    pub ended_at: Option<Instant>,
}

pub struct Needed {
    /// For each stream that stays, the first segment of its span.
    spans: BTreeMap<u32, u32>,
    pinned: BTreeSet<SegmentId>,
}

impl Needed {
    /// `lives` are in ascending order, so each parent comes before its children.
    pub fn of<'a>(
        lives: impl Iterator<Item = (u32, &'a Life)>,
        length: Duration,
        now: Instant,
    ) -> Self {
        let lives = BTreeMap::from_iter(lives);
        let mut needed = Self { spans: BTreeMap::new(), pinned: BTreeSet::new() };
        for (&stream, life) in &lives {
            let is_recent = life.ended_at.is_none_or(|end| now.duration_since(end) < length);
            // The first process has the program's exit.
            if stream == 0
                || is_recent
                || life.lineage.born_in.is_some_and(|it| needed.is_in_span(it))
            {
                let is_old = |began: Instant| life.active_at.duration_since(began) >= length;
                let old = life.segments.iter().rfind(|(_, began)| began.is_some_and(is_old));
                let first = old.map(|(&number, _)| number).or(life.segments.keys().next().copied());
                needed.spans.insert(stream, first.unwrap_or(0));
            }
        }
        for (&stream, life) in lives.iter().rev() {
            if let Lineage { born_in: Some((parent, last)), is_forked: true, .. } = life.lineage
                && needed.has((stream, 0))
                && let Some(parents) = lives.get(&parent)
            {
                let start = parents.segments.range(..=last).rfind(|(_, began)| began.is_some());
                let first = start.map_or(0, |(&number, _)| number);
                needed.pinned.extend((first..=last).map(|number| (parent, number)));
            }
        }
        needed
    }

    pub fn is_in_span(&self, (stream, number): SegmentId) -> bool {
        self.spans.get(&stream).is_some_and(|&first| first <= number)
    }

    pub fn has(&self, segment: SegmentId) -> bool {
        self.is_in_span(segment) || self.pinned.contains(&segment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_keeps_each_span_and_what_an_idle_child_needs() {
        let start = Instant::now();
        let at = |seconds: u64| start + Duration::from_secs(seconds);
        let life = |born_in, begins: &[u64], active, end: Option<u64>| Life {
            lineage: Lineage { parent: None, born_in, is_forked: born_in.is_some() },
            segments: (0..).zip(begins.iter().map(|&it| Some(at(it)))).collect(),
            active_at: at(active),
            ended_at: end.map(at),
        };
        let lives = [
            life(None, &[0, 20, 40, 60, 85, 95], 100, None),
            life(Some((0, 0)), &[1], 2, Some(2)),
            life(Some((0, 1)), &[21], 22, None),
            life(Some((0, 2)), &[41, 50, 60], 65, None),
            life(Some((0, 4)), &[86], 87, Some(87)),
        ];
        let needed = Needed::of((0..).zip(&lives), Duration::from_secs(10), at(100));
        let all = (0..)
            .zip(&lives)
            .flat_map(|(stream, it)| it.segments.keys().map(move |&n| (stream, n)));
        let kept = Vec::from_iter(all.filter(|&it| needed.has(it)));
        assert_eq!(kept, [(0, 1), (0, 4), (0, 5), (2, 0), (3, 1), (3, 2), (4, 0)]);
    }
}
