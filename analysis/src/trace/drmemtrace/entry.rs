//! The 12-byte entries of a trace: a type, a size and an address.

use iced_x86::{FlowControl, Instruction, Mnemonic};

/// The first version with the direction and the targets of branches. DynamoRIO 10 and later read it.
const VERSION: u64 = 5;
/// x86-64, with encodings and the numbers of system calls.
const FILE_TYPE: u64 = 0x40 | 0x200 | 0x400;

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Read = 0,
    Write = 1,
    Prefetch = 2,
    PrefetchT0 = 3,
    PrefetchT1 = 4,
    PrefetchT2 = 5,
    PrefetchNta = 6,
    Instruction = 10,
    DirectJump = 11,
    IndirectJump = 12,
    DirectCall = 14,
    IndirectCall = 15,
    Return = 16,
    Thread = 22,
    ThreadExit = 23,
    Process = 24,
    Header = 25,
    Footer = 26,
    Marker = 28,
    /// A further repetition of a `rep` instruction.
    NoFetch = 29,
    Encoding = 47,
    TakenJump = 48,
    UntakenJump = 49,
}

#[derive(Clone, Copy)]
pub enum Marker {
    /// The kernel has sent the thread elsewhere. The value is where it was.
    KernelEvent = 0,
    /// It has come back from there.
    KernelReturn = 1,
    Timestamp = 2,
    Cpu = 3,
    FileType = 9,
    LineSize = 10,
    Version = 12,
    PageSize = 18,
    Syscall = 25,
    BranchTarget = 29,
}

impl Type {
    /// A conditional branch is [`Self::TakenJump`] here.
    pub fn of(instruction: &Instruction) -> Self {
        match instruction.flow_control() {
            FlowControl::UnconditionalBranch => Self::DirectJump,
            FlowControl::IndirectBranch => Self::IndirectJump,
            FlowControl::ConditionalBranch => Self::TakenJump,
            // The decoder counts `syscall` as a call.
            FlowControl::Call if instruction.is_call_near() => Self::DirectCall,
            FlowControl::IndirectCall => Self::IndirectCall,
            FlowControl::Return => Self::Return,
            _ => Self::Instruction,
        }
    }

    pub fn of_prefetch(instruction: &Instruction) -> Self {
        match instruction.mnemonic() {
            Mnemonic::Prefetcht0 => Self::PrefetchT0,
            Mnemonic::Prefetcht1 => Self::PrefetchT1,
            Mnemonic::Prefetcht2 => Self::PrefetchT2,
            Mnemonic::Prefetchnta => Self::PrefetchNta,
            _ => Self::Prefetch,
        }
    }
}

#[inline]
pub fn push(out: &mut Vec<u8>, kind: Type, size: u16, address: u64) {
    let entry = u128::from(address) << 32 | u128::from(size) << 16 | kind as u128;
    out.extend_from_slice(&entry.to_le_bytes()[..12]);
}

pub fn push_marker(out: &mut Vec<u8>, marker: Marker, value: u64) {
    push(out, Type::Marker, marker as u16, value);
}

pub fn push_encoding(out: &mut Vec<u8>, bytes: &[u8]) {
    for part in bytes.chunks(8) {
        let mut word = [0; 8];
        word[..part.len()].copy_from_slice(part);
        push(out, Type::Encoding, part.len() as u16, u64::from_le_bytes(word));
    }
}

pub fn push_file_header(out: &mut Vec<u8>) {
    push(out, Type::Header, 0, VERSION);
}

pub fn push_thread_header(out: &mut Vec<u8>, thread: u64, process: u64) {
    push(out, Type::Thread, 4, thread);
    push(out, Type::Process, 4, process);
    push_marker(out, Marker::Version, VERSION);
    push_marker(out, Marker::FileType, FILE_TYPE);
    push_marker(out, Marker::LineSize, 64);
    push_marker(out, Marker::PageSize, 4096);
}
