//! Empties the counters into block vectors, runs by address, or the trace.
//!
//! A pass through a group of blocks raises one counter: that of the block at which it leaves.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use core::mem::{replace, take};
use core::ops::Range;

use super::odds::{Odds, Outcomes, Pages};
use super::{Block, Blocks, Observer, Trace};

/// The instructions between two reviews, for each counter that a review must look at.
const REVIEW_INTERVAL_PER_COUNTER: u64 = 1024;
/// How many counters ahead a block's tally is fetched into the CPU's cache.
const PREFETCHED: usize = 24;

/// Whose passes a counter holds.
#[derive(Clone, Copy)]
struct Owner {
    block: u32,
    /// The page that they warm.
    page: u32,
}

/// All of a block that is needed to empty a counter.
struct Tally {
    runs: u64,
    /// The number of its name; 0 until it has run.
    number: u32,
    length: u8,
    opens_group: bool,
}

/// What the counters have shown.
#[derive(Default)]
pub(super) struct Sums {
    /// What runs now is not wanted.
    is_paused: bool,
    /// The counters have been emptied since the last review.
    is_fresh: bool,
    /// One for each counter.
    owners: Vec<Owner>,
    /// Room for those that are not 0: an index and its passes.
    risen: Vec<(u32, u32)>,
    /// One for each block, with those of its runs that have been taken.
    tallies: Vec<Tally>,
    taken: Vec<u64>,
    pages: Pages,
    /// Blocks' names are numbered from 1 as they are first counted.
    numbers: BTreeMap<u64, u32>,
    /// By that number, less 1.
    instructions: Vec<u64>,
    /// The runs that no block holds, by first address and end. Stretches overlap.
    runs: BTreeMap<(u64, u64), u64>,
}

impl Sums {
    #[cold]
    fn number(&mut self, name: u64) -> u32 {
        *self.numbers.entry(name).or_insert_with(|| {
            self.instructions.push(0);
            self.instructions.len() as u32
        })
    }

    pub fn add_block(&mut self, &Block { pc, place, length, .. }: &Block) {
        self.pages.add_block(self.tallies.len() as u32, pc);
        self.tallies.push(Tally { runs: 0, number: 0, length, opens_group: place.before == 0 });
        self.taken.push(0);
    }

    /// Adds passes that left their group at the block `last`. With a trace, they go there.
    #[inline(always)]
    fn add_passes(
        &mut self,
        blocks: &[Block],
        last: u32,
        runs: u64,
        mut trace: Option<&mut Trace>,
    ) {
        for id in (0..=last as usize).rev() {
            if trace.is_none() && self.tallies[id].number == 0 {
                self.tallies[id].number = self.number(blocks[id].place.name);
            }
            let tally = &mut self.tallies[id];
            tally.runs += runs;
            if let Some(trace) = &mut trace {
                trace.make_room();
                trace.add_runs(id, tally.length, runs);
            } else {
                self.instructions[tally.number as usize - 1] += runs * u64::from(tally.length);
            }
            if tally.opens_group {
                break;
            }
        }
    }

    /// One run of instructions that are no whole block.
    pub fn add_part(&mut self, name: u64, code: Range<u64>, instructions: u8) {
        if !self.is_paused && instructions > 0 {
            let number = self.number(name);
            self.instructions[number as usize - 1] += u64::from(instructions);
            *self.runs.entry((code.start, code.end)).or_default() += 1;
        }
    }

    pub fn forget_blocks(&mut self, blocks: &[Block]) {
        for (code, runs) in take_whole_runs(&self.tallies, &mut self.taken, blocks) {
            *self.runs.entry((code.start, code.end)).or_default() += runs;
        }
        (self.owners, self.tallies, self.taken, self.pages) = Default::default();
    }
}

fn take_whole_runs(
    tallies: &[Tally],
    taken: &mut [u64],
    blocks: &[Block],
) -> impl Iterator<Item = (Range<u64>, u64)> {
    let fresh = tallies.iter().zip(taken).map(|(it, taken)| it.runs - replace(taken, it.runs));
    fresh.zip(blocks).filter(|&(runs, _)| runs > 0).map(|(runs, block)| (block.code(), runs))
}

