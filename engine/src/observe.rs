//! What a tool can learn of a run without stopping it: block counts, a trace, and watchpoints.
//!
//! A trace is 64-bit words. A record starts with the number of a block that ran, followed by the
//! address of each of its accesses (if wanted) and, if it ends in a call or return, `rsp` and `rax`
//! before that instruction. Other records start with one of the [`tag`]s. A block is defined before
//! its first use, and a number may be defined again.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory};

use crate::access::{self, Access, Operand};
use crate::emit::Host;
use crate::layout::{Layout, low, overlap};
use crate::table::Table;

/// The upper half of a record's first word. The lower half is an argument.
pub mod tag {
    /// A block's number. Then its address, `bytes << 32 | accesses`, its code padded to whole words,
    /// and for each access `instruction << 32 | size << 8 | flags`.
    pub const DEFINE: u64 = 1;
    /// The record before stopped after this many instructions. Its other words mean nothing.
    pub const CUT: u64 = 2;
    /// One instruction ran; the argument is `bytes << 16 | accesses`. Then its address, two words of
    /// code, `rsp` and `rax` before it, and for each access its address, its repeats and
    /// `size << 8 | flags`.
    pub const SINGLE: u64 = 3;

    /// A flag of an access.
    pub const READS: u64 = 1;
    /// A flag of an access.
    pub const WRITES: u64 = 2;
    /// A flag of an access.
    pub const BACKWARDS: u64 = 4;
}

/// Accesses up to this size use the finer of the two watchpoint filters.
pub(crate) const SMALL_ACCESS: u64 = 8;
/// A block of one call: its number, two addresses, `rsp` and `rax`.
const MOST_WORDS_PER_INSTRUCTION: usize = 5;

/// What is kept of the blocks that run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Blocks {
    /// Nothing.
    #[default]
    Ignored,
    /// How many instructions ran in each.
    Counted,
    /// Each run, in order.
    Traced,
}

/// What is observed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// See [`Blocks`].
    pub blocks: Blocks,
    /// The trace has the address of each access. Only with [`Blocks::Traced`].
    pub addresses: bool,
}

/// Memory whose use stops the guest, just after the instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watchpoint {
    /// Where.
    pub range: Range<u64>,
    /// Reading it stops.
    pub reads: bool,
    /// Writing it stops.
    pub writes: bool,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Block {
    pc: u64,
    host: Host,
    length: u16,
    bytes: u16,
}

impl Block {
    fn end(&self) -> u64 {
        self.pc + u64::from(self.bytes)
    }
}

pub(crate) struct Observer {
    pub wanted: Wanted,
    pub factory: InstructionInfoFactory,
    pub watchpoints: Vec<Watchpoint>,
    filters: Table<u8>,
    blocks: Table<Block>,
    counters: Table<u64>,
    /// Instructions that the counters do not show, or show though they never ran; by block address.
    corrections: BTreeMap<u64, i64>,
    /// How often each stretch of code ran, by its first address and its end. Stretches overlap.
    runs: BTreeMap<(u64, u64), i64>,
    /// The runs of each block that have left its counter, and are not in `runs`.
    counted: Vec<u64>,
    pub trace: Table<u64>,
}

pub(crate) fn passes_stack(instruction: &Instruction) -> bool {
    use FlowControl::*;
    matches!(instruction.flow_control(), Call | IndirectCall | Return)
}

fn access_word(size: u64, reads: bool, writes: bool) -> u64 {
    size << 8 | (u64::from(reads) * tag::READS) | (u64::from(writes) * tag::WRITES)
}

