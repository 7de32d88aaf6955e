//! The list of operations that the runtime in `runtime.s` carries out, and the data that they name.
//!
//! An operation is a word with its index in the runtime's table, and then its arguments.

use std::ops::Range;

use pinball_format::event::{Registers, Vectors};
use pinball_format::is_zero;
use pinball_guest::registers::{FS_BASE, GS_BASE, RFLAGS, RIP, RSP, flags};

use crate::layout::DATA;

/// In the order of the table in `runtime.s`, which describes each.
#[derive(Clone, Copy)]
pub enum Operation {
    Map,
    Copy,
    Zero,
    SetBase,
    ZeroUpper,
    LoadLegacy,
    LoadYmmHigh,
    LoadZmmHigh,
    LoadZmmExtra,
    LoadMasks,
    Run,
    MarkBegin,
    ResetGem5,
    Exit,
}

/// A thread's x87, vector and mask registers, each part at its full size.
#[derive(Default, PartialEq)]
pub struct VectorState {
    /// As `fxsave` lays it out.
    legacy: Vec<u8>,
    /// These are empty if they are all zero.
    ymm_high: Vec<u8>,
    zmm_high: Vec<u8>,
    zmm_extra: Vec<u8>,
    masks: Vec<u8>,
}

impl From<Vectors<'_>> for VectorState {
    fn from(it: Vectors) -> Self {
        let padded = |bytes: &[u8], size| {
            Vec::from_iter(bytes.iter().copied().chain(std::iter::repeat(0)).take(size))
        };
        let unless_zero = |bytes: &[u8], size| padded(bytes, if is_zero(bytes) { 0 } else { size });
        let control = [it.fcw, it.fsw, it.ftw.into()].map(u16::to_le_bytes).concat();
        let legacy = [
            padded(&control, 24),
            padded(&it.mxcsr.to_le_bytes(), 8),
            padded(it.x87, 128),
            padded(it.xmm, 352),
        ];
        Self {
            legacy: legacy.concat(),
            ymm_high: unless_zero(it.ymm_high, 256),
            zmm_high: unless_zero(it.zmm_high, 512),
            zmm_extra: unless_zero(it.zmm_extra, 1024),
            masks: unless_zero(it.masks, 64),
        }
    }
}

/// All the registers of the thread that runs. The default is what a new program has.
#[derive(Default)]
pub struct ThreadState {
    pub registers: Registers,
    pub vectors: VectorState,
}

#[derive(Default)]
pub struct Script {
    /// The operations that fill the memory before the guest starts.
    loads: Vec<u64>,
    steps: Vec<u64>,
    /// It lies at [`DATA`].
    data: Vec<u8>,
}

impl Script {
    pub fn push(&mut self, operation: Operation, arguments: &[u64]) {
        self.steps.push(operation as u64);
        self.steps.extend(arguments);
    }

    /// Returns the address of the bytes, which is aligned as `fxrstor` needs.
    fn store(&mut self, bytes: &[u8]) -> u64 {
        let offset = self.data.len().next_multiple_of(16);
        self.data.resize(offset, 0);
        self.data.extend(bytes);
        DATA + offset as u64
    }

    fn filling(&mut self, address: u64, bytes: &[u8]) -> Vec<u64> {
        match is_zero(bytes) {
            true => vec![Operation::Zero as u64, address, bytes.len() as u64],
            false => vec![Operation::Copy as u64, address, bytes.len() as u64, self.store(bytes)],
        }
    }

    /// Fills memory before the guest starts. Zeros are written too, so that the guest does not wait
    /// for the page.
    pub fn load(&mut self, address: u64, bytes: &[u8]) {
        let words = self.filling(address, bytes);
        self.loads.extend(words);
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        let words = self.filling(address, bytes);
        self.steps.extend(words);
    }

    /// Gives the CPU, which is in the state `old`, the state `start`, and runs the guest. When that
    /// stops, its general registers must be those of `stop`.
    pub fn run(&mut self, old: &ThreadState, start: &ThreadState, stop: &Registers) {
        const ARCH_SET_GS: u64 = 0x1001;
        const ARCH_SET_FS: u64 = 0x1002;
        let words = start.registers.0;
        for (base, code) in [(FS_BASE, ARCH_SET_FS), (GS_BASE, ARCH_SET_GS)] {
            if old.registers.0[base] != words[base] {
                self.push(Operation::SetBase, &[code, words[base]]);
            }
        }
        self.set_vectors(&old.vectors, &start.vectors);
        self.push(Operation::Run, &[words[RIP], words[RSP], words[RFLAGS] & !flags::TRAP]);
        for registers in [&start.registers, stop] {
            self.steps.extend((0..RIP).filter(|&it| it != RSP).map(|it| registers.0[it]));
        }
        self.steps.push(stop.0[RSP]);
    }

    /// Only what differs is loaded, so a guest without AVX needs no machine with it.
    fn set_vectors(&mut self, old: &VectorState, new: &VectorState) {
        let mut parts = vec![(Operation::LoadLegacy, &new.legacy[..], old.legacy != new.legacy)];
        if (&old.ymm_high, &old.zmm_high) != (&new.ymm_high, &new.zmm_high) {
            self.push(Operation::ZeroUpper, &[]);
            parts.push((Operation::LoadYmmHigh, &new.ymm_high, !new.ymm_high.is_empty()));
            parts.push((Operation::LoadZmmHigh, &new.zmm_high, !new.zmm_high.is_empty()));
        }
        parts.push((Operation::LoadZmmExtra, &new.zmm_extra, old.zmm_extra != new.zmm_extra));
        parts.push((Operation::LoadMasks, &new.masks, old.masks != new.masks));
        for (operation, bytes, _) in parts.into_iter().filter(|(_, _, is_needed)| *is_needed) {
            let address = self.store(if bytes.is_empty() { &[0; 1024] } else { bytes });
            self.push(operation, &[address]);
        }
    }

    /// The bytes to place at [`DATA`], and the address of the first operation among them.
    pub fn finish(mut self, mappings: &[Range<u64>]) -> (Vec<u8>, u64) {
        let first = self.store(&[]);
        let maps =
            mappings.iter().flat_map(|it| [Operation::Map as u64, it.start, it.end - it.start]);
        self.data.extend(maps.chain(self.loads).chain(self.steps).flat_map(u64::to_le_bytes));
        (self.data, first)
    }
}
