//! What the translator needs to know about an instruction: how to run it, which registers it names,
//! and whether it can fault.
//!
//! Only an instruction whose result is the same in every run may be [`Class::Plain`].

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use pinball_guest::GuestAddr;

/// The decoder's addresses, as guest addresses.
pub(crate) trait Addresses {
    fn pc(&self) -> GuestAddr;
    fn next_pc(&self) -> GuestAddr;
    /// Where a direct jump, branch or call goes.
    fn target(&self) -> GuestAddr;
}

impl Addresses for Instruction {
    #[inline]
    fn pc(&self) -> GuestAddr {
        GuestAddr(self.ip())
    }

    #[inline]
    fn next_pc(&self) -> GuestAddr {
        GuestAddr(self.next_ip())
    }

    #[inline]
    fn target(&self) -> GuestAddr {
        GuestAddr(self.near_branch_target())
    }
}

/// How an instruction is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Copied as it is.
    Plain,
    Jump,
    Branch,
    /// `jrcxz` and the `loop` family, which have no long form.
    ShortBranch,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
    Syscall,
    /// Its result cannot be repeated, so our caller supplies it.
    Unrepeatable,
    /// The engine does its work.
    Emulated,
    /// It cannot be translated, and raises `SIGILL`.
    Refused,
}

impl Class {
    pub fn is_translated(self) -> bool {
        !matches!(self, Self::Syscall | Self::Unrepeatable | Self::Emulated | Self::Refused)
    }

    pub fn is_call(self) -> bool {
        matches!(self, Self::Call | Self::IndirectCall)
    }

    pub fn falls_through(self) -> bool {
        !matches!(self, Self::Jump | Self::IndirectJump | Self::Return)
    }
}

#[inline]
pub(crate) fn classify(instruction: &Instruction) -> Class {
    use Mnemonic::*;
    if instruction.flow_control() != FlowControl::Next {
        return classify_transfer(instruction);
    }
    match instruction.mnemonic() {
        Cpuid | Rdtsc | Rdtscp | Rdrand | Rdseed | Rdpid | Rdpmc | Rdpru | Xgetbv | Lsl | Lar
        | Sldt | Str | Smsw | Sgdt | Sidt => Class::Unrepeatable,
        Pause | Pushf | Pushfq | Popf | Popfq | Wrfsbase | Wrgsbase | Rdgsbase | Fnstenv
        | Fnsave | Fxsave | Fxsave64 | Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt
        | Xsaveopt64 | Xrstor | Xrstor64 => Class::Emulated,
        Rdpkru | Wrpkru | Lfs | Lgs | Lss | Umonitor | Umwait | Tpause | Monitorx | Mwaitx => {
            Class::Refused
        }
        Mov | Pop if matches!(instruction.op0_register(), Register::FS | Register::GS) => {
            Class::Refused
        }
        _ => Class::Plain,
    }
}

/// Whether two instructions with this code can be of different classes.
pub(crate) fn is_classified_by_operands(code: Code) -> bool {
    use Code::*;
    matches!(code, Syscall | Int_imm8 | Mov_Sreg_rm16 | Mov_Sreg_r32m16 | Mov_Sreg_r64m16)
}

fn classify_transfer(instruction: &Instruction) -> Class {
    match instruction.code() {
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Class::Jump,
        Code::Call_rel32_64 => Class::Call,
        Code::Jmp_rm64 => Class::IndirectJump,
        Code::Call_rm64 => Class::IndirectCall,
        Code::Retnq | Code::Retnq_imm16 => Class::Return,
        Code::Syscall if instruction.len() == 2 => Class::Syscall,
        // The 32-bit system call: our caller answers it.
        Code::Int_imm8 if instruction.immediate8() == 0x80 => Class::Unrepeatable,
        Code::Int3 | Code::Int1 | Code::Int_imm8 | Code::Iretq => Class::Emulated,
        _ if instruction.flow_control() == FlowControl::Exception => Class::Emulated,
        _ if instruction.is_jcc_short_or_near() => Class::Branch,
        _ if instruction.is_jcx_short() || instruction.is_loop() || instruction.is_loopcc() => {
            Class::ShortBranch
        }
        _ => Class::Refused,
    }
}

