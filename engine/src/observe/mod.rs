//! What a tool can learn of a run without stopping it: block counts, a trace, and watchpoints.
//!
//! A trace is records of 64-bit words, which [`tag`] describes. Blocks and sites are defined before
//! their first use, and a number may be defined again.

mod captures;
mod counts;
mod functions;
mod models;
mod odds;
mod trace;
mod watch;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory};

pub(crate) use self::captures::Capture;
use self::counts::Sums;
use self::functions::Functions;
pub(crate) use self::models::BRANCH;
pub use self::models::Misses;
use self::models::Models;
pub(crate) use self::odds::Odds;
use self::trace::Trace;
pub use self::trace::{Transfer, tag};
pub use self::watch::Watchpoint;
pub(crate) use self::watch::{SMALL_ACCESS, Watches};
use crate::access::{self, Access, Operand};
use crate::emit::Host;
use crate::layout::{Layout, low};
use crate::table::Table;

/// What is kept of the blocks that run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Blocks {
    /// Nothing.
    #[default]
    Ignored,
    /// How many instructions ran in each, until it is taken.
    Counted,
    /// How often each ran, which goes into the trace in bulk.
    Tallied,
    /// Each run, in order.
    Traced,
    /// Nothing but the [`Misses`] of their accesses and branches.
    Modelled,
}

/// What is observed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// See [`Blocks`].
    pub blocks: Blocks,
    /// The trace has the address of each access. Only with [`Blocks::Traced`].
    pub addresses: bool,
    /// The trace has each call, return and jump out of a function.
    pub transfers: bool,
}

/// Where a block stands among the others.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub host: Host,
    /// The address of the branch that it leads to, which is the same however it was translated.
    pub name: u64,
    pub opens_fragment: bool,
    /// The instructions of its group that come before it, and all of them.
    pub before: u8,
    pub group_length: u8,
}

/// One translation of instructions that run together.
#[derive(Clone, Copy)]
struct Block {
    pc: u64,
    place: Place,
    counter: u32,
    /// How far into its translation it has been counted.
    counted_at: u16,
    /// See [`Observer::recorded_at`].
    recorded_at: u16,
    record_words: u8,
    length: u8,
    bytes: u16,
}

pub(crate) struct Observer {
    pub wanted: Wanted,
    pub factory: InstructionInfoFactory,
    pub watches: Watches,
    pub functions: Functions,
    pub trace: Trace,
    blocks: Vec<Block>,
    /// They are small and dense, since they compete with the guest for the CPU's cache.
    counters: Table<u32>,
    /// The count at the last [`Self::review`].
    reviewed_at: u64,
    sums: Sums,
    models: Option<Box<Models>>,
}

/// An instruction, as it is about to run alone.
pub(crate) struct Single {
    pub instruction: Instruction,
    pub code: [u8; 16],
    pub accesses: Vec<Access>,
    pub count: u64,
    pub rsp: u64,
    pub rax: u64,
}

impl Block {
    fn code(&self) -> Range<u64> {
        self.pc..self.pc + u64::from(self.bytes)
    }
}

impl Single {
    /// Corrects a `rep` instruction's accesses, now that `rcx` shows how far it went.
    pub fn settle_repeats(&mut self, remaining: u64) {
        if access::is_repeated(&self.instruction) {
            for access in &mut self.accesses {
                access.repeats = access.repeats.wrapping_sub(remaining);
            }
        }
    }
}

impl Observer {
    /// # Safety
    /// The low area must be mapped, and stay the engine's.
    pub unsafe fn new(layout: Layout) -> Self {
        // SAFETY: each table gets a part of its own, and holds plain integers.
        unsafe {
            Self {
                wanted: Wanted::default(),
                factory: InstructionInfoFactory::new(),
                watches: Watches::new(Table::new(layout.in_low(low::WATCH_FILTERS))),
                functions: Functions::default(),
                trace: Trace::new(Table::new(layout.in_low(low::TRACE))),
                blocks: Vec::new(),
                counters: Table::new(layout.in_low(low::COUNTERS)),
                reviewed_at: 0,
                sums: Sums::default(),
                models: None,
            }
        }
    }

    /// The blocks must have been forgotten. What is left of the trace would mean nothing now.
    pub fn want(&mut self, wanted: Wanted) {
        self.trace.take(|_| {});
        self.models = (wanted.blocks == Blocks::Modelled).then(Models::new);
        self.wanted = wanted;
    }

    /// Empties the trace into the models, if there are any, or else into `consume`.
    #[inline]
    pub fn take_trace(&mut self, consume: impl FnMut(&[u64])) {
        match &mut self.models {
            Some(models) => self.trace.take(|words| models.read(words)),
            None => self.trace.take(consume),
        }
    }

    pub fn take_misses(&mut self) -> Misses {
        self.take_trace(|_| {});
        self.models.as_mut().map(|models| core::mem::take(&mut models.misses)).unwrap_or_default()
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.wanted != Wanted::default() || !self.watches.points.is_empty()
    }

