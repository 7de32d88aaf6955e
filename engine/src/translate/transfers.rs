//! Emits the trace's records of calls, returns, and whatever else leaves a function. A fragment
//! then ends with its function. None of the sequences here touches a flag.

use core::ops::Range;

use super::plan::Item;
use super::{Detour, Translator};
use crate::classify::{Class, general_number};
use crate::emit::{Host, JMP, Mem, R10, RAX, RCX, RSP, Size};
use crate::observe::Transfer;

impl Translator<'_> {
    fn function(&self) -> Range<u64> {
        self.observer.functions.at(self.plan.pc).unwrap_or_default()
    }

    /// Emits the record of an item that may be a branch, just before it.
    pub(super) fn record_branch(&mut self, index: usize) {
        let item = &self.plan.items[index];
        let target = item.instruction.near_branch_target();
        let kind = match item.class {
            Class::Call => Transfer::Call,
            Class::IndirectCall => Transfer::IndirectCall,
            Class::IndirectJump => Transfer::IndirectJump,
            Class::Return => Transfer::Return,
            Class::Jump if !self.function().contains(&target) => Transfer::Jump,
            Class::Branch | Class::ShortBranch => return self.record_conditional(item),
            _ => return,
        };
        if !matches!(kind, Transfer::Call | Transfer::Jump) {
            self.capture_target(index);
        }
        self.record(item, kind, target, self.pending + 1);
        self.observer.recorded_at(self.cache.code.here(), kind.words());
    }

    /// Emits the record of an item that runs on into the next function, just after it.
    pub(super) fn record_running_on(&mut self, item: &Item) {
        let next = item.instruction.next_ip();
        if self.observer.wanted.transfers
            && item.class == Class::Plain
            && next >= self.function().end
        {
            self.record(item, Transfer::Jump, next, self.pending);
        }
    }

    fn record_conditional(&mut self, item: &Item) {
        let (target, next) = (item.instruction.near_branch_target(), item.instruction.next_ip());
        for (is_taken, to) in [(true, target), (false, next)] {
            if !self.function().contains(&to) {
                self.take_scratch();
                let skip = self.skip_unless(item, is_taken);
                self.record(item, Transfer::Jump, to, self.pending + 1);
                let (here, spill) = (self.out().here(), self.cache.routines.spill());
                self.out().retarget(skip, here);
                if item.class == Class::ShortBranch {
                    self.out().load(RCX, spill);
                }
            }
        }
    }

    /// Tries a conditional branch out, and returns the end of a jump that is taken if it goes the
    /// other way. `loop` changes `rcx`, which is left in `spill`.
    fn skip_unless(&mut self, item: &Item, is_taken: bool) -> Host {
        if item.class == Class::Branch {
            let condition = (item.instruction.condition_code() as u8 - 1) ^ u8::from(is_taken);
            return self.out().branch(&[0x0f, 0x80 | condition], 0);
        }
        let (bytes, spill) = (self.bytes_of(&item.instruction), self.cache.routines.spill());
        self.out().store(spill, RCX);
        self.out().extend(&bytes[..bytes.len() - 1]);
        // loop over_the_jump, or: loop to_the_jump; jmp short over_it
        self.out().extend(if is_taken { &[5] } else { &[2, 0xeb, 5] });
        self.out().branch(JMP, 0)
    }

    /// Writes where an indirect branch goes as the next record's second word. Can fault.
    fn capture_target(&mut self, index: usize) {
        let item = &self.plan.items[index];
        if let Some(operand) = self.observer.operands(&item.instruction).iter().find(|it| it.reads)
        {
            self.load_address(index, operand);
            self.mark(item, Detour::None);
            self.out().load(R10, Mem::based(R10, 0));
        } else {
            self.free_registers(index);
            self.take_scratch();
            self.out().copy(R10, general_number(item.instruction.op0_register()).unwrap_or(R10));
        }
        self.store_scratch(8);
    }

    /// ```text
    /// mov r10, [cursor]
    /// mov [r10], counter32
    /// mov dword [r10 + 4], tag
    /// mov [r10 + n], rsp          ; and rax, as far as the kind has them
    /// lea r10, [r10 + record_size]
    /// mov [cursor], r10
    /// ```
    fn record(&mut self, item: &Item, kind: Transfer, to: u64, pending: i8) {
        let (ends, function) = ((item.instruction.ip(), to), self.function());
        let tag = self.observer.trace.define_site(kind, ends, pending, &function);
        self.load_cursor();
        let counter = self.state.counter();
        self.out().with_memory(Size::Default, &[0x89], counter, Mem::based(R10, 0));
        self.out().store_value(Size::Default, Mem::based(R10, 4), tag);
        let first_word = if kind == Transfer::Call { 1 } else { 2 };
        for (word, register) in (first_word..kind.words()).zip([RSP, RAX]) {
            self.out().store(Mem::based(R10, 8 * i32::from(word)), register);
        }
        self.advance_cursor(kind.words().into());
    }
}
