//! A last-level cache of 8 MiB in 16 ways, for code and data, and a predictor of 65,536 counters.
//! The cache is what one core of a simulated machine commonly has, with room to spare. Each line and
//! counter remembers when it was last used.
//!
//! Time is cut into numbered *periods*. A number is smaller than a count, which keeps the tables in
//! the CPU's own caches, and a line that is used again in the same period needs no change.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use pinball_guest::Count;
use serde::{Deserialize, Serialize};

use super::{COLD_COUNTER, Misses, NEXT};

const SETS: usize = 1 << 13;
const WAYS: usize = 16;
const COUNTERS: usize = 1 << 16;
/// The period of what has not been used.
const NEVER: u32 = 0;

/// What the models have counted since they were last asked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reuse {
    /// All misses.
    pub misses: Misses,
    /// Those that might have been hits if the models had started earlier.
    pub cold: Misses,
    /// The hits that depend on a use from before they were last asked, by the count of that use.
    /// The count is rounded down.
    pub hits: Vec<(Count, Misses)>,
}

/// A line's tag in the upper half, and the period of its last use in the lower.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Way(u64);

impl Way {
    /// No address has this tag.
    const EMPTY: Self = Self(u64::MAX << 32);

    #[inline]
    fn new(line: u64, period: u32) -> Self {
        Self((line / SETS as u64) << 32 | u64::from(period))
    }

    fn has_line_of(self, other: Self) -> bool {
        self.0 >> 32 == other.0 >> 32
    }

    fn period(self) -> u32 {
        self.0 as u32
    }
}

pub(crate) struct LargeModels {
    /// The most recently used way of each set. Nearly all accesses end here, so they lie together.
    newest: Box<[Way; SETS]>,
    /// The other ways, the more recently used first.
    older: Box<[[Way; WAYS - 1]; SETS]>,
    /// Two bits of bias, and above them the period of the last use.
    counters: Box<[u32; COUNTERS]>,
    history: usize,
    /// The least instructions in a period.
    precision: u32,
    /// The count at which each period began. The last is the present one.
    starts: Vec<Count>,
    misses: Misses,
    cold: Misses,
    /// [`Reuse::hits`], with one for each period that had ended when the models were last asked.
    hits: Vec<Misses>,
}

/// `Box::new` would first build the table on the stack, which is too small for it.
fn table_of<T: Copy, const N: usize>(value: T) -> Box<[T; N]> {
    vec![value; N].try_into().unwrap_or_else(|_| unreachable!("it has N elements"))
}

impl LargeModels {
    pub fn new(now: Count, precision: u32) -> Self {
        Self {
            newest: table_of(Way::EMPTY),
            older: table_of([Way::EMPTY; WAYS - 1]),
            counters: table_of(COLD_COUNTER.into()),
            history: 0,
            precision,
            starts: vec![Count::ZERO, now],
            misses: Misses::default(),
            cold: Misses::default(),
            hits: vec![Misses::default()],
        }
    }

    fn period(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    /// Begins a new period, if the present one is long enough.
    pub fn reach(&mut self, now: Count) {
        if now >= self.starts[self.period() as usize] + u64::from(self.precision) {
            self.starts.push(now);
        }
    }

    #[inline]
    pub fn access(&mut self, lines: impl Iterator<Item = u64>) {
        let period = self.period();
        for line in lines {
            let (set, way) = (line as usize % SETS, Way::new(line, period));
            if self.newest[set] != way {
                self.promote(set, way);
            }
        }
    }

    #[inline(never)]
    fn promote(&mut self, set: usize, way: Way) {
        let mut moved = core::mem::replace(&mut self.newest[set], way);
        for older in &mut self.older[set] {
            if moved.has_line_of(way) {
                break;
            }
            moved = core::mem::replace(older, moved);
        }
        if !moved.has_line_of(way) {
            self.misses.cache += 1;
            // A set that has filled up would have lost any older line anyway.
            self.cold.cache += u64::from(moved == Way::EMPTY);
        } else if let Some(hits) = self.hits.get_mut(moved.period() as usize) {
            hits.cache += 1;
        }
    }

    /// Takes each branch's address, and 1 if it was taken.
    pub fn predict(&mut self, outcomes: impl Iterator<Item = (usize, usize)>) {
        let (mut history, mut misses, period) = (self.history, 0, self.period());
        for (address, taken) in outcomes {
            let counter = &mut self.counters[(address ^ history) % COUNTERS];
            let (last_used, bias) = (*counter >> 2, *counter as usize % 4);
            *counter = period << 2 | u32::from(NEXT[bias][taken]);
            misses += u64::from(bias >> 1 != taken);
            history = history << 1 | taken;
            if let Some(hits) = self.hits.get_mut(last_used as usize) {
                core::hint::cold_path();
                // A cold counter predicts a branch that is not taken just as well.
                hits.branch += (bias >> 1 & taken) as u64;
                self.cold.branch += (usize::from(last_used == NEVER) & taken) as u64;
            }
        }
        self.history = history;
        self.misses.branch += misses;
    }

    pub fn take(&mut self, now: Count) -> Reuse {
        let hits = core::mem::replace(&mut self.hits, vec![Misses::default(); self.starts.len()]);
        let hits = self.starts.iter().copied().zip(hits).filter(|it| it.1 != Misses::default());
        let (misses, cold) = (core::mem::take(&mut self.misses), core::mem::take(&mut self.cold));
        let reuse = Reuse { misses, cold, hits: hits.collect() };
        self.starts.push(now);
        reuse
    }
}
