//! Models of a cache and a branch predictor: small ones, by which regions are compared with their
//! whole run, and large ones, by which their warm-ups are measured.
//!
//! They see every access, so they run here and not in a tool. The trace then holds only addresses,
//! and the outcomes of conditional branches.

mod large;
mod small;

use alloc::boxed::Box;

use pinball_guest::{Count, GuestRange};
use serde::{Deserialize, Serialize};

use self::large::LargeModels;
pub use self::large::Reuse;
use self::small::SmallModels;
use crate::access::Access;

pub(crate) const LINE_BYTES: u64 = 64;
/// What a two-bit counter becomes, if its branch is not taken and if it is.
const NEXT: [[u8; 2]; 4] = [[0, 1], [0, 2], [1, 3], [2, 3]];
/// Weakly not taken.
const COLD_COUNTER: u8 = 1;
const BATCH: usize = 1 << 10;

/// The upper half of the word for a conditional branch, which no address has. Below it lie three
/// bytes of the branch's address, and then 1 if it was taken.
pub(crate) const BRANCH: u32 = 0x8000_0000;

/// What a cache and a predictor have counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Misses {
    /// An access uses the line of its first byte.
    pub cache: u64,
    /// Of gshare: two-bit counters, chosen by a branch's address and the last outcomes.
    pub branch: u64,
}

pub(super) enum Models {
    Small(Box<SmallModels>),
    Large(Box<LargeModels>),
}

impl Models {
    pub fn small() -> Self {
        Self::Small(SmallModels::new())
    }

    pub fn large(now: Count, precision: u32) -> Self {
        Self::Large(Box::new(LargeModels::new(now, precision)))
    }

    pub fn read(&mut self, trace: &[u64]) {
        let (mut addresses, mut branches) = ([0; BATCH], [0; BATCH]);
        for words in trace.chunks(BATCH) {
            // The CPU could not predict which kind comes next, so each word is stored as both.
            let mut found = 0;
            for (index, &word) in words.iter().enumerate() {
                (addresses[(index - found) % BATCH], branches[found % BATCH]) = (word, word as u32);
                found += usize::from(word >> 32 == BRANCH.into());
            }
            self.access(addresses[..words.len() - found].iter().copied());
            let outcomes = branches[..found].iter().map(|&it| (it as usize >> 8, it as usize & 1));
            match self {
                Self::Small(models) => models.predict(outcomes),
                Self::Large(models) => models.predict(outcomes),
            }
        }
    }

    /// What has been read so far ends at the count `now`.
    pub fn reach(&mut self, now: Count) {
        if let Self::Large(models) = self {
            models.reach(now);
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
        let lines = addresses.map(|address| address / LINE_BYTES);
        match self {
            Self::Small(models) => models.access(lines),
            Self::Large(models) => models.access(lines),
        }
    }

    /// What has been counted since the last call. The small models count only misses.
    pub fn take(&mut self, now: Count) -> Reuse {
        match self {
            Self::Small(models) => Reuse { misses: models.take(), ..Reuse::default() },
            Self::Large(models) => models.take(now),
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn outcome(address: u64, is_taken: bool) -> u64 {
        u64::from(BRANCH) << 32 | address << 8 | u64::from(is_taken)
    }

    fn second_time(mut models: Models, trace: impl Iterator<Item = u64>) -> Reuse {
        let trace = Vec::from_iter(trace);
        models.read(&trace);
        models.take(Count(10));
        models.read(&trace);
        models.take(Count(20))
    }

    #[test]
    fn one_line_too_many_evicts_a_whole_set() {
        let misses = |models, bytes| second_time(models, (0..bytes).step_by(8)).misses;
        let large = || Models::large(Count::ZERO, 1);
        assert_eq!(misses(Models::small(), 32 << 10), Misses::default());
        assert_eq!(misses(Models::small(), (32 << 10) + 1), Misses { cache: 3, branch: 0 });
        assert_eq!(misses(large(), 8 << 20), Misses::default());
        assert_eq!(misses(large(), (8 << 20) + 1), Misses { cache: 17, branch: 0 });
    }

    #[test]
    fn a_short_loop_is_learnt_and_a_long_one_misses_its_exit() {
        for (period, branch) in [(5, 0), (50, 20)] {
            for models in [Models::small(), Models::large(Count::ZERO, 1)] {
                let turn = |n: u64| [4096, outcome(64, n != period)];
                let turns = (1..=period).cycle().take(1000).flat_map(turn);
                assert_eq!(second_time(models, turns).misses, Misses { cache: 0, branch });
            }
        }
    }

    #[test]
    fn a_hit_is_dated_by_the_last_use_and_only_once() {
        let mut models = Models::large(Count(1000), 100);
        // These three lines share a set.
        let [early, late, new] = [0, 1 << 20, 2 << 20];
        models.read(&[early, late]);
        models.reach(Count(1100));
        models.read(&[64]);
        models.reach(Count(1150));
        models.read(&[late]);
        models.reach(Count(1200));
        models.take(Count(1210));
        models.read(&[early, new, late, early, late]);
        models.reach(Count(1400));
        models.read(&[early, new, late]);
        models.reach(Count(1500));
        let one = Misses { cache: 1, branch: 0 };
        let hits = Vec::from([(Count(1000), one), (Count(1100), one)]);
        assert_eq!(models.take(Count(1500)), Reuse { misses: one, cold: one, hits });
    }

    #[test]
    fn only_a_taken_branch_needs_a_warm_counter() {
        let twenty = |is_taken| core::iter::repeat_n(outcome(64, is_taken), 20);
        let hits = |is_taken| second_time(Models::large(Count(3), 100), twenty(is_taken)).hits;
        assert_eq!(hits(true), [(Count(3), Misses { cache: 0, branch: 1 })]);
        assert_eq!(hits(false), []);
    }
}
