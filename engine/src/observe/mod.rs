//! What a tool can learn of a run without stopping it: block counts, a trace, and watchpoints.
//!
//! The [`Observer`] numbers the blocks that the translator makes, and owns the counters and the
//! trace that their code writes to. Translations depend on what is observed, so the cache is flushed
//! whenever that changes.
//!
//! A trace is records of 64-bit words, which [`tag`] describes. Blocks and sites are defined before
//! their first use, and a number may be defined again.

mod block;
mod captures;
mod counters;
mod functions;
mod models;
mod profile;
mod trace;
mod watch;

use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory};
use pinball_guest::{Count, GuestAddr};
use serde::{Deserialize, Serialize};

use self::block::Block;
pub(crate) use self::block::{Position, Stepped};
pub(crate) use self::captures::Capture;
use self::counters::Counters;
use self::functions::Functions;
use self::models::Models;
pub(crate) use self::models::{BRANCH, LINE_BYTES};
pub use self::models::{Misses, Reuse};
pub(crate) use self::profile::BranchProfile;
use self::trace::Trace;
pub use self::trace::{Transfer, tag};
pub use self::watch::Watchpoint;
pub(crate) use self::watch::{SMALL_ACCESS, Watches};
use crate::access::{self, Operand};
use crate::classify::Addresses;
use crate::emit::Host;
use crate::layout::{Layout, low};
use crate::table::Table;

/// The trace of this many instructions is still in the CPU's cache when the models read it.
const MODELLED_RUN: u64 = 1 << 15;

/// What is kept of the blocks that run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blocks {
    /// Nothing.
    #[default]
    Ignored,
    /// How many instructions ran in each: see [`Observer::take_counts`] and [`Observer::take_runs`].
    Counted,
    /// How often each ran, which [`Observer::tally`] writes into the trace in bulk.
    Tallied,
    /// Each run, in order, in the trace.
    Traced,
    /// The same, with the address of each access.
    TracedWithAddresses,
    /// Nothing but the [`Misses`] of their accesses and branches, in small models.
    Modelled,
    /// Nothing but the [`Reuse`] of their code, accesses and branches, in large models.
    ModelledWithReuse {
        /// About how many instructions too early a last use may be dated.
        precision: u32,
    },
}

impl Blocks {
    #[inline]
    pub(crate) fn are_traced(self) -> bool {
        matches!(self, Self::Traced | Self::TracedWithAddresses)
    }

    #[inline]
    pub(crate) fn are_modelled(self) -> bool {
        matches!(self, Self::Modelled | Self::ModelledWithReuse { .. })
    }
}

/// Collects what is observed of one address space.
pub struct Observer {
    pub(crate) mode: Blocks,
    /// The trace has each call, return and jump out of a function.
    pub(crate) traces_transfers: bool,
    pub(crate) watches: Watches,
    pub(crate) functions: Functions,
    pub(crate) trace: Trace,
    factory: InstructionInfoFactory,
    blocks: Vec<Block>,
    /// For the words of each modelled block: which of its instructions writes the word.
    word_writers: Vec<u8>,
    counters: Counters,
    /// The count at the last [`Self::review`].
    reviewed_at: Count,
    models: Option<Models>,
}

/// What the engine's caller takes from the observer, and gives to it.
impl Observer {
    /// With counted blocks: the instructions since the last call, by block number in rising order.
    /// Blocks that lead to the same branch have the same number, from 1.
    pub fn take_counts(&mut self, each: impl FnMut(u32, u64)) {
        self.tally();
        self.counters.take_counts(each);
    }

    /// The address that each of those numbers stands for.
    pub fn block_names(&self) -> Vec<GuestAddr> {
        self.counters.names()
    }

    /// With counted blocks: the stretches of code that have run since the last call, and how often.
    /// They overlap.
    pub fn take_runs(&mut self) -> impl Iterator<Item = (Range<GuestAddr>, u64)> {
        self.tally();
        self.counters.take_runs(&self.blocks)
    }

    /// Leaves what runs from here on out of the counts and the runs, or takes it in again.
    pub fn pause_counts(&mut self, is_paused: bool) {
        if is_paused != self.counters.is_paused {
            self.tally();
            self.counters.is_paused = is_paused;
        }
    }

    /// Empties the blocks' counters: into the trace if blocks are tallied, and else into the sums.
    pub fn tally(&mut self) {
        let trace = (self.mode == Blocks::Tallied).then_some(&mut self.trace);
        self.counters.empty(&self.blocks, trace);
    }

    /// Hands over the trace up to the count `now`, in parts of whole records, and empties it. With
    /// modelled blocks the models read it instead.
    #[inline]
    pub fn take_trace(&mut self, now: Count, consume: impl FnMut(&[u64])) {
        let Some(models) = &mut self.models else { return self.trace.take(consume) };
        self.trace.take(|words| models.read(words));
        // Counts are paused for another process, whose count says nothing of this one's time.
        if !self.counters.is_paused {
            models.reach(now);
        }
    }

