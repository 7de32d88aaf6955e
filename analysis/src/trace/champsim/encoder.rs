//! Turns one thread's instructions into ChampSim's records.
//!
//! Most of a record is the same on every run of an instruction, and comes from its [`Template`].
//! Three kinds of dependence hang on what ran before, and the [`Encoder`] follows them:
//!
//! - `mul` writes three registers, and a record holds two. A reader of the third is made to read
//!   one of the other two as well, as long as that still comes from the same instruction.
//! - `inc` leaves the carry flag alone. It is made to read the flags only if that flag is used
//!   later, since otherwise every loop counter would wait for the comparison before it.
//! - The x87 registers are a stack, so their names move with each push and pop.

use std::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory};

use super::registers::{Branch, FLAGS, ST0, STATUS_FLAGS, Usage};
use crate::trace::one_thread::{Access, Encode};

const RECORD_BYTES: usize = 64;

const IS_BRANCH: usize = 8;
const TAKEN: usize = 9;
const DESTINATIONS: Range<usize> = 10..12;
const SOURCES: Range<usize> = 12..16;
const STORES: Range<usize> = 16..32;
const LOADS: Range<usize> = 32..64;
/// How many instructions that write only some flags are remembered in a row.
const MOST_PARTIAL_WRITES: usize = 8;

/// The part of a record before its addresses.
type Head = [u8; STORES.start];

/// All that the records of one instruction have in common.
#[derive(Clone, Debug)]
pub struct Template {
    head: Head,
    /// The registers that it writes and that do not fit.
    overflow: Box<[u8]>,
    flags_read: u32,
    flags_written: u32,
    /// For an x87 instruction: what it adds to the top of the stack.
    x87_increment: Option<i32>,
    /// Where a conditional branch goes if it is taken.
    condition_target: Option<u64>,
    /// For a `rep` string instruction.
    accesses_per_repetition: Option<usize>,
}

impl Template {
    /// `instruction` must have been decoded at its own address.
    pub fn new(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let (info, branch) = (factory.info(instruction), Branch::of(instruction));
        let Usage { sources, destinations } = Usage::of(instruction, info);
        let mut head = [0; STORES.start];
        head[..8].copy_from_slice(&instruction.ip().to_le_bytes());
        head[IS_BRANCH] = branch.is_some().into();
        head[TAKEN] = branch.is_some_and(|branch| branch != Branch::Conditional).into();
        head[SOURCES].iter_mut().zip(&sources).for_each(|(slot, &it)| *slot = it);
        head[DESTINATIONS].iter_mut().zip(&destinations).for_each(|(slot, &it)| *slot = it);
        let flags = |used: &[u8], bits| if used.contains(&FLAGS) { bits & STATUS_FLAGS } else { 0 };
        let increment = instruction.fpu_stack_increment_info().increment();
        let is_x87 = increment != 0 || sources.iter().chain(&destinations).any(is_on_x87_stack);
        let has_repeat_prefix = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        Self {
            head,
            overflow: destinations.iter().skip(DESTINATIONS.len()).copied().collect(),
            flags_read: flags(&sources, instruction.rflags_read()),
            flags_written: flags(&destinations, instruction.rflags_modified()),
            x87_increment: is_x87.then_some(increment),
            condition_target: (branch == Some(Branch::Conditional))
                .then(|| instruction.near_branch_target())
                .filter(|&target| target != instruction.next_ip()),
            accesses_per_repetition: (instruction.is_string_instruction() && has_repeat_prefix)
                .then(|| info.used_memory().len().max(1)),
        }
    }
}

fn is_on_x87_stack(register: &u8) -> bool {
    (ST0..ST0 + 8).contains(register)
}

/// A register that its last writer's record does not name.
struct Overflow {
    register: u8,
    /// Those that it does name, or 0 once they have been written again.
    substitutes: [u8; 2],
}

/// The state of one thread's trace.
#[derive(Default)]
pub struct Encoder {
    records: u64,
    overflows: Vec<Overflow>,
    /// The records since the last one that wrote all flags, each with those that it left alone.
    partial_writes: Vec<(u64, u32)>,
    x87_top: i32,
}

impl Encode for Encoder {
    type Template = Template;

