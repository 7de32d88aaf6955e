//! Emits the test of a lane's right to some memory.

use iced_x86::Register;

use super::coverage::Check;
use super::writer::Writer;
use crate::access::Operand;
use crate::cache::{ExitReason, Miss};
use crate::classify::{Addresses, general_number};
use crate::emit::{Host, JE, JMP, JRCXZ, MOVZX_BYTE, Mem, R10, RCX, Size, XCHG};
use crate::lanes::rights::SLOT_BITS;
use crate::layout::lane;

const LEA: &[u8] = &[0x8d];
/// `jrcxz +3`, and the first three bytes of an eight-byte `nop`. The `jmp` that follows hides in that.
const JRCXZ_INTO_NOP: &[u8] = &[JRCXZ, 3, 0x0f, 0x1f, 0x84];

/// ```text
/// lea r10d, operand               ; where the flags are live:
/// shr r10d, SLOT_BITS             ;   rorx  r10, r10, SLOT_BITS; mov r10d, r10d
/// cmp byte gs:[table + r10], 0    ;   movzx r10d, byte gs:[table + r10]; xchg rcx, r10
/// je  miss                        ;   jrcxz miss; mov rcx, r10
/// ```
/// A constant address needs only the last two lines.
pub(super) fn emit_check(writer: &mut Writer, check: &Check) {
    let (operand, mut miss) = (&check.operand, check.miss);
    let offset = (operand.offset as Host).wrapping_sub(miss.below.into());
    let table = Mem::in_lane(lane::TABLES[usize::from(miss.bits & Miss::WRITES != 0)]);
    let entry = if operand.is_base_plus_offset() && operand.base == Register::None {
        table.offset((offset >> SLOT_BITS) as usize)
    } else {
        load_low_address(writer, check.item, operand, offset);
        if check.flags_are_dead {
            writer.out().with_register(Size::Default, &[0xc1], 5, R10);
            writer.out().push(SLOT_BITS);
        } else {
            writer.out().rotate_right(R10, R10, SLOT_BITS);
            writer.out().with_register(Size::Default, &[0x8b], R10, R10);
        }
        table.with_base(R10)
    };
    let branch = if check.flags_are_dead {
        writer.out().with_memory(Size::Default, &[0x80], 7, entry);
        writer.out().push(0);
        writer.out().branch(JE, 0)
    } else {
        miss.bits |= Miss::HAS_SWAPPED;
        writer.take_scratch();
        writer.out().with_memory(Size::Default, MOVZX_BYTE, R10, entry);
        writer.out().with_register(Size::Wide, XCHG, RCX, R10);
        writer.out().extend(JRCXZ_INTO_NOP);
        let branch = writer.out().branch(JMP, 0);
        writer.out().copy(RCX, R10);
        branch
    };
    let pc = writer.plan.items[check.item].instruction.pc();
    let exit = writer.add_exit(pc, branch, ExitReason::MISS, writer.pending);
    writer.cache.exits[exit as usize].set_miss(miss);
}

/// Leaves the low 32 bits of an operand's address, with another offset, in `r10`.
fn load_low_address(writer: &mut Writer, item: usize, operand: &Operand, offset: Host) {
    let (base, index) = (general_number(operand.base), general_number(operand.index));
    writer.free_some(item, base.into_iter().chain(index).fold(0, |bits, it| bits | 1 << it));
    writer.take_scratch();
    let index = index.map(|index| (index, operand.scale.trailing_zeros() as u8));
    let mut form = Mem::new(base, index, offset as i32);
    if operand.segment == Register::FS {
        let fs_base = writer.routines.fs_base();
        writer.out().load(R10, fs_base);
        if index.is_some() {
            writer.out().lea(R10, Mem::new(Some(R10), index, 0));
        }
        form = form.plus(R10, 0);
    }
    writer.out().with_memory(Size::Default, LEA, R10, form);
}
