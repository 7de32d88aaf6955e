//! What the handler of a system call answers.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;

use pinball_engine::sys::Errno;

use crate::host::outcome::Outcome;

pub type Reply = Result<Outcome, Failure>;

/// An error that we found, before or in place of the kernel.
pub enum Failure {
    /// The kernel would have given it too.
    Errno(Errno),
    /// The call might have worked, but cannot be recorded. It has had no effect.
    Denied(Box<Denial>),
}

pub struct Denial {
    pub what: String,
    pub errno: Errno,
    why: &'static str,
}

impl Denial {
    pub fn to_note(&self) -> String {
        format!("{} ({}): {}", self.what, self.errno.name().unwrap_or("an error"), self.why)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

#[cold]
pub fn deny<T>(what: &str, errno: Errno, why: &'static str) -> Result<T, Failure> {
    Err(Failure::Denied(Box::new(Denial { what: what.into(), errno, why })))
}

/// The reply of a call that we emulate, and that returns 0 if it succeeds.
#[inline]
pub fn zero_or_error(result: Result<(), Errno>) -> Reply {
    Ok(result.map(|()| Outcome::ZERO)?)
}
