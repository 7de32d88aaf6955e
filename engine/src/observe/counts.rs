//! Empties the blocks' counters into block vectors, runs by address, or the trace.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::mem::take;
use core::ops::Range;

use super::{Block, Blocks, Observer};

/// All of a block that is needed to empty its counter.
struct Tally {
    /// Those that have left the counter, and have not been taken.
    runs: u64,
    /// The number of its address; 0 until it has run.
    number: u32,
    length: u32,
}

/// What [`Blocks::Counted`] has found.
#[derive(Default)]
pub(super) struct Sums {
    /// What runs now is not wanted.
    is_paused: bool,
    tallies: Vec<Tally>,
    /// Block addresses are numbered from 1 as they are first counted.
    numbers: BTreeMap<u64, u32>,
    /// By that number, less 1.
    instructions: Vec<u64>,
    /// The runs that no block holds, by first address and end. Stretches overlap.
    runs: BTreeMap<(u64, u64), u64>,
}

impl Sums {
    fn number(&mut self, pc: u64) -> u32 {
        *self.numbers.entry(pc).or_insert_with(|| {
            self.instructions.push(0);
            self.instructions.len() as u32
        })
    }

    pub fn add_block(&mut self, length: u8) {
        self.tallies.push(Tally { runs: 0, number: 0, length: length.into() });
    }

    #[inline]
    fn add_runs(&mut self, blocks: &[Block], id: usize, runs: u64) {
        if self.tallies[id].number == 0 {
            self.tallies[id].number = self.number(blocks[id].pc);
        }
        let tally = &mut self.tallies[id];
        tally.runs += runs;
        self.instructions[tally.number as usize - 1] += runs * u64::from(tally.length);
    }

    /// One run of instructions that are no whole block.
    pub fn add_part(&mut self, code: Range<u64>, instructions: u8) {
        if !self.is_paused && instructions > 0 {
            let number = self.number(code.start);
            self.instructions[number as usize - 1] += u64::from(instructions);
            *self.runs.entry((code.start, code.end)).or_default() += 1;
        }
    }

    pub fn forget_blocks(&mut self, blocks: &[Block]) {
        for (tally, block) in self.tallies.drain(..).zip(blocks).filter(|(it, _)| it.runs > 0) {
            *self.runs.entry((block.pc, block.code().end)).or_default() += tally.runs;
        }
    }
}

/// Takes the values that are not 0, with their indexes. Most are 0, in no order that a CPU could
/// predict, so they are found without a branch for each.
#[inline]
fn take_nonzero<T: Copy + Default + Into<u64>>(values: &mut [T], mut each: impl FnMut(usize, u64)) {
    for (group, values) in values.chunks_mut(32).enumerate() {
        if values.iter().fold(0, |any, &value| any | value.into()) == 0 {
            continue;
        }
        let mut set = values.iter().rfold(0, |set, &value| set << 1 | u32::from(value.into() != 0));
        while set != 0 {
            let index = set.trailing_zeros() as usize;
            each(32 * group + index, take(&mut values[index]).into());
            set &= set - 1;
        }
    }
}

impl Observer {
    pub fn empty_counters(&mut self) {
        let Self { counters, blocks, sums, trace, .. } = self;
        match self.wanted.blocks {
            Blocks::Counted if sums.is_paused => counters.fill(0),
            Blocks::Counted => take_nonzero(counters, |id, n| sums.add_runs(blocks, id, n)),
            Blocks::Tallied => take_nonzero(counters, |id, runs| {
                trace.make_room();
                trace.add_runs(id, blocks[id].length, runs);
            }),
            Blocks::Ignored | Blocks::Traced | Blocks::Modelled => {}
        }
    }

    /// Must precede each run of at most 2^31 instructions from `count`.
    #[inline]
    pub fn keep_counters_low(&mut self, count: u64) {
        if count.abs_diff(self.emptied_at) > 1 << 30 {
            self.empty_counters();
            self.emptied_at = count;
        }
    }

    pub fn pause_counts(&mut self, is_paused: bool) {
        if is_paused != self.sums.is_paused {
            self.empty_counters();
            self.sums.is_paused = is_paused;
        }
    }

    pub fn take_counts(&mut self) -> Vec<(u32, u64)> {
        self.empty_counters();
        let mut counts = Vec::new();
        take_nonzero(&mut self.sums.instructions, |at, sum| counts.push((at as u32 + 1, sum)));
        counts
    }

    pub fn take_runs(&mut self) -> impl Iterator<Item = (Range<u64>, u64)> {
        self.empty_counters();
        let whole = self.sums.tallies.iter_mut().zip(&self.blocks).filter(|(it, _)| it.runs > 0);
        let parts = take(&mut self.sums.runs).into_iter();
        whole
            .map(|(tally, block)| (block.code(), take(&mut tally.runs)))
            .chain(parts.map(|((start, end), runs)| (start..end, runs)))
    }
}
