//! Encodes the few instructions that the translator adds. iced's encoder would cost a millisecond
//! of tables in every process, and double the time of a translation.

use pinball_guest::registers;

use crate::layout::lane;
use crate::table::Table;

/// An address in the low area. It fits a 32-bit displacement.
pub(crate) type Host = u32;

/// A general register, by its number.
pub(crate) type Reg = u8;
pub(crate) const RAX: Reg = registers::RAX as Reg;
pub(crate) const RCX: Reg = registers::RCX as Reg;
pub(crate) const RSP: Reg = registers::RSP as Reg;
pub(crate) const RSI: Reg = registers::RSI as Reg;
pub(crate) const RDI: Reg = registers::RDI as Reg;
pub(crate) const R10: Reg = registers::R10 as Reg;
pub(crate) const R11: Reg = registers::R11 as Reg;

/// A memory operand.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mem {
    pub base: Option<Reg>,
    /// The register, and the logarithm of its scale.
    pub index: Option<(Reg, u8)>,
    pub displacement: i32,
    /// It lies in the area of the lane that runs the code, which GS points to.
    pub is_in_lane: bool,
}

impl Mem {
    pub fn at(address: Host) -> Self {
        Self { base: None, index: None, displacement: address as i32, is_in_lane: false }
    }

    pub fn in_lane(part: u64) -> Self {
        Self { displacement: lane::displacement(part), is_in_lane: true, ..Self::at(0) }
    }

    pub fn based(base: Reg, displacement: i32) -> Self {
        Self { base: Some(base), displacement, ..Self::at(0) }
    }

    pub fn offset(self, bytes: usize) -> Self {
        Self { displacement: self.displacement + bytes as i32, ..self }
    }

    pub fn plus(self, index: Reg, scale_log: u8) -> Self {
        Self { index: Some((index, scale_log)), ..self }
    }
}

/// The operand size.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Size {
    Default,
    Wide,
}

pub(crate) const ADDRESS_32: u8 = 0x67;
pub(crate) const FS: u8 = 0x64;
pub(crate) const GS: u8 = 0x65;
pub(crate) const JRCXZ: u8 = 0xe3;
pub(crate) const XCHG: &[u8] = &[0x87];
pub(crate) const CALL: &[u8] = &[0xe8];
pub(crate) const JMP: &[u8] = &[0xe9];
pub(crate) const JGE: &[u8] = &[0x0f, 0x8d];
pub(crate) const JE: &[u8] = &[0x0f, 0x84];
pub(crate) const JNS: &[u8] = &[0x0f, 0x89];
pub(crate) const MOVZX_BYTE: &[u8] = &[0x0f, 0xb6];
pub(crate) const MOVZX_WORD: &[u8] = &[0x0f, 0xb7];

/// The bytes in a cache line, and in a `jmp` or the end of another branch.
const LINE: Host = 64;
const BRANCH_SIZE: Host = 5;

/// Machine code that grows at its final address.
pub(crate) type Emitter = Table<u8>;

impl Emitter {
    #[inline]
    pub fn here(&self) -> Host {
        self.address() as Host + self.len() as Host
    }

