//! Finds a frame's caller by the call frame information in `.eh_frame`, with no frame pointer.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameOffset, EndianSlice, EvaluationResult,
    LittleEndian, Location, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
    Value, X86_64,
};
use object::{Object, ObjectSection};

use crate::Elf;

/// DWARF's number for each general register, in the order of the instruction encoding.
const DWARF_NUMBERS: [u16; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
const RSP: usize = 4;
const RBP: usize = 5;
/// The registers that a function keeps for its caller.
const PRESERVED: [usize; 6] = [3, RBP, 12, 13, 14, 15];
/// A DWARF expression may loop.
const MOST_OPERATIONS: u32 = 1000;

/// Reads a word of the guest's memory.
pub type ReadWord<'a> = &'a mut dyn FnMut(u64) -> Option<u64>;
type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;

/// The state of one function on a thread's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Where it will go on.
    pub pc: u64,
    /// It has made a call. Otherwise it is the innermost, or a signal has interrupted it.
    pub has_called: bool,
    /// In the order of the instruction encoding; `None` where a callee has lost the value.
    pub registers: [Option<u64>; 16],
}

impl Frame {
    /// An address in the instruction that it is at. A call's next one may be another line's.
    pub fn address(&self) -> u64 {
        self.pc.wrapping_sub(self.has_called.into())
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers[RSP].unwrap_or(0)
    }

    fn register(&self, Register(number): Register) -> Option<u64> {
        match DWARF_NUMBERS.iter().position(|&it| it == number) {
            Some(index) => self.registers[index],
            None => (Register(number) == X86_64::RA).then_some(self.pc),
        }
    }

    /// The caller of a function that has not yet run an instruction.
    pub(crate) fn caller_at_entry(&self, read: ReadWord) -> Option<Self> {
        let (slot, mut registers) = (self.registers[RSP]?, self.registers);
        registers[RSP] = slot.checked_add(8);
        Some(Self { pc: read(slot)?, has_called: true, registers })
    }

    /// The caller of a function that keeps a frame pointer, as Go's and most generated code do.
    pub(crate) fn caller_by_frame_pointer(&self, read: ReadWord) -> Option<Self> {
        let base = self.registers[RBP].filter(|&base| base >= self.stack_pointer())?;
        let mut registers = [None; 16];
        (registers[RSP], registers[RBP]) = (Some(base.checked_add(16)?), read(base));
        Some(Self { pc: read(base + 8)?, has_called: true, registers })
    }
}

/// A file's `.eh_frame`, which stripping leaves in place.
#[derive(Default)]
pub struct UnwindTable {
    bytes: Vec<u8>,
    address: u64,
    /// Each function's code and the offset of its entry, in rising order.
    entries: Vec<(Range<u64>, usize)>,
}

impl UnwindTable {
    pub fn new(elf: &Elf) -> Self {
        let Some(section) = elf.section_by_name(".eh_frame") else { return Self::default() };
        let (bytes, address) = (section.data().unwrap_or(&[]), section.address());
        let bases = BaseAddresses::default().set_eh_frame(address);
        let (table, mut entries) = (EhFrame::new(bytes, LittleEndian), Vec::new());
        let mut all = table.entries(&bases);
        while let Ok(Some(entry)) = all.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(function) = partial.parse(EhFrame::cie_from_offset)
            {
                let start = function.initial_address();
                entries.push((start..start.saturating_add(function.len()), function.offset()));
            }
        }
        entries.sort_by_key(|(code, _)| code.start);
        Self { bytes: bytes.into(), address, entries }
    }

    pub fn functions(&self) -> impl Iterator<Item = Range<u64>> {
        self.entries.iter().map(|(code, _)| code.clone())
    }

    /// The offset of the entry for an address as linked.
    pub fn entry_at(&self, linked: u64) -> Option<usize> {
        let after = self.entries.partition_point(|(code, _)| code.start <= linked);
        self.entries[..after].last().filter(|(code, _)| code.contains(&linked)).map(|it| it.1)
    }

    /// The caller of a frame whose address is `linked`. `None` for the outermost frame too.
    pub fn caller(&self, linked: u64, frame: &Frame, read: ReadWord) -> Option<Frame> {
        let table = EhFrame::new(&self.bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.address);
        let offset = EhFrameOffset(self.entry_at(linked)?);
        let entry = table.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&table, &bases, &mut context, linked).ok()?;
        let mut rules = Rules { table: &table, encoding: entry.cie().encoding(), frame, read };
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                frame.register(register)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => rules.evaluate(expression, None)?,
        };
        let registers = std::array::from_fn(|index| {
            let register = Register(DWARF_NUMBERS[index]);
            match row.register(register) {
                Some(rule) => rules.apply(rule, register, cfa),
                None if index == RSP => Some(cfa),
                None => frame.registers[index].filter(|_| PRESERVED.contains(&index)),
            }
        });
        let pc = rules.apply(row.register(X86_64::RA)?, X86_64::RA, cfa)?;
        Some(Frame { pc, has_called: !entry.is_signal_trampoline(), registers })
    }
}

/// Applies a row's rules to one frame.
struct Rules<'a> {
    table: &'a Section<'a>,
    encoding: gimli::Encoding,
    frame: &'a Frame,
    read: ReadWord<'a>,
}

impl Rules<'_> {
    fn apply(&mut self, rule: RegisterRule<usize>, register: Register, cfa: u64) -> Option<u64> {
        match rule {
            RegisterRule::SameValue => self.frame.register(register),
            RegisterRule::Register(other) => self.frame.register(other),
            RegisterRule::Offset(offset) => (self.read)(cfa.wrapping_add_signed(offset)),
            RegisterRule::ValOffset(offset) => Some(cfa.wrapping_add_signed(offset)),
            RegisterRule::Expression(address) => {
                let address = self.evaluate(address, Some(cfa))?;
                (self.read)(address)
            }
            RegisterRule::ValExpression(value) => self.evaluate(value, Some(cfa)),
            _ => None,
        }
    }

    fn evaluate(&mut self, expression: UnwindExpression<usize>, cfa: Option<u64>) -> Option<u64> {
        let mut evaluation = expression.get(self.table).ok()?.evaluation(self.encoding);
        evaluation.set_max_iterations(MOST_OPERATIONS);
        cfa.into_iter().for_each(|cfa| evaluation.set_initial_value(cfa));
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic((self.read)(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.frame.register(register)?))
                }
                _ => return None,
            };
        }
        match evaluation.result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}
