//! Which of an instruction's operands a result is made from.

use iced_x86::{
    Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};
use pinball_format::event::Registers;

use super::window::Ran;

/// Where the general registers' list has the bases of FS and GS.
const SEGMENT_BASES: [usize; 2] = [18, 19];

/// Where a value is kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Holder {
    /// A whole register, and the byte at which the value begins.
    Register(Register, u64),
    Memory(u64),
}

pub enum Source {
    /// The instruction holds the value itself.
    Constant,
    Copy(Holder),
    /// It differs from this one by a constant, or is a multiple of it.
    Adjusted(Holder),
    Sum(Holder, Holder),
    /// A conditional move keeps the first, or takes the second.
    Choice(Holder, Holder),
    Computed,
}

pub fn whole(register: Register) -> Holder {
    Holder::Register(register.full_register(), 0)
}

pub fn value_of(register: Register, registers: &Registers) -> Option<u64> {
    match register {
        Register::FS => Some(registers.0[SEGMENT_BASES[0]]),
        Register::GS => Some(registers.0[SEGMENT_BASES[1]]),
        _ if register.is_segment_register() => Some(0),
        _ => register.is_gpr().then(|| registers.0[register.full_register().number()]),
    }
}

pub fn is_write(access: OpAccess) -> bool {
    use OpAccess::*;
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

pub fn writes(decoder: &mut InstructionInfoFactory, it: &Instruction, register: Register) -> bool {
    match it.mnemonic() {
        Mnemonic::Syscall if register == Register::RAX => true,
        Mnemonic::Vzeroupper => false,
        _ => (decoder.info(it).used_registers().iter())
            .any(|used| used.register().full_register() == register && is_write(used.access())),
    }
}

/// The registers that an address is made from.
pub fn address_source(base: Register, index: Register) -> Source {
    let mut parts = [base, index].into_iter().filter(|it| it.is_gpr()).map(whole);
    match (parts.next(), parts.next()) {
        (Some(base), Some(index)) => Source::Sum(base, index),
        (Some(only), None) => Source::Adjusted(only),
        (None, _) => Source::Constant,
    }
}

/// The memory operand by which an instruction reads.
pub fn read_operand(instruction: &Instruction) -> Option<UsedMemory> {
    let mut decoder = InstructionInfoFactory::new();
    let is_read = |it: &&UsedMemory| !matches!(it.access(), OpAccess::Write | OpAccess::CondWrite);
    decoder.info(instruction).used_memory().iter().find(is_read).copied()
}

/// An operand's place, from this byte on; `None` for an immediate.
pub fn operand(ran: &Ran, index: u32, offset: u64) -> Option<Holder> {
    match ran.instruction.op_kind(index) {
        _ if index >= ran.instruction.op_count() => None,
        OpKind::Register => {
            Some(Holder::Register(ran.instruction.op_register(index).full_register(), offset))
        }
        OpKind::Memory | OpKind::MemorySegRSI => Some(Holder::Memory(ran.read.start + offset)),
        _ => None,
    }
}

/// What `ran` has made the value in `holder` from.
pub fn source(ran: &Ran, holder: Holder) -> Source {
    use Mnemonic::*;
    let instruction = &ran.instruction;
    let offset = match holder {
        Holder::Register(_, offset) => offset,
        Holder::Memory(address) => address.wrapping_sub(ran.written.start),
    };
    let last = instruction.op_count().saturating_sub(1);
    let at = |index, offset| operand(ran, index, offset);
    let copy = |index, offset| at(index, offset).map_or(Source::Constant, Source::Copy);
    let (one, other) = (at(last.saturating_sub(1), offset), at(last, offset));
    let is_zero = |bits| other.is_none() && instruction.immediate(last) == bits;
    let mnemonic = instruction.mnemonic();
    match mnemonic {
        Leave if holder == whole(Register::RSP) => Source::Adjusted(whole(Register::RBP)),
        _ if holder == whole(Register::RSP) && instruction.is_stack_instruction() => {
            Source::Adjusted(holder)
        }
        Pop | Leave => Source::Copy(Holder::Memory(ran.read.start)),
        Push => copy(0, offset),
        Call => Source::Constant,
        _ if instruction.is_string_instruction() => match (holder, mnemonic) {
            (Holder::Memory(_), Stosb | Stosw | Stosd | Stosq) => {
                Source::Copy(whole(Register::RAX))
            }
            (Holder::Memory(_), _) => copy(1, offset),
            (Holder::Register(Register::RAX, _), _) => Source::Computed,
            _ => Source::Adjusted(holder),
        },
        Mov | Movzx | Movsx | Movsxd | Movq | Vmovq | Movd | Vmovd | Movnti | Movups | Vmovups
        | Movaps | Vmovaps | Movupd | Vmovupd | Movapd | Vmovapd | Movdqa | Vmovdqa | Movdqu
        | Vmovdqu | Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64
        | Lddqu | Movntdq | Vmovntdq | Movntps | Vmovntps => copy(1, offset),
        Movhps | Vmovhps if !ran.written.is_empty() => copy(1, offset + 8),
        Movhps | Vmovhps | Punpcklqdq | Vpunpcklqdq | Movlhps | Vmovlhps if offset < 16 => {
            if offset < 8 { copy(last - 1, offset) } else { copy(last, offset - 8) }
        }
        Pinsrq | Vpinsrq if offset / 8 == u64::from(instruction.immediate8() & 1) => {
            copy(last - 1, offset % 8)
        }
        Pinsrq | Vpinsrq => copy(last - 2, offset),
        Movddup | Vpbroadcastq => copy(1, offset % 8),
        Xchg => copy(u32::from(at(0, offset) == Some(holder)), offset),
        Cmpxchg => copy(u32::from(at(0, offset) == Some(holder)), offset),
        Cdqe | Cwde => Source::Copy(holder),
        Lea => address_source(instruction.memory_base(), instruction.memory_index()),
        Xor | Sub | Pxor | Vpxor | Vpxord | Vpxorq | Xorps | Vxorps if one == other => {
            Source::Constant
        }
        And if is_zero(0) => Source::Constant,
        Or if is_zero(u64::MAX) => Source::Constant,
        Add => one.zip(other).map_or(Source::Adjusted(holder), |(a, b)| Source::Sum(a, b)),
        Inc | Dec | Neg | Not | Sub | Shl | Sal | Shr | Sar => Source::Adjusted(holder),
        And | Or if other.is_none() => Source::Adjusted(holder),
        Imul if last == 2 => one.map_or(Source::Computed, Source::Adjusted),
        Xadd => at(0, offset).map_or(Source::Computed, Source::Adjusted),
        // glibc keeps the pointers of its free lists so.
        Xor if !ran.read.is_empty() => Source::Adjusted(Holder::Memory(ran.read.start)),
        Cmova | Cmovae | Cmovb | Cmovbe | Cmove | Cmovne | Cmovg | Cmovge | Cmovl | Cmovle
        | Cmovs | Cmovns => other.map_or(Source::Computed, |other| Source::Choice(holder, other)),
        _ => Source::Computed,
    }
}