fn words_of(code: &[u8]) -> impl Iterator<Item = u64> {
    code.chunks(8).map(|chunk| chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))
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
                watchpoints: Vec::new(),
                filters: Table::new(layout.in_low(low::WATCH_FILTERS)),
                blocks: Table::new(layout.in_low(low::BLOCKS)),
                counters: Table::new(layout.in_low(low::COUNTERS)),
                corrections: BTreeMap::new(),
                runs: BTreeMap::new(),
                counted: Vec::new(),
                trace: Table::new(layout.in_low(low::TRACE)),
            }
        }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.wanted.blocks != Blocks::Ignored || !self.watchpoints.is_empty()
    }

    #[inline]
    pub fn is_tracing(&self) -> bool {
        self.wanted.blocks == Blocks::Traced
    }

    pub fn observes_memory(&self) -> bool {
        self.wanted.addresses || !self.watchpoints.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.counters.room() > 1 << 10
    }

    /// How many instructions the trace is sure to hold, besides the records of one translation.
    pub fn trace_room(&self) -> u64 {
        (self.trace.room().saturating_sub(1 << 12) / MOST_WORDS_PER_INSTRUCTION) as u64
    }

    pub fn operands(&mut self, instruction: &Instruction) -> Vec<Operand> {
        access::operands(&mut self.factory, instruction)
    }

    pub fn is_watching(&self, operand: &Operand) -> bool {
        let matches =
            |point: &Watchpoint| point.reads && operand.reads || point.writes && operand.writes;
        self.watchpoints.iter().any(matches)
    }

    /// The first watched address that one of `accesses` uses.
    pub fn watchpoint_hit(&self, accesses: &[Access]) -> Option<u64> {
        accesses.iter().find_map(|access| {
            let points = self.watchpoints.iter();
            points
                .filter(|point| point.reads && access.reads || point.writes && access.writes)
                .map(|point| overlap(&point.range, &access.range()))
                .find_map(|common| (!common.is_empty()).then_some(common.start))
        })
    }

    /// Marks, by their low 16 bits, the addresses at which an access could reach a watchpoint.
    pub fn set_watchpoints(&mut self, watchpoints: Vec<Watchpoint>) {
        self.filters.set_length(2 << 16);
        self.filters.fill(0);
        for (filter, reach) in self.filters.chunks_mut(1 << 16).zip([SMALL_ACCESS, 64]) {
            for Watchpoint { range, .. } in &watchpoints {
                let near = range.start.saturating_sub(reach - 1)..range.end;
                near.take(1 << 16).for_each(|address| filter[usize::from(address as u16)] = 1);
            }
        }
        self.watchpoints = watchpoints;
    }

    /// Numbers a new block. Returns the number, and the words that follow it in each record.
    pub fn add_block(
        &mut self,
        host: Host,
        instructions: &[Instruction],
        code: &[u8],
    ) -> (u32, i32) {
        let (pc, last) = (instructions[0].ip(), &instructions[instructions.len() - 1]);
        let (length, bytes) = (instructions.len() as u16, last.next_ip() - pc);
        let id = self.blocks.push(Block { pc, host, length, bytes: bytes as u16 });
        self.counters.push(0);
        if !self.is_tracing() {
            return (id, 0);
        }
        let mut accesses = Vec::new();
        for (index, instruction) in instructions.iter().enumerate() {
            if self.wanted.addresses {
                let word = |used: Operand| {
                    (index as u64) << 32 | access_word(used.size, used.reads, used.writes)
                };
                accesses.extend(self.operands(instruction).into_iter().map(word));
            }
        }
        self.trace.extend(&[
            tag::DEFINE << 32 | u64::from(id),
            pc,
            bytes << 32 | accesses.len() as u64,
        ]);
        words_of(&code[..bytes as usize]).for_each(|word| _ = self.trace.push(word));
        self.trace.extend(&accesses);
        (id, accesses.len() as i32 + 2 * i32::from(passes_stack(last)))
    }

    /// Takes note that a block stopped short at `host` and `rip`, with `pending` as in its site.
    pub fn cut_block(&mut self, host: Host, rip: u64, pending: i8) {
        let Some(index) = self.blocks.partition_point(|block| block.host <= host).checked_sub(1)
        else {
            return;
        };
        let block = self.blocks[index];
        match self.wanted.blocks {
            Blocks::Ignored => {}
            Blocks::Counted => {
                *self.corrections.entry(block.pc).or_default() += i64::from(pending);
                let miscounted = if pending < 0 { (rip, block.end()) } else { (block.pc, rip) };
                *self.runs.entry(miscounted).or_default() += i64::from(pending.signum());
            }
            Blocks::Traced => {
                let ran =
                    i64::from(pending) + if pending < 0 { i64::from(block.length) } else { 0 };
                self.trace.push(tag::CUT << 32 | ran as u64);
            }
        }
    }

    /// Takes note of an instruction that ran outside any block.
    pub fn add_single(&mut self, single: &Single) {
        let pc = single.instruction.ip();
        match self.wanted.blocks {
            Blocks::Ignored => {}
            Blocks::Counted => {
                *self.corrections.entry(pc).or_default() += 1;
                *self.runs.entry((pc, pc.saturating_add(1))).or_default() += 1;
            }
            Blocks::Traced => {
                let accesses = if self.wanted.addresses { &single.accesses[..] } else { &[] };
                let argument = (single.instruction.len() as u64) << 16 | accesses.len() as u64;
                self.trace.extend(&[tag::SINGLE << 32 | argument, pc]);
                words_of(&single.code).for_each(|word| _ = self.trace.push(word));
                self.trace.extend(&[single.rsp, single.rax]);
                for access in accesses {
                    let flags = access_word(access.size, access.reads, access.writes)
                        | (u64::from(access.backwards) * tag::BACKWARDS);
                    self.trace.extend(&[access.address, access.repeats, flags]);
                }
            }
        }
    }

    /// The instructions run since the last call, by block address. An address may come more than
    /// once, and the sum for it is what holds.
    pub fn take_counts(&mut self) -> Vec<(u64, i64)> {
        let mut counts: Vec<_> = core::mem::take(&mut self.corrections).into_iter().collect();
        self.counted.resize(self.counters.len(), 0);
        for (index, runs) in self.counters.iter_mut().enumerate() {
            if *runs != 0 {
                let block = self.blocks[index];
                self.counted[index] += *runs;
                counts.push((block.pc, (core::mem::take(runs) * u64::from(block.length)) as i64));
            }
        }
        counts
    }

    /// The runs of each stretch of code that [`Self::take_counts`] has seen since the last call.
    pub fn take_runs(&mut self) -> impl Iterator<Item = ((u64, u64), i64)> {
        let blocks = self.counted.drain(..).zip(self.blocks.iter()).filter(|(runs, _)| *runs != 0);
        blocks
            .map(|(runs, block)| ((block.pc, block.end()), runs as i64))
            .chain(core::mem::take(&mut self.runs))
    }

    /// Forgets the blocks, whose code is gone, and keeps their counts.
    pub fn forget_blocks(&mut self) {
        for (pc, instructions) in self.take_counts() {
            *self.corrections.entry(pc).or_default() += instructions;
        }
        for (stretch, runs) in Vec::from_iter(self.take_runs()) {
            *self.runs.entry(stretch).or_default() += runs;
        }
        self.blocks.set_length(0);
        self.counters.set_length(0);
    }
}

/// An instruction, as it is about to run alone.
pub(crate) struct Single {
    pub instruction: Instruction,
    pub code: [u8; 16],
    pub accesses: Vec<Access>,
    pub rsp: u64,
    pub rax: u64,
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
