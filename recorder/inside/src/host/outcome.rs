//! What became of a system call that we made for the guest.

use pinball_engine::sys::{self, Errno};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The value for `rax`.
    Returned(i64),
    /// A signal came first. The guest still stands at the instruction.
    NotStarted,
    /// A signal interrupted the call, which runs again after the handler.
    Restarted,
    /// The call replaced the guest's registers, and its handler has logged that.
    Replaced,
}

impl Outcome {
    pub const ZERO: Self = Self::Returned(0);

    pub fn of(value: u64) -> Self {
        Self::Returned(value as i64)
    }

    pub fn error(errno: Errno) -> Self {
        Self::Returned(sys::join(Err(errno)))
    }

    /// The result, if the call succeeded.
    pub fn value(self) -> Option<u64> {
        if let Self::Returned(result) = self { sys::split(result).ok() } else { None }
    }

    pub fn is(self, errno: Errno) -> bool {
        self == Self::error(errno)
    }
}
