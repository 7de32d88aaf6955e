//! A thread's general registers, and their numbers.
//!
//! The numbers index [`NAMES`] and [`Registers::to_words`]. The first 16 are those of the
//! instruction encoding. Pinballs hold them, so they never change.

#![allow(missing_docs)]

use crate::GuestAddr;

pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RDX: usize = 2;
pub const RBX: usize = 3;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;
pub const R8: usize = 8;
pub const R9: usize = 9;
pub const R10: usize = 10;
pub const R11: usize = 11;
pub const RIP: usize = 16;
pub const RFLAGS: usize = 17;
pub const FS_BASE: usize = 18;
pub const GS_BASE: usize = 19;

/// The names of the registers, by their number.
pub const NAMES: [&str; 20] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip", "rflags", "fs_base", "gs_base",
];

/// The registers that hold a system call's arguments.
pub const SYSCALL_ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, R10, R8, R9];

/// Bits of `rflags`.
pub mod flags {
    pub const TRAP: u64 = 0x100;
    pub const DIRECTION: u64 = 0x400;
    pub const STATUS: u64 = 0x8d5;
    /// Set in the saved flags of an instruction that has begun, and is to run again.
    pub const RESUME: u64 = 0x1_0000;
    /// What a program starts with, and cannot clear.
    pub const ALWAYS: u64 = 0x202;
    /// Those that are in the CPU while translated code runs. The engine keeps the others.
    pub const LIVE: u64 = STATUS | DIRECTION;
    /// Those that `popf` can change: also nested task, alignment check and the `cpuid` probe.
    pub const WRITABLE: u64 = LIVE | TRAP | 0x4000 | 0x4_0000 | 0x20_0000;
}

/// One thread's general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// By their number in the instruction encoding.
    pub general: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    pub fs_base: u64,
    pub gs_base: u64,
}

impl Registers {
    /// The address of the next instruction.
    #[inline]
    pub fn pc(&self) -> GuestAddr {
        GuestAddr(self.rip)
    }

    /// The top of the stack.
    #[inline]
    pub fn sp(&self) -> GuestAddr {
        GuestAddr(self.general[RSP])
    }

    /// The fields in order.
    pub fn to_words(&self) -> [u64; 20] {
        let mut words = [0; 20];
        words[..RIP].copy_from_slice(&self.general);
        words[RIP..].copy_from_slice(&[self.rip, self.rflags, self.fs_base, self.gs_base]);
        words
    }

    /// The inverse of [`Self::to_words`].
    pub fn from_words(words: [u64; 20]) -> Self {
        let [general @ .., rip, rflags, fs_base, gs_base] = words;
        Self { general, rip, rflags, fs_base, gs_base }
    }

    /// The word at `index` in [`Self::to_words`].
    pub fn word_mut(&mut self, index: usize) -> Option<&mut u64> {
        match index {
            RIP => Some(&mut self.rip),
            RFLAGS => Some(&mut self.rflags),
            FS_BASE => Some(&mut self.fs_base),
            GS_BASE => Some(&mut self.gs_base),
            _ => self.general.get_mut(index),
        }
    }

    #[inline]
    pub fn syscall_arguments(&self) -> [u64; 6] {
        // `map` would stay a call, at every event of a replay.
        core::array::from_fn(|index| self.general[SYSCALL_ARGUMENTS[index]])
    }

    /// Does what the `syscall` at `rip` does to the registers, `rax` aside.
    #[inline]
    pub fn pass_syscall(&mut self, r11: u64) {
        self.rip = self.rip.wrapping_add(2);
        self.general[RCX] = self.rip;
        self.general[R11] = r11;
    }
}
