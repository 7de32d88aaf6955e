//! Emits an instruction with another memory operand than its own: one that is just a register.

use iced_x86::{Instruction, Mnemonic, Register};

use super::writer::Writer;
use crate::classify::general_number;
use crate::emit::{Mem, RAX, RCX, RDI, RSI, Reg};

/// A register that an instruction does not use, unless it be for its address.
pub(super) fn spare_register(instruction: &Instruction) -> Reg {
    let used = [0, 1, 2, 3].map(|operand| general_number(instruction.op_register(operand)));
    [RSI, RDI].into_iter().find(|&spare| !used.contains(&Some(spare))).unwrap_or(RCX)
}

/// Leaves the address of the memory operand in `to`, which is not `rax`. Changes no flag.
pub(super) fn load_operand_address(writer: &mut Writer, instruction: &Instruction, to: Reg) {
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    let (scale, offset) = (instruction.memory_index_scale(), instruction.memory_displacement64());
    if base.is_gpr() || index.is_gpr() {
        let form = writer.address_form(base, index, scale, offset);
        writer.out().lea(to, form);
    } else {
        writer.out().set(to, offset);
    }
    let routines = writer.routines;
    let segment = match instruction.segment_prefix() {
        _ if instruction.mnemonic() == Mnemonic::Lea => return,
        Register::FS => routines.fs_base(),
        Register::GS => routines.gs_base(),
        _ => return,
    };
    writer.out().store(routines.target(), RAX);
    writer.out().load(RAX, segment);
    writer.out().lea(to, Mem::based(to, 0).plus(RAX, 0));
    writer.out().load(RAX, routines.target());
}

/// Emits the instruction with `[base]` for its operand, which must be one with a ModRM byte.
/// `base` is one of the first eight registers, and neither `rsp` nor `rbp`.
pub(super) fn emit_through(writer: &mut Writer, instruction: &Instruction, base: Reg) {
    let (bytes, length) = with_base(writer.bytes_of(instruction), base);
    writer.out().extend(&bytes[..length]);
}

fn with_base(original: &[u8], base: Reg) -> ([u8; 15], usize) {
    let (mut bytes, mut length, mut rest) = ([0; 15], 0, original);
    let mut emit = |some: &[u8]| {
        bytes[length..length + some.len()].copy_from_slice(some);
        length += some.len();
    };
    loop {
        match rest[0] {
            // The segment and the size of the address are in `base` already.
            0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0x67 => {}
            0x66 | 0xf0 | 0xf2 | 0xf3 => emit(&rest[..1]),
            // A REX prefix counts only just before the opcode. Its lowest bit extends the base.
            0x40..=0x4f if is_prefix(rest[1]) => {}
            rex @ 0x40..=0x4f => emit(&[rex & !1]),
            _ => break,
        }
        rest = &rest[1..];
    }
    // VEX, EVEX and XOP store that bit inverted. `pop` shares its first byte with XOP.
    let (opcode, inverted_bit) = match rest[..2] {
        [0x62, _] => (5, 0x20),
        [0xc4, _] => (4, 0x20),
        [0x8f, map] if map & 0x1f >= 8 => (4, 0x20),
        [0xc5, _] | [0x0f, 0x38 | 0x3a] => (3, 0),
        [0x0f, _] => (2, 0),
        _ => (1, 0),
    };
    let mut head = [0; 6];
    head[..=opcode].copy_from_slice(&rest[..=opcode]);
    head[1] |= inverted_bit;
    let (mode, has_index) = (head[opcode] >> 6, head[opcode] & 7 == 4);
    let old_base = rest[opcode + usize::from(has_index)] & 7;
    let displacement = match mode {
        0 if old_base != 5 => 0,
        1 => 1,
        _ => 4,
    };
    head[opcode] = head[opcode] & 0x38 | base;
    emit(&head[..=opcode]);
    emit(&rest[opcode + 1 + usize::from(has_index) + displacement..]);
    (bytes, length)
}

fn is_prefix(byte: u8) -> bool {
    matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;
    use crate::classify::has_modrm_operand;

    fn decode(bytes: &[u8]) -> Instruction {
        Decoder::new(64, bytes, DecoderOptions::NONE).decode()
    }

    #[test]
    fn any_instruction_keeps_all_but_its_address() {
        let starts: [&[u8]; 9] = [
            &[],
            &[0x0f],
            &[0x65, 0x4d],
            &[0x66, 0x0f, 0x38],
            &[0x67, 0x66, 0x41, 0x0f, 0x3a],
            &[0xc4],
            &[0xc5],
            &[0x62],
            &[0x8f],
        ];
        let (mut random, mut tried) = (1u128, 0);
        for start in starts.iter().cycle().take(400_000) {
            random = random.wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645).wrapping_add(1);
            let bytes = [start, &random.to_be_bytes()[..]].concat();
            let old = decode(&bytes);
            if old.is_invalid() || !has_modrm_operand(&old) {
                continue;
            }
            let (bytes, length) = with_base(&bytes[..old.len()], RSI);
            let (new, mut expected) = (decode(&bytes[..length]), old);
            expected.set_segment_prefix(Register::None);
            expected.set_memory_base(Register::RSI);
            expected.set_memory_index(Register::None);
            expected.set_memory_index_scale(1);
            expected.set_memory_displacement64(0);
            expected.set_memory_displ_size(0);
            assert!(new == expected && new.len() == length, "{bytes:02x?}");
            tried += 1;
        }
        assert!(tried > 50_000);
    }
}
