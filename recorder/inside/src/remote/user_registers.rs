//! A thread's registers as a tracer sees them: the kernel's `user_regs_struct`.
//!
//! The kernel stops a thread inside a system call, past the instruction. A guest of ours stands
//! before the instruction until the call is over, so the two views are converted here.

use pinball_engine::sys::{self, Errno};
use pinball_guest::Registers;
use pinball_guest::registers::{RAX, flags};

const SYSCALL_LENGTH: u64 = 2;
/// The kernel's codes for a call that goes on: if its handler has `SA_RESTART`, in any case, if no
/// handler runs, and the last with its own deadline.
pub const RESTARTS: [i64; 4] = [-512, -513, -514, -516];

/// The place of each word of [`Registers`].
const PLACES: [usize; 20] = [10, 11, 12, 5, 19, 4, 13, 14, 9, 8, 7, 6, 3, 2, 1, 0, 16, 18, 21, 22];
const RESULT: usize = PLACES[RAX];
const NUMBER: usize = 15;
const CODE_SEGMENT: usize = 17;
const STACK_SEGMENT: usize = 20;
const NO_CALL: u64 = u64::MAX;

/// Where a stopped thread is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    BetweenCalls,
    /// It is about to make a call.
    Entering,
    /// The call with this number has returned.
    Returned(u64),
    /// It is to make a call again, for one of [`RESTARTS`].
    Interrupted(i64),
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct UserRegisters(pub [u64; 27]);

impl UserRegisters {
    pub fn show(mut registers: Registers, position: Position) -> Self {
        let (number, result) = match position {
            Position::BetweenCalls => (NO_CALL, None),
            Position::Returned(number) => (number, None),
            Position::Entering => (registers.general[RAX], Some(sys::join(Err(Errno::ENOSYS)))),
            Position::Interrupted(code) => (registers.general[RAX], Some(code)),
        };
        if let Some(result) = result {
            registers.pass_syscall(registers.rflags);
            registers.general[RAX] = result as u64;
        }
        let mut words = [0; 27];
        PLACES.into_iter().zip(registers.to_words()).for_each(|(at, word)| words[at] = word);
        (words[NUMBER], words[CODE_SEGMENT], words[STACK_SEGMENT]) = (number, 0x33, 0x2b);
        Self(words)
    }

    pub fn number(&self) -> u64 {
        self.0[NUMBER]
    }

    pub fn result(&self) -> i64 {
        self.0[RESULT] as i64
    }

    pub fn registers(&self) -> Registers {
        let registers = Registers::from_words(PLACES.map(|at| self.0[at]));
        Registers { rflags: registers.rflags & flags::WRITABLE | flags::ALWAYS, ..registers }
    }

    /// The registers that the thread goes on with, and whether it then stands before its call.
    pub fn resume(&self, position: Position) -> (Registers, bool) {
        let mut registers = self.registers();
        let is_in_call = self.number() as i32 >= 0
            && (position == Position::Entering || RESTARTS.contains(&self.result()));
        if is_in_call {
            registers.general[RAX] = self.number();
            registers.rip = registers.rip.wrapping_sub(SYSCALL_LENGTH);
        }
        (registers, is_in_call)
    }
}

#[cfg(test)]
mod tests {
    use pinball_guest::registers::{R11, RCX};

    use super::*;

    fn sample() -> Registers {
        Registers {
            rflags: flags::ALWAYS,
            ..Registers::from_words(core::array::from_fn(|at| 100 + at as u64))
        }
    }

    #[test]
    fn a_call_that_is_shown_as_begun_is_still_to_be_made() {
        for position in [Position::Entering, Position::Interrupted(-514)] {
            let shown = UserRegisters::show(sample(), position);
            assert_eq!((shown.number(), shown.registers().rip), (100, sample().rip + 2));
            let mut expected = sample();
            (expected.general[RCX], expected.general[R11]) = (expected.rip + 2, expected.rflags);
            assert_eq!(shown.resume(position), (expected, true));
        }
    }

    #[test]
    fn a_tracer_skips_a_call_by_taking_its_number_away() {
        let mut shown = UserRegisters::show(sample(), Position::Entering);
        (shown.0[NUMBER], shown.0[RESULT]) = (NO_CALL, 7);
        let (registers, is_in_call) = shown.resume(Position::Entering);
        assert_eq!(
            (registers.general[RAX], registers.rip, is_in_call),
            (7, sample().rip + 2, false)
        );
    }
}
