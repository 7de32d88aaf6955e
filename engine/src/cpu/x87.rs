//! Reads and sets what a transcendental instruction leaves in the x87's registers.

use core::arch::asm;

use super::Cpu;
use crate::vector::{LEGACY_SIZE, part};

const STATUS: usize = 2;
const TAGS: usize = 4;

/// The top of the x87's stack.
#[derive(Clone, Copy)]
pub struct X87Top {
    /// The status word.
    pub status: u16,
    /// The abridged tag word.
    pub tags: u8,
    /// `st0` and `st1`.
    pub registers: [[u8; 10]; 2],
}

#[repr(C, align(16))]
struct Saved([u8; LEGACY_SIZE]);

impl Saved {
    fn now() -> Self {
        let mut saved = Self([0; LEGACY_SIZE]);
        // SAFETY: the buffer is aligned, and has the size of the image.
        unsafe { asm!("fxsave64 [{}]", in(reg) &raw mut saved, options(nostack)) };
        saved
    }

    fn status(&self) -> u16 {
        u16::from_le_bytes([self.0[STATUS], self.0[STATUS + 1]])
    }

    fn stack(&mut self) -> &mut [[u8; 16]] {
        self.0[part::X87].as_chunks_mut().0
    }
}

impl Cpu {
    /// The top of the x87's stack as it is now.
    pub fn x87_top(&self) -> X87Top {
        let mut saved = Saved::now();
        let registers = [0, 1].map(|at| core::array::from_fn(|byte| saved.stack()[at][byte]));
        X87Top { status: saved.status(), tags: saved.0[TAGS], registers }
    }

    /// Sets both words, which may push or pop, and then `registers` from `st0` on.
    pub fn set_x87_top(&mut self, status: u16, tags: u8, registers: &[[u8; 10]]) {
        let mut saved = Saved::now();
        let popped = (status >> 11).wrapping_sub(saved.status() >> 11) % 8;
        saved.stack().rotate_left(popped.into());
        saved.stack().iter_mut().zip(registers).for_each(|(to, it)| to[..10].copy_from_slice(it));
        saved.0[STATUS..TAGS].copy_from_slice(&status.to_le_bytes());
        saved.0[TAGS] = tags;
        // SAFETY: the image is the CPU's own but for fields that may hold any bits. Our own code
        // keeps nothing in these registers across the statement.
        unsafe {
            asm!("fxrstor64 [{}]", in(reg) &raw const saved, clobber_abi("C"), options(nostack));
        }
    }
}
