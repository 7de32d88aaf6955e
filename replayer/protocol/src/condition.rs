//! The conditions of breakpoints, which the sandbox evaluates, so that a miss wakes nobody.
//!
//! They are gdb's *agent expressions*: bytecode for a stack machine, with big-endian operands.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_format::event::Registers;
use pinball_guest::GuestAddr;
use serde::{Deserialize, Serialize};

/// gdb's order of the general registers, `rip` and the flags, as indices into ours.
pub const GDB_REGISTERS: [usize; 18] =
    [0, 3, 1, 2, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17];

const MOST_STEPS: usize = 4096;
const STACK_WORDS: usize = 64;

const ADD: u8 = 0x02;
const SUB: u8 = 0x03;
const MUL: u8 = 0x04;
const DIV_SIGNED: u8 = 0x05;
const DIV_UNSIGNED: u8 = 0x06;
const REM_SIGNED: u8 = 0x07;
const REM_UNSIGNED: u8 = 0x08;
const LSH: u8 = 0x09;
const RSH_SIGNED: u8 = 0x0a;
const RSH_UNSIGNED: u8 = 0x0b;
const LOG_NOT: u8 = 0x0e;
const BIT_AND: u8 = 0x0f;
const BIT_OR: u8 = 0x10;
const BIT_XOR: u8 = 0x11;
const BIT_NOT: u8 = 0x12;
const EQUAL: u8 = 0x13;
const LESS_SIGNED: u8 = 0x14;
const LESS_UNSIGNED: u8 = 0x15;
const EXT: u8 = 0x16;
const REF8: u8 = 0x17;
const REF64: u8 = 0x1a;
const IF_GOTO: u8 = 0x20;
const GOTO: u8 = 0x21;
const CONST8: u8 = 0x22;
const CONST64: u8 = 0x25;
const REG: u8 = 0x26;
const END: u8 = 0x27;
const DUP: u8 = 0x28;
const POP: u8 = 0x29;
const ZERO_EXT: u8 = 0x2a;
const SWAP: u8 = 0x2b;
const PICK: u8 = 0x32;
const ROT: u8 = 0x33;

/// An agent expression.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition(pub Vec<u8>);

impl Condition {
    /// Holds while a general register's value is in a range.
    pub fn register_within(register: usize, range: Range<u64>) -> Self {
        let number = GDB_REGISTERS.iter().position(|&it| it == register).unwrap_or(0) as u8;
        let [start, length] =
            [range.start, range.end.saturating_sub(range.start)].map(u64::to_be_bytes);
        Self(
            [
                &[REG, 0, number, CONST64][..],
                &start,
                &[SUB, CONST64],
                &length,
                &[LESS_UNSIGNED, END],
            ]
            .concat(),
        )
    }

    /// False only if it is known to be 0. The debugger decides about one that cannot be evaluated here.
    /// `read` fills a buffer from the guest's memory, and says whether it could.
    pub fn may_hold(
        &self,
        registers: &Registers,
        read: impl Fn(GuestAddr, &mut [u8]) -> bool,
    ) -> bool {
        self.evaluate(registers, read) != Some(0)
    }

    fn evaluate(
        &self,
        registers: &Registers,
        read: impl Fn(GuestAddr, &mut [u8]) -> bool,
    ) -> Option<u64> {
        let (mut code, mut stack) = (&self.0[..], Stack { words: [0; STACK_WORDS], depth: 0 });
        for _ in 0..MOST_STEPS {
            let opcode = *code.split_off_first()?;
            let mut operand = |length: usize| {
                Some(
                    code.split_off(..length)?
                        .iter()
                        .fold(0, |value, &byte| value << 8 | u64::from(byte)),
                )
            };
            let result = match opcode {
                END => return stack.pop(),
                CONST8..=CONST64 => operand(1 << (opcode - CONST8))?,
                REG => registers.0[*GDB_REGISTERS.get(operand(2)? as usize)?],
                REF8..=REF64 => {
                    let (address, mut bytes) = (GuestAddr(stack.pop()?), [0; 8]);
                    read(address, &mut bytes[..1 << (opcode - REF8)])
                        .then(|| u64::from_le_bytes(bytes))?
                }
                EXT | ZERO_EXT => {
                    let (unused, value) = (64 - operand(1)?.clamp(1, 64), stack.pop()?);
                    if opcode == EXT {
                        ((value as i64) << unused >> unused) as u64
                    } else {
                        value << unused >> unused
                    }
                }
                LOG_NOT => (stack.pop()? == 0).into(),
                BIT_NOT => !stack.pop()?,
                DUP => stack.top(1)?[0],
                PICK => stack.top(operand(1)? as usize + 1)?[0],
                GOTO | IF_GOTO => {
                    let target = operand(2)?;
                    if opcode == GOTO || stack.pop()? != 0 {
                        code = self.0.get(target as usize..)?;
                    }
                    continue;
                }
                POP => {
                    stack.pop()?;
                    continue;
                }
                SWAP | ROT => {
                    stack.top(if opcode == SWAP { 2 } else { 3 })?.rotate_right(1);
                    continue;
                }
                _ => {
                    let right = stack.pop()?;
                    combine(opcode, stack.pop()?, right)?
                }
            };
            stack.push(result)?;
        }
        None
    }
}

