//! Emits the instruction count and the budget test.

use super::segments::Segment;
use super::{Detour, Translator};
use crate::cache::{Exit, Reason};
use crate::emit::{ADDRESS_32, Host, JGE, JMP, MOVZX_BYTE, Mem, R10, Size};
use crate::layout::low;

impl Translator<'_> {
    /// Adds a segment's whole group to the counter, and perhaps tests it:
    ///
    /// ```text
    /// lea counter, [counter + n]  ; or, before an instruction that kills the flags:
    ///                             ;   add counter, n
    ///                             ;   jge out, which the CPU fuses with it, unlike `jns`
    /// ```
    pub(super) fn emit_count(&mut self, segment: &Segment, before: usize) {
        let item = &self.plan.items[before];
        let (counter, length) = (self.state.counter(), segment.group.len() as i8);
        self.pending -= length;
        if segment.tests_budget && segment.flags_are_dead {
            self.out().with_register(Size::Wide, &[0x83], 0, counter);
            self.out().push(length as u8);
            let branch = self.out().branch(JGE, 0);
            self.cache.add_exit(
                item.instruction.ip(),
                branch,
                Reason::BUDGET,
                self.state,
                self.pending,
            );
            return;
        }
        self.out().lea(counter, Mem::based(counter, length.into()));
        if segment.tests_budget {
            self.take_scratch();
            self.mark(item, Detour::BudgetProbe);
            self.emit_budget_probe();
        }
    }

    /// A test that leaves the flags alone. The counter's upper half is -1 while there is budget
    /// and 0 after, so the load moves from the last byte of a readable page into the guard page.
    ///
    /// ```text
    /// rorx  r10, counter, 32          ; without BMI2: mov r10, counter; bswap r10
    /// movzx r10d, byte [r10d + guard] ; faults when the budget is spent
    /// ```
    fn emit_budget_probe(&mut self) {
        let (counter, guard) = (self.state.counter(), self.guard());
        if self.has_bmi2 {
            self.out().swap_halves(R10, counter);
        } else {
            self.out().copy(R10, counter);
            self.out().swap_bytes(R10);
        }
        self.out().push(ADDRESS_32);
        self.out().with_memory(Size::Default, MOVZX_BYTE, R10, Mem::based(R10, guard as i32));
    }

    /// The way on from an exit in the middle of a group, which is made when that is first taken.
    /// Returns its own exit.
    ///
    /// ```text
    /// lea counter, [counter + pending]
    /// count the block
    /// jmp target
    /// ```
    pub fn emit_side_way(mut self, exit: Exit, block: u32) -> u32 {
        let (counter, start) = (exit.state.counter(), self.out().here());
        self.out().retarget(exit.branch, start);
        self.state = exit.state;
        self.out().lea(counter, Mem::based(counter, exit.pending.into()));
        let passes = self.observer.add_counter(block, true);
        self.count_block(passes, false);
        let branch = self.out().branch(JMP, 0);
        self.cache.add_exit(exit.pc, branch, Reason::JUMP, self.state, 0)
    }

    pub(super) fn guard(&self) -> Host {
        (self.layout.low + low::GUARD) as Host
    }
}
