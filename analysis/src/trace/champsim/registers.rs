//! The registers that an instruction reads and writes, by ChampSim's numbers.

use iced_x86::{Instruction, InstructionInfo, Mnemonic, OpAccess, OpKind, Register, RflagsBits};

// Pin's numbers, which ChampSim took over. To ChampSim, all but three are mere names.
const DI: u8 = 3;
const SI: u8 = 4;
const SP: u8 = 6;
const DX: u8 = 8;
const CX: u8 = 9;
const AX: u8 = 10;
const FS: u8 = 23;
const GS: u8 = 24;
pub const FLAGS: u8 = 25;
const IP: u8 = 26;
/// `st0`, whichever register that is at the time. The other seven follow.
pub const ST0: u8 = 104;
const X87_STATUS: u8 = 120;
/// Marks a branch as indirect when it reads no ordinary register. Nothing writes it.
const SPARE: u8 = 255;

/// The flags that arithmetic sets. The direction flag would tie every `movs` to the last `add`.
pub const STATUS_FLAGS: u32 = {
    use RflagsBits as Flag;
    Flag::OF | Flag::SF | Flag::ZF | Flag::AF | Flag::CF | Flag::PF
};
const X87_CONDITIONS: u32 = RflagsBits::C0 | RflagsBits::C2 | RflagsBits::C3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Branch {
    Jump,
    Call,
    Conditional,
    Return,
}

/// Both lists have the most important first, since a record has room for only four and two.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub sources: Vec<u8>,
    pub destinations: Vec<u8>,
}

impl Branch {
    /// Goes by the mnemonic, since the decoder's flow control counts `syscall` as a call.
    pub fn of(instruction: &Instruction) -> Option<Self> {
        use Mnemonic::*;
        let is_conditional = instruction.is_jcc_short_or_near()
            || instruction.is_jcx_short()
            || instruction.is_loop()
            || instruction.is_loopcc();
        match instruction.mnemonic() {
            Jmp => Some(Self::Jump),
            Call => Some(Self::Call),
            Ret | Retf | Iret | Iretd | Iretq => Some(Self::Return),
            _ => is_conditional.then_some(Self::Conditional),
        }
    }
}

impl Usage {
    pub fn of(instruction: &Instruction, info: &InstructionInfo) -> Self {
        match (Branch::of(instruction), instruction.mnemonic()) {
            (Some(branch), _) => Self::of_branch(branch, instruction),
            // A CPU does these while it renames registers, so they wait for nothing.
            (_, Mnemonic::Vzeroupper | Mnemonic::Vzeroall) => Self::default(),
            (_, Mnemonic::Syscall) => {
                Self { sources: vec![AX, DI, SI, DX], destinations: vec![AX, CX] }
            }
            _ => Self::of_plain(instruction, info),
        }
    }

    /// The one pattern by which ChampSim knows this kind of branch.
    fn of_branch(branch: Branch, instruction: &Instruction) -> Self {
        let (sources, destinations) = match branch {
            Branch::Jump => (target_registers(instruction), vec![IP]),
            Branch::Call => ([vec![SP, IP], target_registers(instruction)].concat(), vec![SP, IP]),
            Branch::Return => (vec![SP], vec![SP, IP]),
            Branch::Conditional if instruction.is_jcx_short() => (vec![IP, CX], vec![IP]),
            Branch::Conditional if instruction.is_loop() => (vec![IP, CX], vec![IP, CX]),
            Branch::Conditional if instruction.is_loopcc() => (vec![IP, FLAGS, CX], vec![IP, CX]),
            Branch::Conditional => (vec![IP, FLAGS], vec![IP]),
        };
        Self { sources, destinations }
    }

    fn of_plain(instruction: &Instruction, info: &InstructionInfo) -> Self {
        let (mut sources, mut destinations) = (Vec::new(), Vec::new());
        for used in info.used_registers() {
            let (register, access) = (used.register(), used.access());
            let Some(number) = number(register) else { continue };
            let writes = !matches!(access, OpAccess::Read | OpAccess::CondRead);
            // What survives a write, or survives when the write does not happen, is an input.
            let overwrites = access == OpAccess::Write
                && !register.is_gpr8()
                && !register.is_gpr16()
                && !matches!(instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr);
            sources.extend((!overwrites).then_some(number));
            destinations.extend(writes.then_some(number));
        }
        // A push writes the register that was `st7` before it.
        destinations
            .extend((instruction.fpu_stack_increment_info().increment() < 0).then_some(ST0 + 7));
        for (name, bits, written) in [
            (FLAGS, STATUS_FLAGS, instruction.rflags_modified()),
            (X87_STATUS, X87_CONDITIONS, instruction.rflags_written()),
        ] {
            sources.extend((instruction.rflags_read() & bits != 0).then_some(name));
            destinations.extend((written & bits != 0).then_some(name));
        }
        let address = [instruction.memory_base(), instruction.memory_index()].map(number);
        let ranked = |mut numbers: Vec<u8>| {
            numbers.sort_by_key(|&it| {
                (it != SP, !address.contains(&Some(it)), [FS, GS].contains(&it))
            });
            let mut seen = [false; 256];
            numbers.retain(|&it| !std::mem::replace(&mut seen[usize::from(it)], true));
            numbers
        };
        Self { sources: ranked(sources), destinations: ranked(destinations) }
    }
}

/// None for a direct branch, and at least one ordinary register for an indirect one.
fn target_registers(instruction: &Instruction) -> Vec<u8> {
    let sources = match instruction.op0_kind() {
        OpKind::Register => vec![instruction.op0_register()],
        OpKind::Memory => vec![instruction.memory_base(), instruction.memory_index()],
        _ => return Vec::new(),
    };
    let mut numbers: Vec<_> = sources.into_iter().filter_map(number).filter(|&n| n != SP).collect();
    numbers.dedup();
    if numbers.is_empty() { vec![SPARE] } else { numbers }
}

/// Parts of one register share a number, or ChampSim would miss their dependences.
fn number(register: Register) -> Option<u8> {
    let full = register.full_register();
    let index = full.number() as u8;
    match full {
        _ if full.is_gpr64() && index < 8 => Some(AX - index),
        _ if full.is_gpr64() => Some(3 + index),
        Register::FS => Some(FS),
        Register::GS => Some(GS),
        _ if full.is_zmm() => Some(64 + index),
        _ if full.is_k() => Some(96 + index),
        _ if full.is_st() => Some(ST0 + index),
        _ if full.is_mm() => Some(112 + index),
        _ => None,
    }
}
