//! Copies an ordinary instruction. Only an operand that is relative to `rip` needs a change.

use iced_x86::{Mnemonic, Register};

use super::item::Item;
use super::writer::Writer;
use crate::cache::Fixup;
use crate::classify::general_number;
use crate::emit::{Host, RBX, RDI, RSI};

pub(super) fn emit_copy(writer: &mut Writer, item: &Item) {
    let bytes = writer.bytes_of(&item.instruction);
    if item.displacement_at == 0 {
        // Padding means nothing at another address, and there is no other thread to wait for.
        if !matches!(
            item.instruction.mnemonic(),
            Mnemonic::Nop | Mnemonic::Endbr64 | Mnemonic::Pause
        ) {
            writer.out().extend(bytes);
        }
        return;
    }
    let start = writer.out().here();
    let target = item.instruction.ip_rel_memory_address();
    let distance = target.wrapping_sub(u64::from(start) + bytes.len() as u64) as i64;
    match i32::try_from(distance) {
        Ok(near) if item.instruction.memory_base() == Register::RIP => {
            writer.out().extend(bytes);
            writer.out().patch(start + Host::from(item.displacement_at), &near.to_le_bytes());
        }
        _ => emit_far_copy(writer, item, target),
    }
}

/// An operand relative to `rip` that is out of reach:
///
/// ```text
/// mov [spill], rsi    ; or rdi or rbx, whichever the instruction does not use
/// mov rsi, target
/// op  [rsi + 0]       ; can fault
/// mov rsi, [spill]
/// ```
fn emit_far_copy(writer: &mut Writer, item: &Item, target: u64) {
    let instruction = &item.instruction;
    if instruction.mnemonic() == Mnemonic::Lea && instruction.op0_register().is_gpr64() {
        let to = general_number(instruction.op0_register()).unwrap_or_default();
        return writer.out().set(to, target);
    }
    let base = [RSI, RDI].into_iter().find(|base| item.named >> base & 1 == 0).unwrap_or(RBX);
    let mut bytes = [0; 15];
    let bytes = &mut bytes[..instruction.len()];
    bytes.copy_from_slice(writer.bytes_of(instruction));
    let displacement = usize::from(item.displacement_at);
    bytes[displacement - 1] = 0x80 | bytes[displacement - 1] & 0x38 | base;
    bytes[displacement..displacement + 4].fill(0);
    clear_base_extension(bytes);

    let spill = writer.cache.routines.spill();
    writer.out().store(spill, base);
    writer.out().set(base, target);
    writer.mark(item, Fixup::Spilled(base));
    writer.out().extend(bytes);
    writer.out().load(base, spill);
}

/// Clears the bit that would turn a base register of 0 to 7 into `r8` to `r15`.
fn clear_base_extension(bytes: &mut [u8]) {
    for at in 0..bytes.len() {
        match bytes[at] {
            0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3 => {}
            0x40..=0x4f => bytes[at] &= !1,
            // VEX, EVEX and XOP store it inverted. `pop` shares its first byte with XOP.
            0xc4 | 0x62 => return bytes[at + 1] |= 0x20,
            0x8f if bytes[at + 1] & 0x1f >= 8 => return bytes[at + 1] |= 0x20,
            _ => return,
        }
    }
}
