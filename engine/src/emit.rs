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

/// What a SIB byte has in place of a missing base, with a bit that no register has, and of a missing index.
const NO_BASE: Reg = 16 | 5;
const NO_INDEX: Reg = RSP;

/// A memory operand. It is small enough to be passed in a register.
#[derive(Clone, Copy)]
pub(crate) struct Mem {
    base: Reg,
    index: Reg,
    scale_log: u8,
    /// It lies in the area of the lane that runs the code, which GS points to.
    is_in_lane: bool,
    pub displacement: i32,
}

impl Default for Mem {
    fn default() -> Self {
        Self::at(0)
    }
}

impl Mem {
    pub fn at(address: Host) -> Self {
        let displacement = address as i32;
        Self { base: NO_BASE, index: NO_INDEX, scale_log: 0, is_in_lane: false, displacement }
    }

    /// Any of the forms. The index comes with the logarithm of its scale.
    pub fn new(base: Option<Reg>, index: Option<(Reg, u8)>, displacement: i32) -> Self {
        let (index, scale_log) = index.unwrap_or((NO_INDEX, 0));
        Self { base: base.unwrap_or(NO_BASE), index, scale_log, is_in_lane: false, displacement }
    }

    pub fn in_lane(part: u64) -> Self {
        Self { displacement: lane::displacement(part), is_in_lane: true, ..Self::at(0) }
    }

    pub fn based(base: Reg, displacement: i32) -> Self {
        Self { base, displacement, ..Self::at(0) }
    }

    pub fn with_base(self, base: Reg) -> Self {
        Self { base, ..self }
    }

    pub fn offset(self, bytes: usize) -> Self {
        Self { displacement: self.displacement + bytes as i32, ..self }
    }

    pub fn plus(self, index: Reg, scale_log: u8) -> Self {
        Self { index, scale_log, ..self }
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

    /// Appends the lowest `length` bytes of a word.
    #[inline(always)]
    fn put(&mut self, length: usize, word: u64) {
        self.extend_with_first(length, &word.to_le_bytes());
    }

    /// An opcode and the `length` bytes that follow it, after a REX prefix if the operands need one.
    #[inline(always)]
    fn encode(&mut self, size: Size, operands: [Reg; 3], opcode: &[u8], length: usize, rest: u64) {
        let [reg, index, base] = operands.map(|it| it >> 3 & 1);
        let bits = u8::from(size == Size::Wide) << 3 | reg << 2 | index << 1 | base;
        let word = opcode.iter().rfold(rest, |word, &byte| word << 8 | u64::from(byte));
        let word = if bits == 0 { word } else { word << 8 | u64::from(0x40 | bits) };
        self.put(usize::from(bits != 0) + opcode.len() + length, word);
    }

    /// An instruction with a memory operand; `reg` is a register or the opcode's extension.
    #[inline]
    pub fn with_memory(&mut self, size: Size, opcode: &[u8], reg: Reg, memory: Mem) {
        let Mem { base, index, scale_log, is_in_lane, displacement } = memory;
        if is_in_lane {
            self.push(GS);
        }
        let (mode, displacement_bytes) = match i8::try_from(displacement) {
            _ if base == NO_BASE => (0, 4),
            Ok(_) => (0x40, 1),
            Err(_) => (0x80, 4),
        };
        let has_sib = (base == NO_BASE) | (index != NO_INDEX) | (base & 7 == RSP);
        let modrm = mode | (reg & 7) << 3 | if has_sib { 4 } else { base & 7 };
        let rest = u16::from_le_bytes([modrm, scale_log << 6 | (index & 7) << 3 | base & 7]);
        self.encode(size, [reg, index, base], opcode, 1 + usize::from(has_sib), rest.into());
        self.put(displacement_bytes, displacement as u64);
    }

    /// An instruction with two registers, or with an extension and a register.
    #[inline]
    pub fn with_register(&mut self, size: Size, opcode: &[u8], reg: Reg, operand: Reg) {
        let modrm = 0xc0 | (reg & 7) << 3 | operand & 7;
        self.encode(size, [reg, 0, operand], opcode, 1, modrm.into());
    }

    /// An instruction whose opcode ends with its register.
    #[inline]
    fn with_opcode_register(&mut self, size: Size, escape: &[u8], opcode: u8, register: Reg) {
        self.encode(size, [0, 0, register], escape, 1, (opcode | register & 7).into());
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
        self.with_opcode_register(size, &[], 0xb8, to);
        self.put(if size == Size::Wide { 8 } else { 4 }, value);
    }

    pub fn push_register(&mut self, register: Reg) {
        self.with_opcode_register(Size::Default, &[], 0x50, register);
    }

    pub fn pop_register(&mut self, register: Reg) {
        self.with_opcode_register(Size::Default, &[], 0x58, register);
    }

    pub fn swap_bytes(&mut self, register: Reg) {
        self.with_opcode_register(Size::Wide, &[0x0f], 0xc8, register);
    }

    /// `rorx`, which leaves the flags alone.
    pub fn rotate_right(&mut self, to: Reg, from: Reg, bits: u8) {
        let extensions = !(to >> 3 << 7 | from >> 3 << 5) & 0xe0;
        self.extend(&[0xc4, extensions | 3, 0xfb, 0xf0, 0xc0 | (to & 7) << 3 | from & 7, bits]);
    }

    /// A branch with a 32-bit displacement. Returns where it ends.
    #[inline]
    pub fn branch(&mut self, opcode: &[u8], target: Host) -> Host {
        let end = self.here() + opcode.len() as Host + 4;
        self.encode(Size::Default, [0; 3], opcode, 4, target.wrapping_sub(end).into());
        end
    }
}
