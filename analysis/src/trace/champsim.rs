//! ChampSim's 64-byte records. ChampSim tells the kind of a branch from its registers alone.

use iced_x86::{
    Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

pub const RECORD_BYTES: usize = 64;

const IS_BRANCH: usize = 8;
const TAKEN: usize = 9;
const WRITTEN: std::ops::Range<usize> = 10..12;
const READ: std::ops::Range<usize> = 12..16;
const STORES: std::ops::Range<usize> = 16..32;
const LOADS: std::ops::Range<usize> = 32..64;

// Pin's numbers, which ChampSim took over.
const SP: u8 = 6;
const CX: u8 = 9;
const FLAGS: u8 = 25;
const IP: u8 = 26;
/// Marks a branch as indirect when it reads no ordinary register. Nothing writes it.
const SPARE: u8 = 255;

/// One use of memory. An instruction that modifies memory has a read and a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub address: u64,
    pub is_write: bool,
}

/// All that the records of one instruction have in common.
#[derive(Clone, Debug)]
pub struct Template {
    head: [u8; STORES.start],
    /// Where a conditional branch goes if it is taken.
    condition_target: Option<u64>,
    /// For a `rep` string instruction.
    accesses_per_repetition: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Branch {
    Jump,
    Call,
    Conditional,
    Return,
}

impl Template {
    /// `instruction` must have been decoded at its own address.
    pub fn new(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let info = factory.info(instruction);
        let branch = branch(instruction);
        let (read, written) = match branch {
            Some(branch) => branch_registers(branch, instruction),
            None => plain_registers(instruction, info),
        };
        let mut head = [0; STORES.start];
        head[..8].copy_from_slice(&instruction.ip().to_le_bytes());
        head[IS_BRANCH] = branch.is_some().into();
        head[TAKEN] = branch.is_some_and(|branch| branch != Branch::Conditional).into();
        head[READ].iter_mut().zip(read).for_each(|(slot, register)| *slot = register);
        head[WRITTEN].iter_mut().zip(written).for_each(|(slot, register)| *slot = register);
        let has_repeat_prefix = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        Self {
            head,
            condition_target: (branch == Some(Branch::Conditional))
                .then(|| instruction.near_branch_target())
                .filter(|&target| target != instruction.next_ip()),
            accesses_per_repetition: (instruction.is_string_instruction() && has_repeat_prefix)
                .then(|| info.used_memory().len().max(1)),
        }
    }

    /// Appends the record of one run of the instruction, or one for each repetition of a `rep`.
    /// `accesses` are in the order in which they happened; a long `rep` may come in several calls,
    /// split between repetitions. Those beyond a record's four loads and two stores are dropped.
    #[inline]
    pub fn append(&self, accesses: &[Access], next_ip: u64, out: &mut Vec<u8>) {
        match self.accesses_per_repetition {
            Some(each) if !accesses.is_empty() => {
                accesses.chunks(each).for_each(|own| out.extend(&self.record(own, next_ip)));
            }
            _ => out.extend(&self.record(accesses, next_ip)),
        }
    }

    #[inline]
    fn record(&self, accesses: &[Access], next_ip: u64) -> [u8; RECORD_BYTES] {
        let mut record = [0; RECORD_BYTES];
        record[..STORES.start].copy_from_slice(&self.head);
        record[TAKEN] |= u8::from(self.condition_target == Some(next_ip));
        let (mut stores, mut loads) = (STORES, LOADS);
        for access in accesses {
            let free = if access.is_write { &mut stores } else { &mut loads };
            if free.start < free.end {
                record[free.start..][..8].copy_from_slice(&access.address.to_le_bytes());
                free.start += 8;
            }
        }
        record
    }
}

/// Goes by the mnemonic, since the decoder's flow control counts `syscall` as a call.
fn branch(instruction: &Instruction) -> Option<Branch> {
    match instruction.mnemonic() {
        Mnemonic::Jmp => Some(Branch::Jump),
        Mnemonic::Call => Some(Branch::Call),
        Mnemonic::Ret | Mnemonic::Retf | Mnemonic::Iret | Mnemonic::Iretd | Mnemonic::Iretq => {
            Some(Branch::Return)
        }
        _ if instruction.is_jcc_short_or_near()
            || instruction.is_jcx_short()
            || instruction.is_loop()
            || instruction.is_loopcc() =>
        {
            Some(Branch::Conditional)
        }
        _ => None,
    }
}

/// The registers read and written, in the one pattern that ChampSim has for this kind.
fn branch_registers(branch: Branch, instruction: &Instruction) -> (Vec<u8>, Vec<u8>) {
    match branch {
        Branch::Jump => (target_registers(instruction), vec![IP]),
        Branch::Call => ([vec![SP, IP], target_registers(instruction)].concat(), vec![SP, IP]),
        Branch::Return => (vec![SP], vec![SP, IP]),
        Branch::Conditional if instruction.is_jcx_short() => (vec![IP, CX], vec![IP]),
        Branch::Conditional if instruction.is_loop() => (vec![IP, CX], vec![IP, CX]),
        Branch::Conditional if instruction.is_loopcc() => (vec![IP, FLAGS, CX], vec![IP, CX]),
        Branch::Conditional => (vec![IP, FLAGS], vec![IP]),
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

fn plain_registers(instruction: &Instruction, info: &InstructionInfo) -> (Vec<u8>, Vec<u8>) {
    use OpAccess::{CondRead, CondWrite, Read, ReadCondWrite, ReadWrite, Write};
    let used = |accesses: &[OpAccess], flags: u32| {
        let mut numbers = Vec::from_iter((flags != 0).then_some(FLAGS));
        let used = info.used_registers().iter().filter(|used| accesses.contains(&used.access()));
        for number in used.filter_map(|used| number(used.register())) {
            if !numbers.contains(&number) {
                numbers.push(number);
            }
        }
        // The slots may overflow, and ChampSim looks for the special registers.
        numbers.sort_by_key(|&number| number != SP);
        numbers
    };
    (
        used(&[Read, CondRead, ReadWrite, ReadCondWrite], instruction.rflags_read()),
        used(&[Write, CondWrite, ReadWrite, ReadCondWrite], instruction.rflags_modified()),
    )
}

/// Parts of one register share a number, or ChampSim would miss their dependences.
fn number(register: Register) -> Option<u8> {
    let full = register.full_register();
    let index = full.number() as u8;
    match full {
        _ if full.is_gpr64() && index < 8 => Some(10 - index),
        _ if full.is_gpr64() => Some(3 + index),
        Register::FS => Some(23),
        Register::GS => Some(24),
        _ if full.is_zmm() => Some(64 + index),
        _ if full.is_k() => Some(96 + index),
        _ if full.is_st() || full.is_mm() => Some(104 + index),
        _ => None,
    }
}
