//! Decides where a lane's code tests its rights.
//!
//! A lane loses no right while it runs. So one test covers all later accesses within [`REACH`] bytes, up
//! to the next place where control can come in. To find those, each register is followed as an unknown
//! value plus a constant. Only the low 32 bits matter.

use alloc::vec::Vec;

use iced_x86::{
    Instruction, InstructionInfo, InstructionInfoFactory, MemorySize, Mnemonic, OpAccess, OpKind,
    Register, RflagsBits,
};

use super::item::Item;
use crate::access::{self, Operand, has_fixed_operands};
use crate::cache::Miss;
use crate::classify::{Class, general_number, named_registers, uses_gs};
use crate::emit::{R10, RSP};
use crate::lanes::rights::REACH;

const STATUS_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

/// A test that comes just before an item.
pub(super) struct Check {
    pub item: usize,
    pub operand: Operand,
    pub miss: Miss,
    pub flags_are_dead: bool,
}

/// Whether translated code can test the rights for an instruction. Others run alone, under the lock.
pub(super) fn can_check(instruction: &Instruction) -> bool {
    use MemorySize::{Tile, Xsave, Xsave64};
    has_fixed_operands(instruction)
        && !uses_gs(instruction)
        && !matches!(instruction.memory_size(), Tile | Xsave | Xsave64)
        && instruction.mnemonic() != Mnemonic::Clzero
        && (instruction.segment_prefix() != Register::FS
            || named_registers(instruction) >> R10 & 1 == 0)
}

#[derive(Clone, Copy, Default)]
struct Value {
    unknown: u32,
    offset: i32,
}

/// What the general registers hold, and last what a missing one does.
#[derive(Default)]
struct Values {
    all: [Value; 17],
    unknowns: u32,
}

impl Values {
    fn fresh(&mut self) -> Value {
        self.unknowns += 1;
        Value { unknown: self.unknowns, offset: 0 }
    }

    fn forget_all(&mut self) {
        self.all = core::array::from_fn(|_| self.fresh());
    }

    fn of(&self, register: Register) -> Value {
        self.all[general_number(register).map_or(16, usize::from)]
    }

    /// The value that an instruction gives its first operand, if that is another plus a constant.
    fn result(&self, instruction: &Instruction) -> Option<Value> {
        use Mnemonic::*;
        let target = Some(instruction.op0_register()).filter(|it| it.is_gpr() && it.size() >= 4)?;
        let constant = || instruction.try_immediate(1).ok().map(|it| it as i32);
        let (source, added) = match instruction.mnemonic() {
            Add => (target, constant()?),
            Sub => (target, constant()?.wrapping_neg()),
            Inc => (target, 1),
            Dec => (target, -1),
            Mov | Movsxd if instruction.op1_kind() == OpKind::Register => {
                (instruction.op1_register(), 0)
            }
            Lea if instruction.memory_index() == Register::None => {
                (instruction.memory_base(), instruction.memory_displacement32() as i32)
            }
            _ => return None,
        };
        let Value { unknown, offset } = self.of(source);
        source.is_gpr().then(|| Value { unknown, offset: offset.wrapping_add(added) })
    }

    /// Takes in an instruction, and returns the registers that it may write, as bits.
    fn follow(&mut self, instruction: &Instruction, info: &InstructionInfo) -> u16 {
        use OpAccess::{CondRead, NoMemAccess, Read};
        let (result, stack) = (self.result(instruction), self.all[usize::from(RSP)]);
        let used = info.used_registers().iter();
        let written = used.filter(|it| !matches!(it.access(), Read | CondRead | NoMemAccess));
        let mut bits = 0;
        for number in written.filter_map(|it| general_number(it.register())) {
            (self.all[usize::from(number)], bits) = (self.fresh(), bits | 1 << number);
        }
        let target = general_number(instruction.op0_register());
        if let Some((target, result)) = target.zip(result) {
            self.all[usize::from(target)] = result;
        } else if matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop)
            && target != Some(RSP)
        {
            let offset = stack.offset.wrapping_add(instruction.stack_pointer_increment());
            self.all[usize::from(RSP)] = Value { offset, ..stack };
        }
        bits
    }
}