    /// Overwrites code that was emitted earlier.
    pub fn patch(&mut self, at: Host, bytes: &[u8]) {
        let offset = (at - self.address() as Host) as usize;
        self[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    /// Whether [`Self::patch_branch`] changes the branch that ends at `end` in one step.
    pub fn is_in_one_line(end: Host) -> bool {
        (end - BRANCH_SIZE) / LINE == (end - 1) / LINE
    }

    /// Replaces the end of a branch, which other threads may be running if it is in one cache line.
    pub fn patch_branch(&mut self, end: Host, bytes: &[u8]) {
        let at = end - bytes.len() as Host;
        if !Self::is_in_one_line(end) {
            return self.patch(at, bytes);
        }
        let start = at.min((at | (LINE - 1)) - 7);
        // SAFETY: the word lies in the same cache line as code that has been emitted.
        unsafe {
            let mut word = (u64::from(start) as *const [u8; 8]).read();
            word[(at - start) as usize..][..bytes.len()].copy_from_slice(bytes);
            let (start, word) = (u64::from(start), u64::from_le_bytes(word));
            core::arch::asm!("mov [{}], {}", in(reg) start, in(reg) word, options(nostack));
        }
    }

    pub fn byte_at(&self, at: Host) -> u8 {
        self[(at - self.address() as Host) as usize]
    }

    /// Where the branch that ends at `end` goes.
    pub fn target(&self, end: Host) -> Host {
        let branch = &self[..(end - self.address() as Host) as usize];
        end.wrapping_add(branch.last_chunk().map_or(0, |&bytes| Host::from_le_bytes(bytes)))
    }

    /// Points the branch that ends at `end` to `target`.
    pub fn retarget(&mut self, end: Host, target: Host) {
        self.patch(end - 4, &target.wrapping_sub(end).to_le_bytes());
    }

    #[inline]
    fn rex(&mut self, size: Size, reg: Reg, index: Reg, base: Reg) {
        let bits = u8::from(size == Size::Wide) << 3 | reg >> 3 << 2 | index >> 3 << 1 | base >> 3;
        if bits != 0 {
            self.push(0x40 | bits);
        }
    }

    /// An instruction with a memory operand; `reg` is a register or the opcode's extension.
    #[inline]
    pub fn with_memory(&mut self, size: Size, opcode: &[u8], reg: Reg, memory: Mem) {
        let (index, scale) = memory.index.unwrap_or((RSP, 0));
        if memory.is_in_lane {
            self.push(GS);
        }
        self.rex(size, reg, index, memory.base.unwrap_or(0));
        self.extend(opcode);
        let (field, scaled) = ((reg & 7) << 3, scale << 6 | (index & 7) << 3);
        let Some(base) = memory.base else {
            self.extend(&[field | 4, scaled | 5]);
            return self.extend(&memory.displacement.to_le_bytes());
        };
        let short = i8::try_from(memory.displacement).is_ok();
        let mode = if short { 0x40 } else { 0x80 };
        if memory.index.is_some() || base & 7 == RSP {
            self.extend(&[mode | field | 4, scaled | base & 7]);
        } else {
            self.push(mode | field | base & 7);
        }
        if short {
            self.push(memory.displacement as u8);
        } else {
            self.extend(&memory.displacement.to_le_bytes());
        }
    }

    /// An instruction with two registers, or with an extension and a register.
    #[inline]
    pub fn with_register(&mut self, size: Size, opcode: &[u8], reg: Reg, operand: Reg) {
        self.rex(size, reg, 0, operand);
        self.extend(opcode);
        self.push(0xc0 | (reg & 7) << 3 | operand & 7);
    }

    pub fn load(&mut self, to: Reg, from: Mem) {
        self.with_memory(Size::Wide, &[0x8b], to, from);
    }

    pub fn store(&mut self, to: Mem, from: Reg) {
        self.with_memory(Size::Wide, &[0x89], from, to);
    }

    pub fn store_value(&mut self, size: Size, to: Mem, value: u32) {
        self.with_memory(size, &[0xc7], 0, to);
        self.extend(&value.to_le_bytes());
    }

    pub fn lea(&mut self, to: Reg, from: Mem) {
        self.with_memory(Size::Wide, &[0x8d], to, from);
    }

    pub fn copy(&mut self, to: Reg, from: Reg) {
        self.with_register(Size::Wide, &[0x8b], to, from);
    }

    /// `mov`, which leaves the flags alone.
    pub fn set(&mut self, to: Reg, value: u64) {
        let size = if value >> 32 == 0 { Size::Default } else { Size::Wide };
        self.rex(size, 0, 0, to);
        self.push(0xb8 | to & 7);
        self.extend(&value.to_le_bytes()[..if size == Size::Wide { 8 } else { 4 }]);
    }

    pub fn push_register(&mut self, register: Reg) {
        self.rex(Size::Default, 0, 0, register);
        self.push(0x50 | register & 7);
    }

    pub fn pop_register(&mut self, register: Reg) {
        self.rex(Size::Default, 0, 0, register);
        self.push(0x58 | register & 7);
    }

    pub fn swap_bytes(&mut self, register: Reg) {
        self.rex(Size::Wide, 0, 0, register);
        self.extend(&[0x0f, 0xc8 | register & 7]);
    }

    /// `rorx`, which leaves the flags alone.
    pub fn rotate_right(&mut self, to: Reg, from: Reg, bits: u8) {
        let extensions = !(to >> 3 << 7 | from >> 3 << 5) & 0xe0;
        self.extend(&[0xc4, extensions | 3, 0xfb, 0xf0, 0xc0 | (to & 7) << 3 | from & 7, bits]);
    }

    /// A branch with a 32-bit displacement. Returns where it ends.
    #[inline]
    pub fn branch(&mut self, opcode: &[u8], target: Host) -> Host {
        self.extend(opcode);
        let end = self.here() + 4;
        self.extend(&target.wrapping_sub(end).to_le_bytes());
        end
    }
}
