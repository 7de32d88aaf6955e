//! Which memory an instruction reads and writes.
//!
//! An `Operand` is known from the encoding alone. An [`Access`] also depends on the registers.

use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{
    Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, Register,
    UsedMemory,
};
use pinball_guest::registers::{RCX, flags};
use pinball_guest::{GuestAddr, Registers};

use crate::classify::general_number;
use crate::vector::{self, VectorState};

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
    pub address: GuestAddr,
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
    /// If any of it is written, all of it is: no mask or condition leaves bytes out.
    pub is_certain: bool,
}

impl Access {
    /// All of its bytes.
    pub fn range(&self) -> Range<GuestAddr> {
        let length = self.size.saturating_mul(self.repeats);
        if self.backwards {
            let end = self.address.saturating_add(self.size);
            end.saturating_sub(length)..end
        } else {
            self.address.span(length)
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

pub(crate) fn describe(used: &UsedMemory) -> Option<Operand> {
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

/// The operand of a prefetch, as one byte that is neither read nor written.
pub(crate) fn prefetched(instruction: &Instruction) -> Option<Operand> {
    use Mnemonic::*;
    let is_prefetch = matches!(
        instruction.mnemonic(),
        Prefetch | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2 | Prefetchw | Prefetchwt1
    );
    // For an operand relative to `rip`, the decoder's displacement is the whole address.
    let is_absolute = instruction.is_ip_rel_memory_operand();
    is_prefetch.then(|| Operand {
        segment: instruction.memory_segment(),
        base: if is_absolute { Register::None } else { instruction.memory_base() },
        index: instruction.memory_index(),
        scale: instruction.memory_index_scale(),
        offset: instruction.memory_displacement64(),
        size: 1,
        reads: false,
        writes: false,
    })
}

/// [`prefetched`], with its address worked out.
pub(crate) fn prefetch(instruction: &Instruction, registers: &Registers) -> Option<Access> {
    let Operand { size, reads, writes, .. } = prefetched(instruction)?;
    let address = instruction.virtual_address(0, 0, |part, _, _| address_part(registers, part))?;
    let address = GuestAddr(address);
    Some(Access { address, size, repeats: 1, backwards: false, reads, writes, is_certain: false })
}

/// The value of a register inside an address.
pub(crate) fn address_part(registers: &Registers, register: Register) -> Option<u64> {
    Some(match register {
        Register::FS => registers.fs_base,
        Register::GS => registers.gs_base,
        _ if register.is_segment_register() => 0,
        _ => {
            let value = registers.general[usize::from(general_number(register)?)];
            value & u64::MAX >> (64 - 8 * register.size())
        }
    })
}

/// What the elements of a gather or scatter depend on.
pub(crate) struct Gather {
    pub vectors: VectorState,
    /// Elements that the mask does not select are left out.
    pub obeys_mask: bool,
}

/// The memory that an instruction is about to use. `components` are the guest's bits of `XCR0`.
pub(crate) fn accesses(
    factory: &mut InstructionInfoFactory,
    instruction: &Instruction,
    registers: &Registers,
    components: u64,
    gather: Option<&Gather>,
) -> Vec<Access> {
    let mut found = Vec::new();
    for used in used_memory(factory, instruction) {
        let Some(operand) = describe(used) else { continue };
        let address = used.virtual_address(0, |part, _, _| address_part(registers, part));
        let access = Access {
            address: GuestAddr(address.unwrap_or(0)),
            size: operand.size,
            repeats: 1,
            backwards: false,
            reads: operand.reads,
            writes: operand.writes,
            is_certain: matches!(used.access(), OpAccess::Write | OpAccess::ReadWrite)
                && !is_masked(instruction),
        };
        if let Some(gather) = gather {
            let elements = gathered_addresses(instruction, used, registers, gather);
            found.extend(elements.into_iter().map(|address| Access { address, ..access }));
        } else {
            found.push(refine(instruction, access, registers, components));
        }
    }
    found.retain(|access| access.repeats != 0);
    found
}

/// Adds what depends on more than the operand.
fn refine(
    instruction: &Instruction,
    access: Access,
    registers: &Registers,
    components: u64,
) -> Access {
    if is_repeated(instruction) {
        Access {
            size: instruction.memory_size().size() as u64,
            repeats: registers.general[RCX],
            backwards: registers.rflags & flags::DIRECTION != 0,
            is_certain: true,
            ..access
        }
    } else if is_bit_test_by_register(instruction) {
        let unused = 64 - 8 * access.size as u32;
        let bit = address_part(registers, instruction.op1_register()).unwrap_or(0);
        let words = ((bit << unused) as i64 >> unused).div_euclid(8 * access.size as i64);
        Access { address: access.address.wrapping_add_signed(words * access.size as i64), ..access }
    } else if access.size == 0 {
        Access { size: vector::standard_size(components) as u64, is_certain: false, ..access }
    } else {
        access
    }
}

fn gathered_addresses(
    instruction: &Instruction,
    used: &UsedMemory,
    registers: &Registers,
    Gather { vectors: state, obeys_mask }: &Gather,
) -> Vec<GuestAddr> {
    let (size, index_size) = (used.memory_size().size(), used.vsib_size() as usize);
    let data = instruction.op0_register().max(instruction.op1_register());
    let is_selected = |element: usize| match instruction.op_mask() {
        Register::None => {
            state.element(instruction.op2_register().number(), element, size) >> (8 * size - 1) != 0
        }
        mask => state.mask(mask.number()) >> element & 1 != 0,
    };
    let elements = (used.index().size() / index_size).min(data.size() / size);
    let address = |element| {
        used.virtual_address(element, |register, element, size| {
            address_part(registers, register)
                .or_else(|| Some(state.element(register.number(), element, size)))
        })
    };
    (0..elements)
        .filter(|&element| !obeys_mask || is_selected(element))
        .filter_map(address)
        .map(GuestAddr)
        .collect()
}
