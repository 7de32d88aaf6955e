//! Emits what an [`Observer`](crate::observe::Observer) asks for. Nothing here saves the flags:
//! the sequences leave them alone, or stand where they are dead.

use alloc::vec::Vec;

use iced_x86::{Instruction, Mnemonic, Register, RflagsBits};

use super::plan::Item;
use super::segments::Segment;
use super::{Detour, Translator};
use crate::access::Operand;
use crate::cache::Way;
use crate::classify::{Class, general_number, kills_flags};
use crate::emit::{Host, MOVZX_BYTE, MOVZX_WORD, Mem, R10, RAX, Size};
use crate::layout::{PAGE, low};
use crate::observe::{BRANCH, Blocks, Capture, Place, SMALL_ACCESS};

/// Instructions on `dword [rip + x]`, which is the shortest form, and is encoded like a branch.
const INCREMENT: &[u8] = &[0xff, 0x05];
const LOAD_R10D: &[u8] = &[0x44, 0x8b, 0x15];
const STORE_R10D: &[u8] = &[0x44, 0x89, 0x15];

/// A segment that is being observed.
pub(super) struct OpenBlock {
    first: usize,
    /// The item before which it is counted, its counter, and whether the flags are dead there.
    counted_before: Option<(usize, u32, bool)>,
    /// The words of its trace record that are still to be written, the next one last.
    captures: Vec<Capture>,
    /// After those comes a word for its conditional branch.
    has_outcome: bool,
}

/// Whether it overwrites all that an `inc` before it has changed, without reading any of it.
fn hides_increment(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    const CHANGED: u32 =
        RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;
    let defined = instruction.rflags_modified() & !instruction.rflags_undefined();
    matches!(instruction.mnemonic(), Test | And | Or | Xor)
        || defined & !instruction.rflags_read() & CHANGED == CHANGED
            && !instruction.is_string_instruction()
}

