//! The blocks' counters, which are emptied into block vectors, runs by address, or the trace.
//!
//! A pass through a group of blocks raises one counter: that of the block at which it leaves.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use core::mem::{replace, take};
use core::ops::Range;

use pinball_guest::GuestAddr;

use super::block::Block;
use super::profile::{BranchProfile, Outcomes, Pages};
use super::trace::Trace;
use crate::table::Table;

/// The instructions between two reviews, for each counter that a review must look at.
const REVIEW_INTERVAL_PER_COUNTER: u64 = 1024;
/// How many counters ahead a block's tally is fetched into the CPU's cache.
const PREFETCHED: usize = 24;

/// Whose passes a counter holds.
#[derive(Clone, Copy)]
struct Owner {
    block: u32,
    /// The page whose heat they add to.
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

/// The counters, and the sums of what they have shown.
pub(super) struct Counters {
    /// Translated code raises these. They are small and dense, since they compete with the guest
    /// for the CPU's cache.
    table: Table<u32>,
    /// What runs now is not wanted.
    pub is_paused: bool,
    /// They have been emptied since the last [`Self::take_hot_pages`].
    pub were_emptied: bool,
    /// One for each counter.
    owners: Vec<Owner>,
    /// A buffer for the counters that are not 0: an index and its passes.
    risen: Vec<(u32, u32)>,
    /// One for each block.
    tallies: Vec<Tally>,
    /// For each block, how many of its runs [`Self::take_runs`] has reported.
    taken: Vec<u64>,
    pages: Pages,
    /// Blocks' names are numbered from 1 as they are first counted.
    numbers: BTreeMap<GuestAddr, u32>,
    /// By that number, less 1.
    instructions: Vec<u64>,
    /// The runs that no block holds, by first address and end. Stretches overlap.
    runs: BTreeMap<(GuestAddr, GuestAddr), u64>,
}

impl Counters {
    pub fn new(table: Table<u32>) -> Self {
        Self {
            table,
            is_paused: false,
            were_emptied: false,
            owners: Vec::new(),
            risen: Vec::new(),
            tallies: Vec::new(),
            taken: Vec::new(),
            pages: Pages::default(),
            numbers: BTreeMap::new(),
            instructions: Vec::new(),
            runs: BTreeMap::new(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.table.len() + self.table.room()
    }

    /// Returns the index of a new counter for `block`. Its passes heat the page of `heats`.
    pub fn add(&mut self, block: u32, heats: Option<GuestAddr>) -> u32 {
        let page = heats.map_or(Pages::NONE, |pc| self.pages.index_of(pc));
        self.owners.push(Owner { block, page });
        self.table.push(0)
    }

    /// Undoes one pass of a block that did not complete.
    pub fn take_back(&mut self, counter: u32) {
        self.table[counter as usize] -= 1;
    }

    #[cold]
    fn number(&mut self, name: GuestAddr) -> u32 {
        *self.numbers.entry(name).or_insert_with(|| {
            self.instructions.push(0);
            self.instructions.len() as u32
        })
    }

    pub fn add_block(&mut self, &Block { pc, position, length, .. }: &Block) {
        self.pages.add_block(self.tallies.len() as u32, pc);
        self.tallies.push(Tally { runs: 0, number: 0, length, opens_group: position.before == 0 });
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
                self.tallies[id].number = self.number(blocks[id].position.name);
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
    pub fn add_part(&mut self, name: GuestAddr, code: Range<GuestAddr>, instructions: u8) {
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
        self.table.set_length(0);
    }

    /// Counts one pass that no counter has seen.
    pub fn add_pass(&mut self, blocks: &[Block], last: u32, trace: Option<&mut Trace>) {
        if trace.is_some() || !self.is_paused {
            self.add_passes(blocks, last, 1, trace);
        }
    }

    /// Moves what the counters hold into the trace, if there is one, or else into the sums.
    pub fn empty(&mut self, blocks: &[Block], mut trace: Option<&mut Trace>) {
        if trace.is_none() && self.is_paused {
            return self.table.fill(0);
        }
        self.were_emptied = true;
        // The guest has pushed these tables out of the CPU's caches. With one loop for each table,
        // the cache misses overlap.
        let mut risen = take(&mut self.risen);
        take_nonzero(&mut self.table, |counter, runs| risen.push((counter as u32, runs as u32)));
        for (index, runs) in &mut risen {
            let Owner { block, page } = self.owners[*index as usize];
            self.pages.warm(page, (*runs).into());
            *index = block;
        }
        for (at, &(block, runs)) in risen.iter().enumerate() {
            risen.get(at + PREFETCHED).inspect(|later| prefetch(&self.tallies[later.0 as usize]));
            self.add_passes(blocks, block, runs.into(), trace.as_deref_mut());
        }
        risen.clear();
        self.risen = risen;
    }

    pub fn review_interval(&self) -> u64 {
        (REVIEW_INTERVAL_PER_COUNTER * self.table.len() as u64).clamp(1 << 20, 1 << 30)
    }

    /// Profiles the branches of the pages that have become hot, and returns those pages.
    pub fn take_hot_pages(&mut self, blocks: &[Block]) -> Vec<GuestAddr> {
        self.were_emptied = false;
        self.pages.take_due(|id| outcomes(&self.tallies, blocks, id as usize))
    }

    pub fn profile_at(&self, pc: GuestAddr) -> Option<&BranchProfile> {
        self.pages.profile_at(pc)
    }

    pub fn take_counts(&mut self, mut each: impl FnMut(u32, u64)) {
        take_nonzero(&mut self.instructions, |at, sum| each(at as u32 + 1, sum));
    }

    pub fn names(&self) -> Vec<GuestAddr> {
        let mut names = alloc::vec![GuestAddr::NULL; self.numbers.len()];
        self.numbers.iter().for_each(|(&name, &number)| names[number as usize - 1] = name);
        names
    }

    pub fn take_runs(&mut self, blocks: &[Block]) -> impl Iterator<Item = (Range<GuestAddr>, u64)> {
        let parts = take(&mut self.runs).into_iter();
        take_whole_runs(&self.tallies, &mut self.taken, blocks)
            .chain(parts.map(|((start, end), runs)| (start..end, runs)))
    }
}

fn take_whole_runs(
    tallies: &[Tally],
    taken: &mut [u64],
    blocks: &[Block],
) -> impl Iterator<Item = (Range<GuestAddr>, u64)> {
    let fresh = tallies.iter().zip(taken).map(|(it, taken)| it.runs - replace(taken, it.runs));
    fresh.zip(blocks).filter(|&(runs, _)| runs > 0).map(|(runs, block)| (block.code(), runs))
}

/// Estimates how a block's final branch went from the runs of the block after it, which other
/// paths may reach too.
fn outcomes(tallies: &[Tally], blocks: &[Block], id: usize) -> Option<Outcomes> {
    let (after, runs) = (blocks[id].code().end, tallies[id].runs);
    let next = blocks.get(id + 1).filter(|next| runs > 0 && !next.position.opens_fragment)?;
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
