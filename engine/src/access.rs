//! Which memory an instruction reads and writes.

use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{
    Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, Register,
    UsedMemory,
};

use crate::Machine;
use crate::classify::general_number;
use crate::registers::{RCX, flags};
use crate::vector;

/// A memory operand, as the instruction's encoding gives it.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub segment: Register,
    pub base: Register,
    pub index: Register,
    pub scale: u32,
    pub offset: u64,
    pub size: u64,
    pub reads: bool,
    pub writes: bool,
}

impl Operand {
    /// Whether its address is its offset, plus a whole register if it has a base.
    pub fn is_base_plus_offset(&self) -> bool {
        self.index == Register::None && self.segment != Register::FS && !self.base.is_gpr32()
    }
}

/// Memory that one run of an instruction uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The first address.
    pub address: u64,
    /// The bytes in one element.
    pub size: u64,
    /// How many elements: 1, except under `rep`. For one that can stop early, the most.
    pub repeats: u64,
    /// The elements after the first lie at lower addresses.
    pub backwards: bool,
    /// It may be read.
    pub reads: bool,
    /// It may be written.
    pub writes: bool,
    /// If it is written at all, then every byte.
    pub is_certain: bool,
}

impl Access {
    /// All of its bytes.
    pub fn range(&self) -> Range<u64> {
        let length = self.size.saturating_mul(self.repeats);
        if self.backwards {
            let end = self.address.saturating_add(self.size);
            end.saturating_sub(length)..end
        } else {
            self.address..self.address.saturating_add(length)
        }
    }
}

/// Whether it has a `rep` prefix that repeats it.
pub fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

fn is_bit_test_by_register(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Bt | Bts | Btr | Btc) && instruction.op1_register().is_gpr()
}

/// Whether a mask chooses the bytes that it writes. The decoder takes some such stores for whole.
fn is_masked(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    instruction.op_mask() != Register::None
        || matches!(
            instruction.mnemonic(),
            Maskmovq | Maskmovdqu | Vmaskmovdqu | Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq
        )
}

/// Whether each of its accesses is one `lea` away, and at most a cache line long.
pub(crate) fn has_fixed_operands(instruction: &Instruction) -> bool {
    !(is_repeated(instruction)
        || instruction.is_vsib()
        || instruction.memory_size().size() > 64
        || matches!(instruction.mnemonic(), Mnemonic::Xlatb | Mnemonic::Enter)
        || is_bit_test_by_register(instruction) && instruction.op0_register() == Register::None)
}

fn describe(used: &UsedMemory) -> Option<Operand> {
    use OpAccess::*;
    let reads = matches!(used.access(), Read | CondRead | ReadWrite | ReadCondWrite);
    let writes = matches!(used.access(), Write | CondWrite | ReadWrite | ReadCondWrite);
    (reads || writes).then(|| Operand {
        segment: used.segment(),
        base: used.base(),
        index: used.index(),
        scale: used.scale(),
        offset: used.displacement(),
        size: used.memory_size().size() as u64,
        reads,
        writes,
    })
}

fn used_memory<'a>(
    factory: &'a mut InstructionInfoFactory,
    instruction: &Instruction,
) -> &'a [UsedMemory] {
    factory.info_options(instruction, InstructionInfoOptions::NO_REGISTER_USAGE).used_memory()
}

pub(crate) fn operands(
    factory: &mut InstructionInfoFactory,
    instruction: &Instruction,
) -> Vec<Operand> {
    used_memory(factory, instruction).iter().filter_map(describe).collect()
}

impl Machine {
    /// The value of a register inside an address.
    pub(crate) fn address_part(&self, register: Register) -> Option<u64> {
        Some(match register {
            Register::FS => self.registers.fs_base,
            Register::GS => self.registers.gs_base,
            _ if register.is_segment_register() => 0,
            _ => {
                let value = self.registers.general[usize::from(general_number(register)?)];
                value & u64::MAX >> (64 - 8 * register.size())
            }
        })
    }

    /// The memory that the instruction at `rip` is about to use.
    pub fn accesses(&mut self, instruction: &Instruction) -> Vec<Access> {
        self.find_accesses(instruction, true)
    }

    /// All that a gather or scatter could use. After a fault, its mask lacks the elements done.
    pub fn unmasked_accesses(&mut self, instruction: &Instruction) -> Vec<Access> {
        self.find_accesses(instruction, false)
    }

    fn find_accesses(&mut self, instruction: &Instruction, obeys_mask: bool) -> Vec<Access> {
        let used = used_memory(&mut self.observer.factory, instruction).to_vec();
        let mut found = Vec::new();
        for (used, operand) in used.iter().filter_map(|used| Some((used, describe(used)?))) {
            let access = Access {
                address: used.virtual_address(0, |part, _, _| self.address_part(part)).unwrap_or(0),
                size: operand.size,
                repeats: 1,
                backwards: false,
                reads: operand.reads,
                writes: operand.writes,
                is_certain: matches!(used.access(), OpAccess::Write | OpAccess::ReadWrite)
                    && !is_masked(instruction),
            };
            if instruction.is_vsib() {
                let elements = self.gathered_addresses(instruction, used, obeys_mask);
                found.extend(elements.into_iter().map(|address| Access { address, ..access }));
            } else {
                found.push(self.refine(instruction, access));
            }
        }
        found.retain(|access| access.repeats != 0);
        found
    }

    /// Adds what depends on more than the operand.
    fn refine(&self, instruction: &Instruction, access: Access) -> Access {
        if is_repeated(instruction) {
            Access {
                size: instruction.memory_size().size() as u64,
                repeats: self.registers.general[RCX],
                backwards: self.registers.rflags & flags::DIRECTION != 0,
                is_certain: true,
                ..access
            }
        } else if is_bit_test_by_register(instruction) {
            let unused = 64 - 8 * access.size as u32;
            let bit = self.address_part(instruction.op1_register()).unwrap_or(0);
            let words = ((bit << unused) as i64 >> unused).div_euclid(8 * access.size as i64);
            Access {
                address: access.address.wrapping_add_signed(words * access.size as i64),
                ..access
            }
        } else if access.size == 0 {
            Access {
                size: vector::standard_size(self.components) as u64,
                is_certain: false,
                ..access
            }
        } else {
            access
        }
    }

    /// The elements of a gather or scatter.
    fn gathered_addresses(
        &mut self,
        instruction: &Instruction,
        used: &UsedMemory,
        obeys_mask: bool,
    ) -> Vec<u64> {
        let state = self.vectors();
        let (size, index_size) = (used.memory_size().size(), used.vsib_size() as usize);
        let data = instruction.op0_register().max(instruction.op1_register());
        let is_selected = |element: usize| match instruction.op_mask() {
            Register::None => {
                state.element(instruction.op2_register().number(), element, size) >> (8 * size - 1)
                    != 0
            }
            mask => state.mask(mask.number()) >> element & 1 != 0,
        };
        let elements = (used.index().size() / index_size).min(data.size() / size);
        let address = |element| {
            used.virtual_address(element, |register, element, size| {
                self.address_part(register)
                    .or_else(|| Some(state.element(register.number(), element, size)))
            })
        };
        (0..elements)
            .filter(|&element| !obeys_mask || is_selected(element))
            .filter_map(address)
            .collect()
    }
}