fn combine(opcode: u8, left: u64, right: u64) -> Option<u64> {
    let (signed_left, signed_right, shift) = (left as i64, right as i64, u32::try_from(right).ok());
    Some(match opcode {
        ADD => left.wrapping_add(right),
        SUB => left.wrapping_sub(right),
        MUL => left.wrapping_mul(right),
        DIV_SIGNED => signed_left.checked_div(signed_right)? as u64,
        DIV_UNSIGNED => left.checked_div(right)?,
        REM_SIGNED => signed_left.checked_rem(signed_right)? as u64,
        REM_UNSIGNED => left.checked_rem(right)?,
        LSH => left.checked_shl(shift?)?,
        RSH_SIGNED => signed_left.checked_shr(shift?)? as u64,
        RSH_UNSIGNED => left.checked_shr(shift?)?,
        BIT_AND => left & right,
        BIT_OR => left | right,
        BIT_XOR => left ^ right,
        EQUAL => (left == right).into(),
        LESS_SIGNED => (signed_left < signed_right).into(),
        LESS_UNSIGNED => (left < right).into(),
        _ => return None,
    })
}

struct Stack {
    words: [u64; STACK_WORDS],
    depth: usize,
}

impl Stack {
    fn push(&mut self, word: u64) -> Option<()> {
        *self.words.get_mut(self.depth)? = word;
        self.depth += 1;
        Some(())
    }

    fn pop(&mut self) -> Option<u64> {
        self.depth = self.depth.checked_sub(1)?;
        Some(self.words[self.depth])
    }

    /// The uppermost words, the top last.
    fn top(&mut self, count: usize) -> Option<&mut [u64]> {
        self.words.get_mut(self.depth.checked_sub(count)?..self.depth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(code: &[u8]) -> Option<u64> {
        let mut registers = Registers::default();
        registers.0[3] = 0x1000;
        let read = |at: GuestAddr, bytes: &mut [u8]| {
            bytes.fill(0xfe);
            at.0 == 0x1000
        };
        Condition(code.into()).evaluate(&registers, read)
    }

    #[test]
    fn an_expression_reads_registers_and_memory_and_branches() {
        // `*(char *)$rbx`, with its sign.
        assert_eq!(value(&[REG, 0, 1, REF8, EXT, 8, END]), Some(-2i64 as u64));
        assert_eq!(value(&[CONST8, 7, CONST8, 2, SWAP, SUB, END]), Some(-5i64 as u64));
        assert_eq!(value(&[CONST8, 1, CONST8, 2, CONST8, 3, ROT, POP, POP, END]), Some(3));
        assert_eq!(value(&[CONST8, 1, IF_GOTO, 0, 8, CONST8, 5, END, CONST8, 6, END]), Some(6));
    }

    #[test]
    fn what_cannot_be_evaluated_is_left_to_the_debugger() {
        let unmapped = [CONST8, 0, REF8, END];
        let by_zero = [CONST8, 1, CONST8, 0, DIV_SIGNED, END];
        for code in [&unmapped[..], &by_zero, &[GOTO, 0, 0], &[REG, 0, 40, END], &[ADD], &[]] {
            assert_eq!(value(code), None, "{code:x?}");
        }
    }
}
