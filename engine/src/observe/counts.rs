//! Empties the blocks' counters into block vectors, runs by address, or the trace.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::mem::take;
use core::ops::Range;

use super::{Block, Blocks, Observer};

/// What [`Blocks::Counted`] has found.
#[derive(Default)]
pub(super) struct Sums {
    /// What runs now is not wanted.
    is_paused: bool,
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

    #[inline]
    fn add_runs(&mut self, block: &mut Block, runs: u64) {
        if block.number == 0 {
            block.number = self.number(block.pc);
        }
        block.runs += runs;
        self.instructions[block.number as usize - 1] += runs * u64::from(block.length);
    }

    /// One run of instructions that are no whole block.
    pub fn add_part(&mut self, code: Range<u64>, instructions: u8) {
        if !self.is_paused && instructions > 0 {
            let number = self.number(code.start);
            self.instructions[number as usize - 1] += u64::from(instructions);
            *self.runs.entry((code.start, code.end)).or_default() += 1;
        }
    }

    pub fn keep_runs(&mut self, block: &Block) {
        if block.runs > 0 {
            *self.runs.entry((block.pc, block.pc + u64::from(block.bytes))).or_default() +=
                block.runs;
        }
    }
}

/// Takes the values that are not 0, with their indexes. Most are 0, in no order that a CPU could
/// predict, so they are found without a branch for each.
#[inline]
fn take_nonzero(values: &mut [u64], mut each: impl FnMut(usize, u64)) {
    for (group, values) in values.chunks_mut(64).enumerate() {
        let mut set = values.iter().rfold(0, |set, &value| set << 1 | u64::from(value != 0));
        while set != 0 {
            let index = set.trailing_zeros() as usize;
            each(64 * group + index, take(&mut values[index]));
            set &= set - 1;
        }
    }
}

impl Observer {
    pub fn empty_counters(&mut self) {
        let Self { counters, blocks, sums, trace, .. } = self;
        match self.wanted.blocks {
            Blocks::Counted if sums.is_paused => counters.fill(0),
            Blocks::Counted => take_nonzero(counters, |id, n| sums.add_runs(&mut blocks[id], n)),
            Blocks::Tallied => take_nonzero(counters, |id, runs| {
                trace.make_room();
                trace.add_runs(id, blocks[id].length, runs);
            }),
            Blocks::Ignored | Blocks::Traced => {}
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
        let whole = self.blocks.iter_mut().filter(|block| block.runs > 0);
        let parts = take(&mut self.sums.runs).into_iter();
        whole
            .map(|block| (block.pc..block.pc + u64::from(block.bytes), take(&mut block.runs)))
            .chain(parts.map(|((start, end), runs)| (start..end, runs)))
    }
}
