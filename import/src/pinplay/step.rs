//! What a thread's logs say happens at one of its instructions.

use std::rc::Rc;

use pinball_format::event::Assignment;
use pinball_format::{Code, Problem};
use pinball_guest::registers::{self, RAX};

use super::lines::Lines;

/// As the register of an [`Assignment`].
pub const RIP: u8 = registers::RIP as u8;
/// The most records that all threads may have together.
pub const MAX_STEPS: usize = 1 << 24;

/// What happens at an instruction. At one instruction, the order is that of the variants.
pub enum Action {
    /// It waits until another thread has completed so many instructions.
    Wait {
        thread: usize,
        count: u64,
    },
    /// The low bytes of a value are written just before it.
    Inject {
        address: u64,
        value: u64,
        size: u8,
    },
    Rdtsc(Rc<[Assignment]>),
    Syscall {
        results: Rc<[Assignment]>,
        clones: bool,
    },
    /// It is the system call, at this address, that never returns.
    Exit {
        address: u64,
    },
}

pub struct Step {
    /// Which of the thread's instructions, from 1.
    pub instruction: u64,
    pub action: Action,
}

pub struct Steps {
    pub list: Vec<Step>,
    /// How many more records this thread may have.
    pub room: usize,
}

impl Steps {
    pub fn push(&mut self, lines: &Lines, instruction: u64, action: Action) -> Result<(), Problem> {
        if self.list.len() >= self.room {
            let what = format!("passes the limit of {MAX_STEPS} records");
            return Err(lines.fault(Code::OverLimit, what));
        }
        if instruction == 0 {
            return Err(lines.not("a record for an instruction from 1 on"));
        }
        self.list.push(Step { instruction, action });
        Ok(())
    }
}

/// `rax` after a call.
pub fn result_of(results: &[Assignment]) -> Option<i64> {
    results
        .iter()
        .find(|result| usize::from(result.register) == RAX)
        .map(|result| result.value as i64)
}
