//! A data cache and a branch predictor, by which regions are compared with their whole run.
//!
//! They see every access, so they run here and not in a tool, and take no branch that depends on
//! what they see. The trace then holds only addresses, and the outcomes of conditional branches.

use alloc::boxed::Box;
use core::hint::select_unpredictable;

use pinball_guest::GuestRange;

use crate::access::Access;

const LINE_BYTES: u64 = 64;
const SETS: usize = 256;
const COUNTERS: usize = 1 << 14;
/// What a counter becomes, if its branch is not taken and if it is.
const NEXT: [[u8; 2]; 4] = [[0, 1], [0, 2], [1, 3], [2, 3]];
const BATCH: usize = 1 << 10;

/// The upper half of the word for a conditional branch, which no address has. Below it lie three
/// bytes of the branch's address, and then 1 if it was taken.
pub(crate) const BRANCH: u32 = 0x8000_0000;

/// What the models have counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Misses {
    /// Of 32 KiB in two ways and lines of 64 bytes. An access uses the line of its first byte.
    pub cache: u64,
    /// Of gshare: 16,384 two-bit counters, chosen by a branch's address and the last 14 outcomes.
    pub branch: u64,
}

pub(crate) struct Models {
    /// The lines of each set, the more recently used first.
    sets: [[u64; 2]; SETS],
    counters: [u8; COUNTERS],
    history: usize,
    pub misses: Misses,
}

impl Models {
    pub fn new() -> Box<Self> {
        let (sets, counters) = ([[u64::MAX; 2]; SETS], [1; COUNTERS]);
        Box::new(Self { sets, counters, history: 0, misses: Misses::default() })
    }

    pub fn read(&mut self, trace: &[u64]) {
        let (mut addresses, mut branches) = ([0; BATCH], [0; BATCH]);
        for words in trace.chunks(BATCH) {
            let mut found = 0;
            for (index, &word) in words.iter().enumerate() {
                (addresses[(index - found) % BATCH], branches[found % BATCH]) = (word, word as u32);
                found += usize::from(word >> 32 == BRANCH.into());
            }
            self.access(addresses[..words.len() - found].iter().copied());
            self.predict(&branches[..found]);
        }
    }

    /// The accesses of an instruction that ran alone, which may be a long `rep`.
    pub fn add_single(&mut self, accesses: &[Access]) {
        for range in accesses.iter().map(|it| it.range().raw()).filter(|range| !range.is_empty()) {
            let lines = range.start / LINE_BYTES..range.end.div_ceil(LINE_BYTES);
            self.access(lines.map(|line| line * LINE_BYTES));
        }
    }

    #[inline]
    fn access(&mut self, addresses: impl Iterator<Item = u64>) {
        let mut misses = 0;
        for line in addresses.map(|address| address / LINE_BYTES) {
            let set = &mut self.sets[line as usize % SETS];
            let [newer, older] = *set;
            misses += u64::from((newer != line) & (older != line));
            *set = [line, select_unpredictable(newer == line, older, newer)];
        }
        self.misses.cache += misses;
    }

    fn predict(&mut self, branches: &[u32]) {
        let (mut history, mut misses) = (self.history, 0);
        for &branch in branches {
            let (address, taken) = (branch as usize >> 8, branch as usize & 1);
            let counter = &mut self.counters[(address ^ history) % COUNTERS];
            misses += u64::from(usize::from(*counter >> 1) != taken);
            *counter = NEXT[usize::from(*counter % 4)][taken];
            history = history << 1 | taken;
        }
        self.history = history;
        self.misses.branch += misses;
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn second_time(trace: impl Iterator<Item = u64>) -> Misses {
        let (mut models, trace) = (Models::new(), Vec::from_iter(trace));
        models.read(&trace);
        models.misses = Misses::default();
        models.read(&trace);
        models.misses
    }

    #[test]
    fn one_line_too_many_evicts_a_whole_set() {
        assert_eq!(second_time((0..32 << 10).step_by(8)), Misses::default());
        assert_eq!(second_time((0..=32 << 10).step_by(8)), Misses { cache: 3, branch: 0 });
    }

    #[test]
    fn a_short_loop_is_learnt_and_a_long_one_misses_its_exit() {
        for (period, branch) in [(5, 0), (50, 20)] {
            let turn = |n: u64| [4096, u64::from(BRANCH) << 32 | 64 << 8 | u64::from(n != period)];
            let turns = (1..=period).cycle().take(1000).flat_map(turn);
            assert_eq!(second_time(turns), Misses { cache: 0, branch });
        }
    }
}