    /// Whether the trace must be taken before the guest goes on.
    #[inline]
    pub fn is_trace_full(&self) -> bool {
        self.trace.is_full()
    }

    /// With modelled blocks: what the models have counted from the last call to the count `now`.
    pub fn take_reuse(&mut self, now: Count) -> Reuse {
        self.take_trace(now, |_| {});
        self.models.as_mut().map(|models| models.take(now)).unwrap_or_default()
    }

    /// Takes the bounds of the functions that reach into a page, in rising order.
    pub fn learn_functions(&mut self, page: GuestAddr, bounds: Vec<GuestAddr>) {
        self.functions.learn(page, bounds);
    }

    /// The first watched address in a range that something other than an instruction writes.
    #[inline]
    pub fn watched_in(&self, range: &Range<GuestAddr>) -> Option<GuestAddr> {
        self.watches.first_in(range, false, true)
    }
}

/// What the translator and the dispatcher tell the observer, and ask of it.
impl Observer {
    /// # Safety
    /// The low area must be mapped, and stay the engine's.
    pub(crate) unsafe fn new(layout: Layout) -> Self {
        // SAFETY: each table gets a part of its own.
        unsafe {
            Self {
                mode: Blocks::Ignored,
                traces_transfers: false,
                watches: Watches::new(Table::new(layout.in_low(low::WATCH_FILTERS))),
                functions: Functions::default(),
                trace: Trace::new(Table::new(layout.in_low(low::TRACE))),
                factory: InstructionInfoFactory::new(),
                blocks: Vec::new(),
                word_writers: Vec::new(),
                counters: Counters::new(Table::new(layout.in_low(low::COUNTERS))),
                reviewed_at: Count::ZERO,
                models: None,
            }
        }
    }

