//! A data cache of 32 KiB in two ways, and a predictor of 16,384 counters. They miss often, so they
//! take no branch that depends on what they see.

use alloc::boxed::Box;
use core::hint::select_unpredictable;

use super::{COLD_COUNTER, Misses, NEXT};

const SETS: usize = 256;
const COUNTERS: usize = 1 << 14;

pub(crate) struct SmallModels {
    /// The lines of each set, the more recently used first.
    sets: [[u64; 2]; SETS],
    counters: [u8; COUNTERS],
    history: usize,
    misses: Misses,
}

impl SmallModels {
    pub fn new() -> Box<Self> {
        let (sets, counters) = ([[u64::MAX; 2]; SETS], [COLD_COUNTER; COUNTERS]);
        Box::new(Self { sets, counters, history: 0, misses: Misses::default() })
    }

    #[inline]
    pub fn access(&mut self, lines: impl Iterator<Item = u64>) {
        let mut misses = 0;
        for line in lines {
            let set = &mut self.sets[line as usize % SETS];
            let [newer, older] = *set;
            misses += u64::from((newer != line) & (older != line));
            *set = [line, select_unpredictable(newer == line, older, newer)];
        }
        self.misses.cache += misses;
    }

    /// Takes each branch's address, and 1 if it was taken.
    pub fn predict(&mut self, outcomes: impl Iterator<Item = (usize, usize)>) {
        let (mut history, mut misses) = (self.history, 0);
        for (address, taken) in outcomes {
            let counter = &mut self.counters[(address ^ history) % COUNTERS];
            misses += u64::from(usize::from(*counter >> 1) != taken);
            *counter = NEXT[usize::from(*counter % 4)][taken];
            history = history << 1 | taken;
        }
        self.history = history;
        self.misses.branch += misses;
    }

    pub fn take(&mut self) -> Misses {
        core::mem::take(&mut self.misses)
    }
}
