//! Where a move through a replay is to stop, and why it did.

use std::collections::{BTreeMap, BTreeSet};

use pinball_guest::GuestAddr;
use pinball_protocol::condition::Condition;

use super::timeline::Child;
use crate::{Error, Session, Watchpoint};

/// Instructions between two calls of [`Client::is_interrupted`](crate::Client).
pub(crate) const SLICE: u64 = 1 << 25;

/// Where a debugger wants to stop.
#[derive(Clone, Default, PartialEq)]
pub struct Traps {
    /// Before these instructions.
    pub breakpoints: Vec<GuestAddr>,
    /// A breakpoint that is listed here stops only if one of its conditions may hold.
    pub conditions: BTreeMap<GuestAddr, Vec<Condition>>,
    /// Going forwards, after an access to these; going backwards, before it.
    pub watchpoints: Vec<Watchpoint>,
    /// At these system calls; at all of them if the set is empty.
    pub syscalls: Option<BTreeSet<u64>>,
    /// At every signal but these.
    pub passed_signals: BTreeSet<u8>,
    /// Going forwards, at the birth of each child process.
    pub children: bool,
}

impl Traps {
    pub(crate) fn arm(&self, session: &mut Session) -> Result<(), Error> {
        session.set_breakpoints(self.breakpoints.clone(), 0)?;
        session.set_conditions(self.conditions.clone().into_iter().collect())?;
        session.set_watchpoints(self.watchpoints.clone())
    }

    pub(super) fn catches(&self, syscall: u64) -> bool {
        self.syscalls.as_ref().is_some_and(|caught| caught.is_empty() || caught.contains(&syscall))
    }

    /// Whether only a replay can find them.
    pub(super) fn need_scan(&self) -> bool {
        !self.breakpoints.is_empty() || !self.watchpoints.is_empty() || self.syscalls.is_some()
    }
}

/// Why a move has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The step or the seek is done.
    Arrived,
    /// The thread stands at a breakpoint.
    Breakpoint,
    /// The thread has used this watched address or, going backwards, is about to.
    Watch(GuestAddr),
    /// This signal reaches the thread.
    Signal(u8),
    /// The thread stands at this system call.
    SyscallEntry(u64),
    /// This system call has returned.
    SyscallReturn(u64),
    /// The thread is starting a process.
    Child(Child),
    /// Code has been mapped.
    Code,
    /// The client asked.
    Interrupted,
    /// The program begins here.
    Start,
    /// The program ends here.
    End,
}
