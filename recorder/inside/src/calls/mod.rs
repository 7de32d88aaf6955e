//! Makes the guest's system calls, and logs their effects.

mod buffers;
pub mod clock;
pub mod control;
pub mod futex;
mod inputs;
pub mod ioctl;
pub mod memory;
pub mod message;
pub mod output;

use alloc::format;
use alloc::vec::Vec;

use linux_raw_sys::general::{FUTEX_PRIVATE_FLAG, PATH_MAX};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{self, Kind, Syscall, Topic};
use pinball_guest::registers::RAX;

use crate::descriptors::Target;
use crate::table::{self, Blocks, Row};
use crate::task::Task;

/// Stands in for a number that has no row.
static UNKNOWN: Row = table::row(Sysno::restart_syscall, 0);

pub struct Call {
    pub number: u64,
    pub row: &'static Row,
    pub arguments: [u64; 6],
    /// The row's path; empty if it has none, or it cannot be read.
    pub path: Vec<u8>,
}

impl Call {
    /// False for the frequent calls by which a guest cannot learn what another process has done.
    #[inline]
    fn can_bring_news(&self) -> bool {
        match self.row.number {
            Sysno::clock_gettime | Sysno::sched_yield | Sysno::rt_sigprocmask => false,
            Sysno::futex => self.arguments[1] as u32 & FUTEX_PRIVATE_FLAG == 0,
            _ => true,
        }
    }

    /// The arguments, with 0 for the registers that the call does not use.
    pub fn known_arguments(&self) -> [u64; 6] {
        core::array::from_fn(|at| if at < self.row.arity.into() { self.arguments[at] } else { 0 })
    }
}

/// What became of a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Returned(i64),
    /// A signal came first. The guest still stands at the instruction.
    NotStarted,
    /// A signal interrupted it, and it runs again after the handler.
    Restarted,
    /// The handler has logged everything.
    Logged,
}

impl Outcome {
    pub const ZERO: Self = Self::Returned(0);

    /// The result, if the call succeeded.
    pub fn value(self) -> Option<u64> {
        if let Self::Returned(result) = self { sys::split(result).ok() } else { None }
    }

    pub fn is(self, errno: Errno) -> bool {
        self == Self::Returned(sys::join(Err(errno)))
    }
}

/// An error is the call's result, found by us.
pub type Reply = sys::Result<Outcome>;

impl Task {
    pub fn system_call(&mut self) -> Outcome {
        let recorder = &mut *self.recorder;
        recorder.log.at_call = true;
        recorder.schedule.note_call();
        let (number, arguments) = (
            recorder.machine.cpu.registers.general[RAX],
            recorder.machine.cpu.registers.syscall_arguments(),
        );
        let found = table::find(number);
        let row = found.unwrap_or(&UNKNOWN);
        let path = row.path.and_then(|at| {
            recorder.string(arguments[usize::from(at)], PATH_MAX as usize, Errno::ENAMETOOLONG).ok()
        });
        let call = Call { number, row, arguments, path: path.unwrap_or_default() };
        let make = |task: &mut Self| {
            let reply = task.dispatch(&call, found.is_some());
            reply.unwrap_or_else(|errno| Outcome::Returned(sys::join(Err(errno))))
        };
        let outcome =
            if self.recorder.is_visiting() { self.attend(&call, make) } else { make(self) };
        self.input_copies.clear();
        self.finish(&call, outcome);
        self.recorder.space.shared_code.is_doubted |= call.can_bring_news();
        // A guest that polls a file between sleeps has few ticks.
        if matches!(
            row.number,
            Sysno::nanosleep | Sysno::clock_nanosleep | Sysno::poll | Sysno::pselect6
        ) {
            self.recorder.look_for_changed_files();
        }
        outcome
    }

    #[inline]
    fn dispatch(&mut self, call: &Call, is_known: bool) -> Reply {
        let Call { number, row, arguments, .. } = *call;
        match row.denial {
            _ if !is_known => self.deny(
                &format!("system call {}", number as i64),
                Errno::ENOSYS,
                "it is not known",
            ),
            Some((errno, why)) => self.deny(row.number.name(), errno, why),
            None if row.on_descriptor
                && self.process.descriptors.is_hidden(arguments[0] as i32) =>
            {
                Err(Errno::EBADF)
            }
            None => {
                row.changes.inspect(|&at| self.prepare_to_write(arguments[usize::from(at)] as i32));
                (row.handler)(self, call)
            }
        }
    }

    pub fn deny<T>(&mut self, what: &str, errno: Errno, why: &str) -> sys::Result<T> {
        if self.decline(what) {
            return Err(errno);
        }
        self.recorder
            .note(Topic::Denied, format!("{what} ({}): {why}", errno.name().unwrap_or("an error")));
        Err(errno)
    }

    #[inline]
    pub fn log_call(&mut self, call: &Call, outcome: event::Outcome) {
        let (number, arity, arguments) = (call.number, call.row.arity, call.known_arguments());
        self.recorder.complete(Kind::Syscall(Syscall {
            number,
            arity,
            arguments,
            path: &call.path,
            outcome,
        }));
        if outcome == event::Outcome::Exited {
            self.registers().rip += 2;
        }
    }

    /// Logs the end of a call, and sets the registers as the kernel does.
    #[inline]
    pub fn finish(&mut self, call: &Call, outcome: Outcome) {
        let r11 = self.registers().rflags;
        match outcome {
            Outcome::Returned(result) => {
                self.log_call(call, event::Outcome::Returned { result, r11 });
                self.registers().pass_syscall(r11);
                self.registers().general[RAX] = result as u64;
            }
            Outcome::Restarted => {
                self.log_call(call, event::Outcome::Restarted { r11 });
                self.registers().pass_syscall(r11);
                self.registers().rip -= 2;
            }
            Outcome::NotStarted | Outcome::Logged => self.recorder.log.at_call = false,
        }
    }

    /// Whether other threads must be able to run during the call.
    #[inline]
    fn must_share(&mut self, row: &Row, fd: u64) -> bool {
        self.recorder.tasks > 1
            && match row.blocks {
                Blocks::Never => false,
                Blocks::OnStreams => {
                    !matches!(self.target_of(fd as i32), Target::File | Target::WrittenFile)
                }
                Blocks::Perhaps => true,
            }
    }

    /// Makes the call, unless a signal is waiting.
    ///
    /// # Safety
    /// It must write only to the guest's memory and to buffers that are lent to it. If it
    /// `shares` its time with other threads, then only to the latter.
    #[inline]
    unsafe fn make(&mut self, number: Sysno, arguments: &[u64; 6], shares: bool) -> Outcome {
        let mailbox = self.mailbox;
        // SAFETY: the caller's promise.
        let call = || unsafe { mailbox.call(number as u64, arguments) };
        if shares { self.without_turn(call) } else { call() }
    }
}
