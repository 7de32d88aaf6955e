//! Chooses the words from which a block's addresses can be worked out. Accesses through the same
//! value of a register share one, and a fixed address needs none.

use alloc::vec::Vec;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};

use crate::access::{self, Operand};
use crate::classify::general_number;

/// An address that translated code writes just before an instruction of the block.
pub(crate) struct Capture {
    pub instruction: usize,
    pub operand: Operand,
}

/// An access, whose address is a word of the record plus an offset. Word 0 is the block's number.
pub(super) struct Use {
    pub instruction: usize,
    pub operand: Operand,
    pub word: usize,
    pub offset: u64,
}

/// A word for every access, for a reader that knows nothing of the block.
pub(super) fn each<'a>(
    factory: &mut InstructionInfoFactory,
    instructions: impl Iterator<Item = &'a Instruction>,
) -> Vec<Capture> {
    let captures = |(instruction, it)| {
        access::operands(factory, it)
            .into_iter()
            .map(move |operand| Capture { instruction, operand })
    };
    instructions.enumerate().flat_map(captures).collect()
}

pub(super) fn plan<'a>(
    factory: &mut InstructionInfoFactory,
    id: u32,
    instructions: impl Iterator<Item = &'a Instruction>,
) -> (Vec<Capture>, Vec<Use>) {
    let (mut captures, mut uses) = (Vec::new(), Vec::new());
    // For each register: the word that holds its value, and what has been added since.
    let mut known = [None::<(usize, u64)>; 16];
    for (index, instruction) in instructions.enumerate() {
        let mut capture = |operand| {
            captures.push(Capture { instruction: index, operand });
            captures.len()
        };
        let operands = access::operands(factory, instruction);
        for operand in operands.into_iter().chain(access::prefetched(instruction)) {
            let (word, offset) = match general_number(operand.base) {
                _ if !operand.is_base_plus_offset() => (capture(operand), 0),
                None => (0, operand.offset.wrapping_sub(id.into())),
                Some(base) => {
                    let value = || (capture(Operand { offset: 0, ..operand }), 0);
                    let (word, added) = *known[usize::from(base)].get_or_insert_with(value);
                    (word, added.wrapping_add(operand.offset))
                }
            };
            uses.push(Use { instruction: index, operand, word, offset });
        }
        follow_writes(factory, instruction, &mut known);
    }
    (captures, uses)
}

fn follow_writes(
    factory: &mut InstructionInfoFactory,
    instruction: &Instruction,
    known: &mut [Option<(usize, u64)>; 16],
) {
    let only_moves_stack = matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop)
        && instruction.op0_register().full_register() != Register::RSP;
    for used in factory.info(instruction).used_registers() {
        let is_read = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
        let Some(number) = general_number(used.register()).filter(|_| !is_read) else { continue };
        let value = &mut known[usize::from(number)];
        let moved = instruction.stack_pointer_increment().into();
        *value = value
            .filter(|_| only_moves_stack && used.register() == Register::RSP)
            .map(|(word, added)| (word, added.wrapping_add_signed(moved)));
    }
}