/// Whether it gives every status flag a value without reading one, and cannot fault. The logical
/// instructions count: the manuals leave their AF undefined, but every CPU clears it.
#[inline]
pub(crate) fn kills_flags(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Add | Sub | Cmp | Neg | Test | And | Or | Xor)
        && instruction.op0_kind() != OpKind::Memory
        && instruction.op1_kind() != OpKind::Memory
}

/// The general registers that it names, as bits. Of those that it uses without naming them, only
/// `rbx` and `rbp` are included: the translator borrows none of the others for long.
#[inline]
pub(crate) fn named_registers(instruction: &Instruction) -> u16 {
    use Mnemonic::*;
    let named = [
        instruction.op0_register(),
        instruction.op1_register(),
        instruction.op2_register(),
        instruction.op3_register(),
        instruction.memory_base(),
        instruction.memory_index(),
    ];
    let implied = match instruction.mnemonic() {
        Cmpxchg8b | Cmpxchg16b => 1 << 3,
        Enter | Leave => 1 << 5,
        _ => 0,
    };
    named.into_iter().fold(implied, |bits, register| bits | GENERAL_BITS[register as usize])
}

/// For each register, the bit of the general one that it is a part of. The branches of
/// [`general_number`] cannot be predicted.
static GENERAL_BITS: [u16; 256] = {
    let (mut bits, mut at) = ([0; 256], Register::AL as usize);
    while at <= Register::R15 as usize {
        // In order: four low bytes, four high bytes and twelve low bytes, then sixteen of each size.
        bits[at] = 1
            << match at - Register::AL as usize {
                low @ ..4 => low,
                others => (others - 4) % 16,
            };
        at += 1;
    }
    bits
};

/// Whether it is sure not to fault. False for many that cannot, but true for most that run.
#[inline]
pub(crate) fn is_harmless(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Lea | Nop | Endbr64 => true,
        // A move to or from a segment or control register can fault.
        Mov | Movzx | Movsxd | Add | Sub | Cmp | Test | And | Or | Xor | Shl | Shr | Sar => {
            let source = instruction.op1_register();
            instruction.op0_register().is_gpr()
                && instruction.op1_kind() != OpKind::Memory
                && (source == Register::None || source.is_gpr())
        }
        _ => false,
    }
}

/// The number of the 64-bit register that `register` is a part of.
#[inline]
pub(crate) fn general_number(register: Register) -> Option<u8> {
    register.is_gpr().then(|| register.full_register() as u8 - Register::RAX as u8)
}

#[inline]
pub(crate) fn uses_gs(instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::GS
}

/// Whether a ModRM byte names its memory, so that any register could hold the address instead.
pub(crate) fn has_modrm_operand(instruction: &Instruction) -> bool {
    let has_only_offset =
        (Code::Mov_AL_moffs8..=Code::Mov_moffs64_RAX).contains(&instruction.code());
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && !(has_only_offset || instruction.is_vsib() || instruction.mnemonic() == Mnemonic::Xlatb)
}

/// Whether it must run alone, with the guest's base in GS.
#[inline]
pub(crate) fn needs_host_gs(instruction: &Instruction) -> bool {
    // A `pop` forms its address after it has moved the stack pointer.
    uses_gs(instruction)
        && (!has_modrm_operand(instruction)
            || instruction.flow_control() != FlowControl::Next
            || instruction.mnemonic() == Mnemonic::Pop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_of_registers_agrees_with_the_decoders() {
        for register in Register::values() {
            let expected = general_number(register).map_or(0, |number| 1 << number);
            assert_eq!(GENERAL_BITS[register as usize], expected, "{register:?}");
        }
    }
}