/// What the block after it shows of a block's last instruction. Other ways may lead there too.
fn outcomes(tallies: &[Tally], blocks: &[Block], id: usize) -> Option<Outcomes> {
    let (after, runs) = (blocks[id].code().end, tallies[id].runs);
    let next = blocks.get(id + 1).filter(|next| runs > 0 && !next.place.opens_fragment)?;
    let went_on = tallies[id + 1].runs.min(runs);
    Some(Outcomes { after, runs, taken: if next.pc == after { runs - went_on } else { went_on } })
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

#[inline]
fn prefetch<T>(value: &T) {
    // SAFETY: every x86-64 CPU has the instruction, which is only a hint.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(core::ptr::from_ref(value).cast()) };
}

impl Observer {
    /// Gives a block a counter, and returns its index. `could_improve` if it might rise less often
    /// once the page is laid out anew.
    pub fn add_counter(&mut self, block: u32, could_improve: bool) -> u32 {
        let pc = self.blocks[block as usize].pc;
        let page = if could_improve { self.sums.pages.index_of(pc) } else { Pages::NONE };
        self.sums.owners.push(Owner { block, page });
        self.blocks[block as usize].counter = self.counters.push(0);
        self.blocks[block as usize].counter
    }

    /// Counts one pass that has left its group at a block, without that block's counter.
    pub fn add_pass(&mut self, last: u32) {
        let trace = (self.wanted.blocks == Blocks::Tallied).then_some(&mut self.trace);
        if trace.is_some() || !self.sums.is_paused {
            self.sums.add_passes(&self.blocks, last, 1, trace);
        }
    }

    pub fn empty_counters(&mut self) {
        let Self { counters, blocks, sums, trace, .. } = self;
        let mut trace = (self.wanted.blocks == Blocks::Tallied).then_some(trace);
        if trace.is_none() && sums.is_paused {
            return counters.fill(0);
        }
        sums.is_fresh = true;
        // The guest has pushed all this out of the CPU's caches. In stages, the misses overlap.
        let mut risen = take(&mut sums.risen);
        take_nonzero(counters, |counter, runs| risen.push((counter as u32, runs as u32)));
        for (index, runs) in &mut risen {
            let Owner { block, page } = sums.owners[*index as usize];
            sums.pages.warm(page, (*runs).into());
            *index = block;
        }
        for (at, &(block, runs)) in risen.iter().enumerate() {
            risen.get(at + PREFETCHED).inspect(|later| prefetch(&sums.tallies[later.0 as usize]));
            sums.add_passes(blocks, block, runs.into(), trace.as_deref_mut());
        }
        risen.clear();
        sums.risen = risen;
    }

    /// The longest run between two calls of [`Self::review`]. No counter can overflow in two.
    pub fn review_interval(&self) -> u64 {
        (REVIEW_INTERVAL_PER_COUNTER * self.counters.len() as u64).clamp(1 << 20, 1 << 30)
    }

    /// Returns the pages that are to be translated again, if it is time to look.
    pub fn review(&mut self, count: u64) -> Vec<u64> {
        if !self.sums.is_fresh {
            if count.abs_diff(self.reviewed_at) < self.review_interval() {
                return Vec::new();
            }
            self.empty_counters();
        }
        (self.reviewed_at, self.sums.is_fresh) = (count, false);
        let Sums { tallies, pages, .. } = &mut self.sums;
        pages.take_due(|id| outcomes(tallies, &self.blocks, id as usize))
    }

    pub fn odds_at(&self, pc: u64) -> Option<&Odds> {
        self.sums.pages.odds_at(pc)
    }

    pub fn pause_counts(&mut self, is_paused: bool) {
        if is_paused != self.sums.is_paused {
            self.empty_counters();
            self.sums.is_paused = is_paused;
        }
    }

    pub fn take_counts(&mut self, mut each: impl FnMut(u32, u64)) {
        self.empty_counters();
        take_nonzero(&mut self.sums.instructions, |at, sum| each(at as u32 + 1, sum));
    }

    pub fn take_runs(&mut self) -> impl Iterator<Item = (Range<u64>, u64)> {
        self.empty_counters();
        let parts = take(&mut self.sums.runs).into_iter();
        take_whole_runs(&self.sums.tallies, &mut self.sums.taken, &self.blocks)
            .chain(parts.map(|((start, end), runs)| (start..end, runs)))
    }
}
