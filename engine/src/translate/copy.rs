//! Copies an ordinary instruction. Only an operand that is relative to `rip` or `gs` needs a change.

use iced_x86::{Mnemonic, Register};

use super::item::Item;
use super::operands::{emit_through, load_operand_address, spare_register};
use super::writer::Writer;
use crate::cache::Fixup;
use crate::classify::{general_number, needs_host_gs, uses_gs};
use crate::emit::Host;

#[inline]
pub(super) fn emit_copy(writer: &mut Writer, item: &Item) {
    let instruction = &item.instruction;
    if item.is_left_out {
        return;
    }
    if uses_gs(instruction) && !needs_host_gs(instruction) {
        emit_with_address(writer, item)
    } else if item.displacement_at == 0 {
        writer.copy_bytes(instruction)
    } else {
        emit_relative(writer, item)
    }
}

fn emit_relative(writer: &mut Writer, item: &Item) {
    let instruction = &item.instruction;
    let (start, target) = (writer.out().here(), instruction.ip_rel_memory_address());
    let distance = target.wrapping_sub(u64::from(start) + instruction.len() as u64) as i64;
    match i32::try_from(distance) {
        Ok(near) if instruction.memory_base() == Register::RIP => {
            writer.copy_bytes(instruction);
            writer.out().patch(start + Host::from(item.displacement_at), &near.to_le_bytes());
        }
        _ if instruction.mnemonic() == Mnemonic::Lea && instruction.op0_register().is_gpr64() => {
            writer.out().set(general_number(instruction.op0_register()).unwrap_or_default(), target)
        }
        _ => emit_with_address(writer, item),
    }
}

/// For an operand relative to `rip` that is out of reach, or to `gs`, which is ours:
///
/// ```text
/// mov [spill], rsi    ; or another register that the instruction does not use
/// lea rsi, operand
/// op  [rsi]           ; can fault
/// mov rsi, [spill]
/// ```
fn emit_with_address(writer: &mut Writer, item: &Item) {
    let (base, spill) = (spare_register(&item.instruction), writer.routines.spill());
    writer.out().store(spill, base);
    load_operand_address(writer, &item.instruction, base);
    writer.mark(item, Fixup::Spilled(base));
    emit_through(writer, &item.instruction, base);
    writer.out().load(base, spill);
}
