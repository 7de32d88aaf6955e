//! Moves the guest's vector state between the host's registers and a [`VectorState`].
//!
//! It covers every component that the host has, shown to the guest or not: a program may use AVX
//! without asking `cpuid`, and its threads must still keep their own registers.

use core::arch::asm;

use crate::cpuid::host_layout;
use crate::vector::{EXTENDED, LEGACY_SIZE, SSE, VectorState, X87, part};

/// A thread's vector state in the host's own layout, which is quick to save.
#[derive(Clone)]
pub struct SavedVectors {
    real: VectorState,
    xmm: [u8; 256],
}

impl SavedVectors {
    /// Room for one.
    pub const EMPTY: Self = Self { real: VectorState::INITIAL, xmm: [0; 256] };

    /// Takes the CPU's state, and `xmm0` to `xmm15` from `xmm`.
    #[inline]
    pub(super) fn save(&mut self, xmm: &[u8; 256]) {
        let (real, components) = (&raw mut self.real, host_layout().components);
        // SAFETY: the buffer is aligned, and no host puts these components beyond Intel's end.
        unsafe {
            if components == 0 {
                asm!("fxsave64 [{}]", in(reg) real, options(nostack));
            } else {
                asm!("xsave64 [{}]", in(reg) real, in("eax") components as u32, in("edx") 0, options(nostack));
            }
        }
        self.xmm = *xmm;
    }

    /// Loads the CPU, and `xmm`.
    #[inline]
    pub(super) fn restore(&self, xmm: &mut [u8; 256]) {
        *xmm = self.xmm;
        // SAFETY: the CPU has made the image, or it is the initial one.
        unsafe { load(&self.real) }
    }

    /// The same registers in our layout.
    pub fn state(&self) -> VectorState {
        convert(&self.real, &self.xmm)
    }
}

/// Reads the CPU's state, and takes `xmm0` to `xmm15` from `xmm`.
pub(super) fn read(xmm: &[u8; 256]) -> VectorState {
    let mut saved = SavedVectors::EMPTY;
    saved.save(xmm);
    saved.state()
}

fn convert(real: &VectorState, xmm: &[u8; 256]) -> VectorState {
    let (mut state, host) = (VectorState::INITIAL, host_layout());
    let held = if host.components == 0 { X87 } else { u64::from(real.0[LEGACY_SIZE]) };
    let legacy = if held & X87 == 0 { part::MXCSR } else { 0..part::X87.end };
    state.0[legacy.clone()].copy_from_slice(&real.0[legacy]);
    state.0[part::XMM].copy_from_slice(xmm);
    for ((bit, ours), offset) in EXTENDED.into_iter().zip(host.offsets) {
        if held >> bit & 1 != 0 {
            state.0[ours.clone()].copy_from_slice(&real.0[offset..][..ours.len()]);
        }
    }
    state.tidy();
    state
}

/// Loads `state` into the CPU, and its `xmm0` to `xmm15` into `xmm`.
pub(super) fn write(state: &VectorState, xmm: &mut [u8; 256]) {
    let (mut real, host) = (VectorState::INITIAL, host_layout());
    real.0[..part::XMM.end].copy_from_slice(&state.0[..part::XMM.end]);
    real.tidy();
    // Parts that are not in use stay so for the CPU too, which is faster then.
    let held = (state.in_use() | SSE) & host.components;
    real.0[LEGACY_SIZE] = held as u8;
    for ((bit, ours), offset) in EXTENDED.into_iter().zip(host.offsets) {
        if held >> bit & 1 != 0 {
            real.0[offset..][..ours.len()].copy_from_slice(&state.0[ours]);
        }
    }
    xmm.copy_from_slice(&state.0[part::XMM]);
    // SAFETY: the image has been tidied.
    unsafe { load(&real) }
}

/// # Safety
/// The image must be valid, in the host's layout.
#[inline]
unsafe fn load(real: &VectorState) {
    let components = host_layout().components;
    // SAFETY: the caller's promise, and the type is aligned. Our own code keeps nothing in these registers
    // across the statement, and uses no floating point.
    unsafe {
        if components == 0 {
            asm!("fxrstor64 [{}]", in(reg) real, clobber_abi("C"), options(nostack));
        } else {
            asm!("xrstor64 [{}]", in(reg) real, in("eax") components as u32, in("edx") 0,
                    clobber_abi("C"), options(nostack));
        }
    }
}