    #[inline]
    pub fn is_tracing(&self) -> bool {
        self.defines_blocks() || self.wanted.transfers || self.models.is_some()
    }

    #[inline]
    fn defines_blocks(&self) -> bool {
        matches!(self.wanted.blocks, Blocks::Tallied | Blocks::Traced)
    }

    pub fn counts_blocks(&self) -> bool {
        matches!(self.wanted.blocks, Blocks::Counted | Blocks::Tallied)
    }

    pub fn observes_memory(&self) -> bool {
        self.wanted.addresses || self.models.is_some() || !self.watches.points.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.blocks.len() + (1 << 10) < self.counters.len() + self.counters.room()
    }

    pub fn operands(&mut self, instruction: &Instruction) -> Vec<Operand> {
        access::operands(&mut self.factory, instruction)
    }

    /// Numbers a new block, whose `code` starts at `pc`. Returns the number, and what translated
    /// code must write after it in each record.
    pub fn add_block<'a>(
        &mut self,
        place: Place,
        instructions: impl ExactSizeIterator<Item = &'a Instruction>,
        (pc, code): (u64, &[u8]),
    ) -> (u32, Vec<Capture>) {
        let (length, bytes) = (instructions.len() as u8, code.len() as u16);
        let (counted_at, recorded_at, record_words) = (u16::MAX, u16::MAX, 0);
        let (id, counter) = (self.blocks.len() as u32, 0);
        let block =
            Block { pc, place, counter, counted_at, recorded_at, record_words, length, bytes };
        if self.counts_blocks() {
            self.sums.add_block(&block);
        }
        self.blocks.push(block);
        let (captures, uses) = match self.wanted.addresses {
            true => captures::plan(&mut self.factory, id, instructions),
            false if self.models.is_some() => {
                (captures::each(&mut self.factory, instructions), Vec::new())
            }
            false => Default::default(),
        };
        if self.defines_blocks() {
            self.trace.define_block(id, (pc, code), captures.len(), &uses);
        }
        (id, captures)
    }

    /// The newest block has been counted from `host` on.
    pub fn counted_at(&mut self, host: Host) {
        if let Some(block) = self.blocks.last_mut() {
            block.counted_at = (host - block.place.host) as u16;
        }
    }

    /// From `host` on, the trace ends in words that hold only if the newest block completes.
    pub fn recorded_at(&mut self, host: Host, words: u8) {
        if let Some(block) = self.blocks.last_mut() {
            (block.recorded_at, block.record_words) = ((host - block.place.host) as u16, words);
        }
    }

    pub fn block_at(&self, host: Host) -> Option<u32> {
        (self.blocks.partition_point(|block| block.place.host <= host) as u32).checked_sub(1)
    }

    /// Takes note that a block stopped short at `host` and `rip`, with `pending` as in its site.
    pub fn cut_block(&mut self, host: Host, rip: u64, pending: i8) {
        let Some(id) = self.block_at(host) else { return };
        let block = self.blocks[id as usize];
        let Place { before, group_length, .. } = block.place;
        let ran = if pending < 0 { group_length } else { 0 }.wrapping_add_signed(pending) - before;
        if before > 0 {
            self.add_pass(id - 1);
        }
        if host - block.place.host >= block.recorded_at.into() {
            self.trace.take_back(block.record_words.into());
        }
        if host - block.place.host >= block.counted_at.into() {
            self.counters[block.counter as usize] -= 1;
        }
        match self.wanted.blocks {
            Blocks::Ignored | Blocks::Modelled => {}
            Blocks::Counted => self.sums.add_part(block.place.name, block.pc..rip, ran),
            Blocks::Tallied => self.trace.add_runs(id as usize, ran, 1),
            Blocks::Traced => self.trace.cut(ran),
        }
    }

    /// Takes note of an instruction that ran outside any block.
    pub fn add_single(&mut self, single: &Single) {
        if self.wanted.blocks == Blocks::Counted {
            let pc = single.instruction.ip();
            self.sums.add_part(pc, pc..pc.saturating_add(1), 1);
        }
        if let Some(models) = &mut self.models {
            if !single.accesses.is_empty() {
                self.trace.take(|words| models.read(words));
                models.add_single(&single.accesses);
            }
        } else if self.is_tracing() {
            let accesses = if self.wanted.addresses { &single.accesses[..] } else { &[] };
            self.trace.add_single(single, accesses);
        }
    }

    /// Forgets the blocks, whose code is gone, and keeps their counts.
    pub fn forget_blocks(&mut self) {
        self.empty_counters();
        self.sums.forget_blocks(&self.blocks);
        self.blocks.clear();
        self.counters.set_length(0);
        self.trace.forget_sites();
        self.functions.forget(&(0..u64::MAX));
    }
}