    fn template(
        &mut self,
        instruction: &Instruction,
        _: &[u8],
        factory: &mut InstructionInfoFactory,
        _: &mut Vec<u8>,
    ) -> Template {
        Template::new(instruction, factory)
    }

    fn records(&self) -> u64 {
        self.records
    }

    /// Accesses beyond a record's four loads and two stores are dropped. The last records in `out`
    /// must be this encoder's, since it may amend them.
    #[inline]
    fn append(&mut self, it: &Template, accesses: &[Access], next_ip: u64, out: &mut Vec<u8>) {
        match it.accesses_per_repetition {
            Some(each) if !accesses.is_empty() => {
                accesses.chunks(each).for_each(|own| self.record(it, own, next_ip, out));
            }
            _ => self.record(it, accesses, next_ip, out),
        }
    }
}

impl Encoder {
    #[inline]
    fn record(&mut self, it: &Template, accesses: &[Access], next_ip: u64, out: &mut Vec<u8>) {
        let mut head = it.head;
        head[TAKEN] |= u8::from(it.condition_target == Some(next_ip));
        if let Some(increment) = it.x87_increment {
            self.follow_x87_stack(&mut head, increment);
        }
        if !self.overflows.is_empty() || !it.overflow.is_empty() {
            self.follow_overflows(&mut head, &it.overflow);
        }
        self.follow_flags(it, out);
        let mut record = [0; RECORD_BYTES];
        record[..STORES.start].copy_from_slice(&head);
        let (mut stores, mut loads) = (STORES, LOADS);
        for access in accesses {
            let free = if access.is_write { &mut stores } else { &mut loads };
            if free.start < free.end {
                record[free.start..][..8].copy_from_slice(&access.address.to_le_bytes());
                free.start += 8;
            }
        }
        out.extend_from_slice(&record);
        self.records += 1;
    }

    fn follow_x87_stack(&mut self, head: &mut Head, increment: i32) {
        let named = head[DESTINATIONS.start..SOURCES.end].iter_mut();
        for register in named.filter(|register| is_on_x87_stack(register)) {
            *register = ST0 + (*register - ST0 + self.x87_top as u8) % 8;
        }
        self.x87_top = (self.x87_top + increment).rem_euclid(8);
    }

    fn follow_overflows(&mut self, head: &mut Head, own: &[u8]) {
        let named = [head[DESTINATIONS.start], head[DESTINATIONS.start + 1]];
        self.overflows.retain_mut(|Overflow { register, substitutes }| {
            let sources = &mut head[SOURCES];
            if let Some(at) = sources.iter().position(|source| source == register) {
                let substitute = substitutes[0].max(substitutes[1]);
                if !add_source(sources, substitute) {
                    sources[at] = substitute;
                }
            }
            substitutes.iter_mut().filter(|it| named.contains(it)).for_each(|it| *it = 0);
            *substitutes != [0, 0] && !named.contains(register) && !own.contains(register)
        });
        let own = own.iter().filter(|register| !is_on_x87_stack(register));
        self.overflows.extend(own.map(|&register| Overflow { register, substitutes: named }));
    }

    #[inline]
    fn follow_flags(&mut self, it: &Template, out: &mut [u8]) {
        let mut wanted = it.flags_read;
        for &(record, untouched) in self.partial_writes.iter().rev() {
            wanted &= untouched;
            let distance = (self.records - record) as usize * RECORD_BYTES;
            let Some(start) = out.len().checked_sub(distance).filter(|_| wanted != 0) else {
                break;
            };
            add_source(&mut out[start..][SOURCES], FLAGS);
        }
        if it.flags_written == STATUS_FLAGS {
            self.partial_writes.clear();
        } else if it.flags_written != 0 {
            if self.partial_writes.len() == MOST_PARTIAL_WRITES {
                self.partial_writes.remove(0);
            }
            self.partial_writes.push((self.records, STATUS_FLAGS & !it.flags_written));
        }
    }
}

/// Returns `false` if there is no room for it.
fn add_source(sources: &mut [u8], register: u8) -> bool {
    let slot = sources.iter_mut().find(|slot| **slot == register || **slot == 0);
    slot.map(|slot| *slot = register).is_some()
}