/// One access of one item.
#[derive(Clone, Copy)]
struct Use {
    item: usize,
    number: u8,
    operand: Operand,
    /// Accesses with the same key lie at known distances from each other.
    key: (u32, u32, u32, Register),
    start: i32,
    writes: bool,
    /// How many transfers come before it.
    transfers: u32,
    is_covered: bool,
}

fn list_uses(items: &mut [Item], factory: &mut InstructionInfoFactory) -> Vec<Use> {
    let (mut uses, mut values, mut transfers) = (Vec::new(), Values::default(), 0);
    values.forget_all();
    for (at, item) in items.iter_mut().enumerate() {
        if item.is_label {
            values.forget_all();
        }
        let info = factory.info(&item.instruction);
        for (operand, number) in info.used_memory().iter().filter_map(access::describe).zip(0..) {
            let (base, index) = (values.of(operand.base), values.of(operand.index));
            let scaled = index.offset.wrapping_mul(operand.scale as i32);
            let segment = if operand.segment == Register::FS { Register::FS } else { Register::DS };
            uses.push(Use {
                item: at,
                number,
                operand,
                key: (base.unknown, index.unknown, operand.scale, segment),
                start: (operand.offset as i32).wrapping_add(base.offset).wrapping_add(scaled),
                // Our return puts the host's address on the stack for a moment.
                writes: operand.writes || item.class == Class::Return,
                transfers,
                is_covered: false,
            });
        }
        item.writes_r10 = values.follow(&item.instruction, info) >> R10 & 1 != 0;
        transfers += u32::from(item.class != Class::Plain);
        if matches!(item.class, Class::Call | Class::IndirectCall) {
            values.forget_all();
        }
    }
    uses
}

/// The flags that an instruction is sure to give a defined value.
fn overwritten_flags(instruction: &Instruction) -> u32 {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Test | And | Or | Xor => STATUS_FLAGS,
        // Their count can be 0.
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd => 0,
        _ if instruction.is_string_instruction() => 0,
        _ => instruction.rflags_modified() & !instruction.rflags_undefined(),
    }
}

/// Whether every status flag is overwritten, from an item on, before it is read or control can leave.
fn are_flags_dead(items: &[Item]) -> bool {
    let mut live = STATUS_FLAGS;
    for Item { instruction, .. } in items.iter().take_while(|it| it.class == Class::Plain) {
        if instruction.rflags_read() & live != 0 {
            return false;
        }
        live &= !overwritten_flags(instruction);
        if live == 0 {
            return true;
        }
    }
    false
}

pub(super) fn place_checks(
    items: &mut [Item],
    factory: &mut InstructionInfoFactory,
    checks: &mut Vec<Check>,
) {
    let mut uses = list_uses(items, factory);
    for at in 0..uses.len() {
        let (first, later) = (uses[at], &mut uses[at + 1..]);
        if first.is_covered {
            continue;
        }
        let span_of = |it: &Use| {
            let start = i64::from(it.start.wrapping_sub(first.start));
            (start, start + it.operand.size as i64)
        };
        let ((mut low, mut high), mut writes) = (span_of(&first), first.writes);
        for other in later.iter_mut().filter(|it| it.key == first.key && !it.is_covered) {
            let (start, end) = span_of(other);
            // A write that may not happen must not take shared data from its readers.
            let is_sure = other.transfers == first.transfers || first.operand.base == Register::RSP;
            if high.max(end) - low.min(start) <= REACH.into()
                && (writes || !other.writes || is_sure)
            {
                (low, high, writes) = (low.min(start), high.max(end), writes || other.writes);
                other.is_covered = true;
            }
        }
        let bits = if writes { Miss::WRITES } else { 0 };
        checks.push(Check {
            item: first.item,
            operand: first.operand,
            miss: Miss { below: -low as u16, operand: first.number, bits },
            flags_are_dead: are_flags_dead(&items[first.item..]),
        });
    }
}
