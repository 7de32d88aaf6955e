//! Emits what an [`Observer`](crate::observe::Observer) asks for. Nothing here saves the flags:
//! the sequences leave them alone, or stand where they are dead.

use alloc::vec::Vec;

use iced_x86::Register;

use super::plan::Item;
use super::{Detour, Translator};
use crate::access::Operand;
use crate::cache::Way;
use crate::emit::{Host, MOVZX_BYTE, MOVZX_WORD, Mem, R10, RAX, RSP, Size};
use crate::layout::low;
use crate::observe::{Blocks, SMALL_ACCESS, passes_stack};

/// A segment that is being observed.
pub(super) struct OpenBlock {
    id: u32,
    /// The words of its trace record that are still to be written.
    unwritten: i32,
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
    pub(super) fn open_block(&mut self, items: &[Item]) -> Option<OpenBlock> {
        if !self.observer.is_active() || self.plan.way == Way::SINGLE {
            return None;
        }
        let instructions: Vec<_> = items.iter().map(|item| item.instruction).collect();
        let code = &self.code[(instructions[0].ip() - self.plan.pc) as usize..];
        let (id, words) = self.observer.add_block(self.cache.code.here(), &instructions, code);
        if self.observer.wanted.blocks == Blocks::Traced {
            let cursor = self.cache.routines.cursor();
            self.take_scratch();
            self.out().load(R10, cursor);
            self.out().store_value(Size::Wide, Mem::based(R10, 0), id);
            self.out().lea(R10, Mem::based(R10, 8 + 8 * words));
            self.out().store(cursor, R10);
        }
        Some(OpenBlock { id, unwritten: words })
    }

    /// ```text
    /// inc qword [counter]     ; where the flags are live: load r10, lea, store
    /// ```
    pub(super) fn count_block(&mut self, block: &OpenBlock, flags_are_dead: bool) {
        if self.observer.wanted.blocks != Blocks::Counted {
            return;
        }
        let counter = Mem::at((self.layout.low + low::COUNTERS.start) as Host + 8 * block.id);
        if flags_are_dead {
            self.out().with_memory(Size::Wide, &[0xff], 0, counter);
        } else {
            self.take_scratch();
            self.out().load(R10, counter);
            self.out().lea(R10, Mem::based(R10, 1));
            self.out().store(counter, R10);
        }
    }

    /// Emits what must come just before an item.
    pub(super) fn observe(&mut self, block: &mut OpenBlock, index: usize) {
        let (item, wanted) = (&self.plan.items[index], self.observer.wanted);
        if self.observer.observes_memory() {
            for operand in self.observer.operands(&item.instruction) {
                if self.observer.is_watching(&operand) {
                    self.load_address(index, &operand);
                    self.emit_watch_probe(item, &operand);
                }
                if wanted.addresses {
                    self.load_address(index, &operand);
                    self.append_scratch(block);
                }
            }
        }
        if wanted.blocks == Blocks::Traced && passes_stack(&item.instruction) {
            let cursor = self.cache.routines.cursor();
            self.take_scratch();
            self.out().load(R10, cursor);
            self.out().store(Mem::based(R10, -16), RSP);
            self.out().store(Mem::based(R10, -8), RAX);
        }
        self.free_registers(index);
    }

    /// Leaves an operand's address in `r10`.
    fn load_address(&mut self, index: usize, operand: &Operand) {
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

    /// Writes `r10` as the next word of the block's record.
    fn append_scratch(&mut self, block: &mut OpenBlock) {
        let routines = self.cache.routines;
        self.out().store(routines.spill(), RAX);
        self.out().load(RAX, routines.cursor());
        self.out().store(Mem::based(RAX, -8 * block.unwritten), R10);
        self.out().load(RAX, routines.spill());
        block.unwritten -= 1;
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