impl Translator<'_> {
    /// Starts a segment's record in the trace:
    ///
    /// ```text
    /// mov r10, [cursor]
    /// mov qword [r10], id
    /// lea r10, [r10 + record_size]
    /// mov [cursor], r10
    /// ```
    pub(super) fn open_block(&mut self, segment: &Segment) -> Option<OpenBlock> {
        if !self.observer.is_active() || self.plan.way == Way::SINGLE {
            return None;
        }
        let (first, items) = (segment.items.start, &self.plan.items[segment.items.clone()]);
        let (pc, end) = (items[0].instruction.ip(), items[items.len() - 1].instruction.next_ip());
        let code = &self.code[(pc % PAGE) as usize..][..(end - pc) as usize];
        let instructions = items.iter().map(|item| &item.instruction);
        let place = self.place_of(segment);
        let (id, mut captures) = self.observer.add_block(place, instructions, (pc, code));
        if self.observer.wanted.blocks == Blocks::Traced {
            self.load_cursor();
            self.out().store_value(Size::Wide, Mem::based(R10, 0), id);
            self.advance_cursor(1 + captures.len());
        }
        let is_modelled = self.observer.wanted.blocks == Blocks::Modelled;
        let has_outcome = is_modelled && items[items.len() - 1].class == Class::Branch;
        let words = captures.len() + usize::from(has_outcome);
        if is_modelled && words > 0 {
            // A block that stops short is left out: one in many thousands.
            self.load_cursor();
            self.advance_cursor(words);
            self.observer.recorded_at(self.cache.code.here(), words as u8);
        }
        captures.reverse();
        let counted_before = (self.observer.counts_blocks() && segment.ends_group()).then(|| {
            let last = &items[items.len() - 1];
            let has_unknown_odds = last.class == Class::Branch && last.exit_odds.is_none();
            let counter = self.observer.add_counter(id, has_unknown_odds && self.plan.is_linked());
            let dead = self.dead_flags_in(items);
            (first + dead.unwrap_or(0), counter, dead.is_some())
        });
        Some(OpenBlock { first, counted_before, captures, has_outcome })
    }

    fn place_of(&self, segment: &Segment) -> Place {
        let onwards = &self.plan.items[segment.items.end - 1..];
        let transfer = onwards.iter().find(|it| it.class != Class::Plain);
        Place {
            host: self.cache.code.here(),
            name: transfer.unwrap_or(&onwards[onwards.len() - 1]).instruction.ip(),
            opens_fragment: segment.items.start == 0,
            before: (segment.items.start - segment.group.start) as u8,
            group_length: segment.group.len() as u8,
        }
    }

    /// An instruction that faults would show the wrong flags. But a replay nears each of the
    /// guest's faults block by block, and after one of the engine's the instruction runs at once.
    fn dead_flags_in(&self, items: &[Item]) -> Option<usize> {
        let are_dead = if self.plan.is_linked() { hides_increment } else { kills_flags };
        items.iter().position(|item| are_dead(&item.instruction))
    }

    pub(super) fn load_cursor(&mut self) {
        let cursor = self.cache.routines.cursor();
        self.take_scratch();
        self.out().load(R10, cursor);
    }

    pub(super) fn advance_cursor(&mut self, words: usize) {
        let cursor = self.cache.routines.cursor();
        self.out().lea(R10, Mem::based(R10, 8 * words as i32));
        self.out().store(cursor, R10);
    }

    /// ```text
    /// inc dword [counter]     ; where the flags are live: load r10, lea, store
    /// ```
    pub(super) fn count_block(&mut self, counter: u32, flags_are_dead: bool) {
        let counter = (self.layout.low + low::COUNTERS.start) as Host + 4 * counter;
        if flags_are_dead {
            self.out().branch(INCREMENT, counter);
        } else {
            self.take_scratch();
            self.out().branch(LOAD_R10D, counter);
            self.out().with_memory(Size::Default, &[0x8d], R10, Mem::based(R10, 1));
            self.out().branch(STORE_R10D, counter);
        }
    }

    /// Emits what must come just before an item.
    pub(super) fn observe(&mut self, block: &mut OpenBlock, index: usize) {
        let item = &self.plan.items[index];
        if !self.observer.watches.points.is_empty() {
            for operand in self.observer.operands(&item.instruction) {
                if self.observer.watches.concern(&operand) {
                    self.load_address(index, &operand);
                    self.emit_watch_probe(item, &operand);
                }
            }
        }
        while let Some(next) = block.captures.pop_if(|it| block.first + it.instruction == index) {
            let later = block.captures.len() + usize::from(block.has_outcome);
            self.capture(index, &next.operand, -8 - 8 * later as i32);
        }
        if block.has_outcome && item.class == Class::Branch {
            self.capture_outcome(&item.instruction);
        }
        if let Some((_, counter, are_dead)) = block.counted_before.filter(|it| it.0 == index) {
            self.count_block(counter, are_dead);
            self.observer.counted_at(self.cache.code.here());
        }
        if self.observer.wanted.transfers {
            self.record_branch(index);
        }
        self.free_registers(index);
    }

    /// Writes an operand's address at `offset` from the cursor.
    fn capture(&mut self, index: usize, operand: &Operand, offset: i32) {
        let is_register = operand.is_base_plus_offset() && operand.offset == 0;
        if let Some(base) = general_number(operand.base).filter(|&it| is_register && it != R10) {
            self.load_cursor();
            self.out().store(Mem::based(R10, offset), base);
        } else {
            self.load_address(index, operand);
            self.store_scratch(offset);
        }
    }

    /// ```text
    /// mov   r10, [cursor]
    /// mov   dword [r10 - 8], address << 8
    /// mov   dword [r10 - 4], BRANCH
    /// setcc byte [r10 - 8]
    /// ```
    fn capture_outcome(&mut self, branch: &Instruction) {
        let set = [0x0f, 0x90 | (branch.condition_code() as u8 - 1)];
        self.load_cursor();
        self.out().store_value(Size::Default, Mem::based(R10, -8), (branch.ip() as u32) << 8);
        self.out().store_value(Size::Default, Mem::based(R10, -4), BRANCH);
        self.out().with_memory(Size::Default, &set, 0, Mem::based(R10, -8));
    }

    /// Leaves an operand's address in `r10`.
    pub(super) fn load_address(&mut self, index: usize, operand: &Operand) {
        self.free_registers(index);
        self.take_scratch();
        let form = self.address_form(operand.base, operand.index, operand.scale, operand.offset);
        self.out().lea(R10, form);
        if operand.segment == Register::FS {
            let routines = self.cache.routines;
            self.out().store(routines.spill(), RAX);
            self.out().load(RAX, routines.fs_base());
            self.out().lea(R10, Mem::based(R10, 0).plus(RAX, 0));
            self.out().load(RAX, routines.spill());
        }
    }

    /// Writes `r10` at `offset` from the cursor.
    pub(super) fn store_scratch(&mut self, offset: i32) {
        let routines = self.cache.routines;
        self.out().store(routines.spill(), RAX);
        self.out().load(RAX, routines.cursor());
        self.out().store(Mem::based(RAX, offset), R10);
        self.out().load(RAX, routines.spill());
    }

    /// ```text
    /// movzx r10d, r10w
    /// movzx r10d, byte [r10 + filter]     ; 1 near a watchpoint, else 0
    /// movzx r10d, byte [r10 + guard - 1]  ; faults on 1
    /// ```
    fn emit_watch_probe(&mut self, item: &Item, operand: &Operand) {
        let large = u64::from(operand.size > SMALL_ACCESS) << 16;
        let filter = (self.layout.low + low::WATCH_FILTERS.start + large) as i32;
        let edge = self.guard() as i32 - 1;
        self.out().with_register(Size::Default, MOVZX_WORD, R10, R10);
        self.out().with_memory(Size::Default, MOVZX_BYTE, R10, Mem::based(R10, filter));
        self.mark(item, Detour::WatchProbe);
        self.out().with_memory(Size::Default, MOVZX_BYTE, R10, Mem::based(R10, edge));
    }
}