    /// The cache must have been flushed. What is left of the trace is dropped, since its block
    /// numbers would mean nothing now.
    pub(crate) fn set_mode(&mut self, mode: Blocks, traces_transfers: bool, now: Count) {
        let (models, longest_run) = match mode {
            Blocks::Modelled => (Some(Models::small()), MODELLED_RUN),
            Blocks::ModelledWithReuse { precision } => {
                (Some(Models::large(now, precision)), MODELLED_RUN.min(precision.into()))
            }
            _ => (None, u64::MAX),
        };
        self.trace.take(|_| {});
        self.trace.open(longest_run);
        (self.mode, self.traces_transfers, self.models) = (mode, traces_transfers, models);
    }

    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.mode != Blocks::Ignored || self.traces_transfers || !self.watches.points.is_empty()
    }

    #[inline]
    pub(crate) fn is_tracing(&self) -> bool {
        self.defines_blocks() || self.traces_transfers || self.models.is_some()
    }

    #[inline]
    fn defines_blocks(&self) -> bool {
        self.mode == Blocks::Tallied || self.mode.are_traced()
    }

    #[inline]
    pub(crate) fn counts_blocks(&self) -> bool {
        matches!(self.mode, Blocks::Counted | Blocks::Tallied)
    }

    pub(crate) fn observes_memory(&self) -> bool {
        self.mode == Blocks::TracedWithAddresses
            || self.mode.are_modelled()
            || !self.watches.points.is_empty()
    }

    /// Whether the blocks of one more fragment are sure to get counters.
    pub(crate) fn has_room(&self) -> bool {
        self.blocks.len() + (1 << 10) < self.counters.capacity()
    }

    pub(crate) fn operands(&mut self, instruction: &Instruction) -> Vec<Operand> {
        access::operands(&mut self.factory, instruction)
    }

    /// Numbers a new block, whose `code` starts at `pc`. Returns the number, and what translated
    /// code must write after it in each record.
    pub(crate) fn add_block<'a>(
        &mut self,
        position: Position,
        instructions: impl ExactSizeIterator<Item = &'a Instruction>,
        (pc, code): (GuestAddr, &[u8]),
    ) -> (u32, Vec<Capture>) {
        let (length, bytes) = (instructions.len() as u8, code.len() as u16);
        let (counted_at, recorded_at, record_words) = (u16::MAX, u16::MAX, 0);
        let (id, counter, first_word) =
            (self.blocks.len() as u32, 0, self.word_writers.len() as u32);
        let block = Block {
            pc,
            position,
            counter,
            counted_at,
            recorded_at,
            record_words,
            first_word,
            length,
            bytes,
        };
        if self.counts_blocks() {
            self.counters.add_block(&block);
        }
        self.blocks.push(block);
        let (captures, uses) = match self.mode {
            Blocks::TracedWithAddresses => captures::plan(&mut self.factory, id, instructions),
            mode if mode.are_modelled() => {
                (captures::each(&mut self.factory, instructions), Vec::new())
            }
            _ => Default::default(),
        };
        if self.mode.are_modelled() {
            // The last is for the outcome, in case the block ends in a conditional branch.
            let writers = captures.iter().map(|it| it.instruction as u8).chain([length - 1]);
            self.word_writers.extend(writers);
        } else if self.defines_blocks() {
            self.trace.define_block(id, (pc, code), captures.len(), &uses);
        }
        (id, captures)
    }

    /// Gives a block a counter, and returns its index. `could_improve` if it might rise less often
    /// once the page is translated along its likely paths.
    pub(crate) fn add_counter(&mut self, id: u32, could_improve: bool) -> u32 {
        let block = &mut self.blocks[id as usize];
        block.counter = self.counters.add(id, could_improve.then_some(block.pc));
        block.counter
    }

    /// From `host` on, the newest block's counter has been raised.
    pub(crate) fn counted_at(&mut self, host: Host) {
        if let Some(block) = self.blocks.last_mut() {
            block.counted_at = (host - block.position.host) as u16;
        }
    }

    /// From `host` on, the trace ends in words that hold only if the newest block completes.
    pub(crate) fn recorded_at(&mut self, host: Host, words: u8) {
        if let Some(block) = self.blocks.last_mut() {
            (block.recorded_at, block.record_words) = ((host - block.position.host) as u16, words);
        }
    }

    pub(crate) fn block_at(&self, host: Host) -> Option<u32> {
        (self.blocks.partition_point(|block| block.position.host <= host) as u32).checked_sub(1)
    }

    /// Counts one pass that has left its group at the block `last`, without that block's counter.
    pub(crate) fn add_pass(&mut self, last: u32) {
        let trace = (self.mode == Blocks::Tallied).then_some(&mut self.trace);
        self.counters.add_pass(&self.blocks, last, trace);
    }

    /// Takes note that a block stopped short at `host` and `rip`, with `pending` as in its site.
    pub(crate) fn cut_block(&mut self, host: Host, rip: GuestAddr, pending: i8) {
        let Some(id) = self.block_at(host) else { return };
        let block = self.blocks[id as usize];
        let Position { before, group_length, .. } = block.position;
        let ran = if pending < 0 { group_length } else { 0 }.wrapping_add_signed(pending) - before;
        if before > 0 {
            self.add_pass(id - 1);
        }
        if host - block.position.host >= block.recorded_at.into() {
            self.trace.take_back(self.unwritten_words(&block, ran));
        }
        if host - block.position.host >= block.counted_at.into() {
            self.counters.take_back(block.counter);
        }
        match self.mode {
            Blocks::Ignored | Blocks::Modelled | Blocks::ModelledWithReuse { .. } => {}
            Blocks::Counted => self.counters.add_part(block.position.name, block.pc..rip, ran),
            Blocks::Tallied => self.trace.add_runs(id as usize, ran, 1),
            Blocks::Traced | Blocks::TracedWithAddresses => self.trace.cut(ran),
        }
    }

    /// How many words at the trace's end mean nothing, since only `ran` instructions of a block ran.
    fn unwritten_words(&self, block: &Block, ran: u8) -> usize {
        let words = usize::from(block.record_words);
        if !self.mode.are_modelled() {
            return words;
        }
        let writers = &self.word_writers[block.first_word as usize..][..words];
        writers.iter().filter(|&&writer| writer >= ran).count()
    }

    /// Takes note of an instruction that ran outside any block.
    pub(crate) fn add_single(&mut self, single: &Stepped) {
        if self.mode == Blocks::Counted {
            let pc = single.instruction.pc();
            self.counters.add_part(pc, pc.span(1), 1);
        }
        if self.models.is_some() {
            if !single.accesses.is_empty() {
                self.take_trace(single.count, |_| {});
                self.models.iter_mut().for_each(|models| models.add_single(&single.accesses));
            }
        } else if self.is_tracing() {
            let has_addresses = self.mode == Blocks::TracedWithAddresses;
            self.trace.add_single(single, if has_addresses { &single.accesses } else { &[] });
        }
    }

    /// Forgets the blocks, whose code is gone, and keeps their counts.
    pub(crate) fn forget_blocks(&mut self) {
        self.tally();
        self.counters.forget_blocks(&self.blocks);
        self.blocks.clear();
        self.word_writers.clear();
        self.trace.forget_sites();
        self.functions.forget(&(GuestAddr::NULL..GuestAddr::MAX));
    }

    /// The longest run between two calls of [`Self::review`]. No counter can overflow in two.
    pub(crate) fn review_interval(&self) -> u64 {
        self.counters.review_interval()
    }

    /// Returns the hot pages that are to be translated again, if it is time to look.
    pub(crate) fn review(&mut self, count: Count) -> Vec<GuestAddr> {
        if !self.counters.were_emptied {
            if count.0.abs_diff(self.reviewed_at.0) < self.review_interval() {
                return Vec::new();
            }
            self.tally();
        }
        self.reviewed_at = count;
        self.counters.take_hot_pages(&self.blocks)
    }

    pub(crate) fn profile_at(&self, pc: GuestAddr) -> Option<&BranchProfile> {
        self.counters.profile_at(pc)
    }
}
