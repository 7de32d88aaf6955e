//! Emits the instruction count and the budget test.
//!
//! The counter rises from minus the budget, so the budget is spent when it is no longer negative.

use super::probes::count_block;
use super::segments::Segment;
use super::writer::Writer;
use crate::cache::{Exit, ExitReason, Fixup, Mode};
use crate::classify::Addresses;
use crate::emit::{ADDRESS_32, GS, Host, JGE, JMP, JNS, MOVZX_BYTE, Mem, R10, Size};
use crate::layout::{PAGE, lane};

/// `shrx r10d, gs:[displacement], r10d`, without the displacement.
const SHIFT_GO: &[u8] = &[GS, 0xc4, 0x62, 0x2b, 0xf7, 0x14, 0x25];

/// Adds a segment's whole group to the counter, and perhaps tests it:
///
/// ```text
/// lea counter, [counter + n]  ; or, before an instruction that kills the flags:
///                             ;   add counter, n
///                             ;   jge out, which the CPU fuses with it, unlike `jns`
/// ```
/// A lane has `test [go], counter; jns out` in place of the `jge`, so that others can stop it.
pub(super) fn emit_count(writer: &mut Writer, segment: &Segment, before: usize) {
    let item = &writer.plan.items[before];
    let (counter, length) = (writer.state.counter(), segment.group.len() as i8);
    writer.pending -= length;
    if segment.tests_budget && segment.flags_are_dead {
        writer.out().with_register(Size::Wide, &[0x83], 0, counter);
        writer.out().push(length as u8);
        let branch = if writer.plan.mode == Mode::Plain {
            writer.out().branch(JGE, 0)
        } else {
            writer.out().with_memory(Size::Wide, &[0x85], counter, Mem::in_lane(lane::SIGNALS));
            writer.out().branch(JNS, 0)
        };
        writer.add_exit(item.instruction.pc(), branch, ExitReason::BUDGET, writer.pending);
        return;
    }
    writer.out().lea(counter, Mem::based(counter, length.into()));
    if segment.tests_budget {
        writer.take_scratch();
        writer.mark(item, Fixup::BudgetProbe);
        emit_budget_probe(writer);
    }
}

/// A test that leaves the flags alone. The counter's upper half is -1 while there is budget
/// and 0 after, so the load moves from the last byte of a readable page into the guard page.
///
/// ```text
/// rorx  r10, counter, 32          ; without BMI2: mov r10, counter; bswap r10
/// movzx r10d, byte [r10d + guard] ; faults when the budget is spent
/// ```
/// A lane shifts the word `go` by that half. The result is 1 only if it has budget and may go on, and
/// the load then moves from the end of the guard page to the page after it.
///
/// ```text
/// shrx  r10d, [go], r10d
/// movzx r10d, byte [r10d * 8 + end_of_guard - 8]
/// ```
fn emit_budget_probe(writer: &mut Writer) {
    let (counter, guard) = (writer.state.counter(), writer.guard());
    if writer.target.has_bmi2 {
        writer.out().rotate_right(R10, counter, 32);
    } else {
        writer.out().copy(R10, counter);
        writer.out().swap_bytes(R10);
    }
    let mut probed = Mem::based(R10, guard as i32);
    if writer.plan.mode != Mode::Plain {
        writer.out().extend(SHIFT_GO);
        writer.out().extend(&lane::displacement(lane::SIGNALS).to_le_bytes());
        probed = Mem::at(guard + PAGE as Host - 8).plus(R10, 3);
    }
    writer.out().push(ADDRESS_32);
    writer.out().with_memory(Size::Default, MOVZX_BYTE, R10, probed);
}

/// The stub for an exit from the middle of a group, which is made when that exit is first
/// taken. Returns the stub's own exit.
///
/// ```text
/// lea counter, [counter + pending]
/// count the block
/// jmp target
/// ```
pub(super) fn emit_side_exit(writer: &mut Writer, exit: Exit, block: u32) -> u32 {
    let (counter, start) = (exit.state.counter(), writer.out().here());
    writer.out().retarget(exit.branch, start);
    writer.state = exit.state;
    writer.out().lea(counter, Mem::based(counter, exit.pending.into()));
    let passes = writer.observer.add_counter(block, true);
    count_block(writer, passes, false);
    let branch = writer.out().branch(JMP, 0);
    writer.add_exit(exit.pc, branch, ExitReason::JUMP, 0)
}
