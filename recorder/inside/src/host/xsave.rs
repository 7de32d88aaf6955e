//! Vector registers in the layout of this CPU's own `xsave`.

use alloc::vec::Vec;
use core::arch::asm;
use core::arch::x86_64::{__cpuid_count, _xgetbv};

use pinball_engine::Cpu;
use pinball_engine::vector::{LEGACY_SIZE, VectorState, part};
use pinball_link::ATTACHABLE_COMPONENTS;

const HEADER_END: usize = LEGACY_SIZE + 64;

#[repr(C, align(64))]
struct Buffer([u8; 4096]);

/// A value of this type proves that the CPU has `xsave`.
#[derive(Clone, Copy)]
pub struct HostXsave {
    components: u64,
    size: usize,
}

impl HostXsave {
    /// # Safety
    /// The CPU must have `xsave`.
    pub unsafe fn new() -> Self {
        // SAFETY: the caller's promise.
        let components = unsafe { _xgetbv(0) } & ATTACHABLE_COMPONENTS;
        let parts = (2..64).filter(|bit| components >> bit & 1 != 0);
        let ends = parts.map(|bit| __cpuid_count(0xd, bit)).map(|it| (it.ebx + it.eax) as usize);
        Self { components, size: ends.max().unwrap_or(HEADER_END) }
    }

    pub fn components(self) -> u64 {
        self.components
    }

    pub fn size(self) -> usize {
        self.size
    }

    pub fn save(self, cpu: &mut Cpu) -> Vec<u8> {
        let mut buffer = Buffer([0; 4096]);
        // SAFETY: the buffer is aligned, and these components end within a page.
        unsafe {
            asm!("xsave64 [{}]", in(reg) &raw mut buffer, in("eax") self.components as u32,
                in("edx") 0, options(nostack));
        }
        buffer.0[part::XMM].copy_from_slice(cpu.xmm());
        buffer.0[..self.size].to_vec()
    }

    /// Loads the registers, and returns them. `None` if `xrstor` would fault.
    pub fn restore(self, cpu: &mut Cpu, bytes: &[u8]) -> Option<VectorState> {
        let (mut buffer, components) = (Buffer([0; 4096]), cpu.components & self.components);
        buffer.0[..bytes.len()].copy_from_slice(bytes);
        buffer.0[LEGACY_SIZE] &= components as u8;
        buffer.0[LEGACY_SIZE + 1..HEADER_END].fill(0);
        if buffer.0[part::MXCSR][2..] != [0, 0] {
            return None;
        }
        // SAFETY: the image is aligned, and has just been made valid.
        unsafe {
            asm!("xrstor64 [{}]", in(reg) &raw const buffer, in("eax") components as u32,
                in("edx") 0, clobber_abi("C"), options(nostack));
        }
        cpu.xmm().copy_from_slice(&buffer.0[part::XMM]);
        Some(cpu.vectors())
    }
}
