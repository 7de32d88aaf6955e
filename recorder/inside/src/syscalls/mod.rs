//! Makes the guest's system calls, and logs their effects.
//!
//! A replay knows no system call, so the log must hold every byte that the kernel writes, at a count.
//! Most calls are just a [`Row`](row::Row) of the table, which says what those bytes are.

mod arguments;
pub mod finish;
pub mod handlers;
pub mod perform;
pub mod reply;
pub mod restart;
pub mod row;
mod table;

use alloc::format;

use linux_raw_sys::general::{FUTEX_PRIVATE_FLAG, PATH_MAX};
use linux_raw_sys::prctl::PR_SET_SECCOMP;
use pinball_engine::fault::Action;
use pinball_engine::sys::{Errno, Sysno};
use pinball_format::event::Topic;
use pinball_guest::GuestAddr;
use pinball_guest::registers::RAX;
use pinball_link::Message;

use self::handlers::seccomp;
use self::reply::{Failure, Reply, deny};
use self::row::{Call, Row};
use crate::host::outcome::Outcome;
use crate::host::{files, hidden};
use crate::log;
use crate::state::descriptors::Target;
use crate::state::{AddressSpace, Deadline, Suspended, Task};

/// Stands in for a number that has no row.
static UNKNOWN: Row = row::row(Sysno::restart_syscall, 0).by(|_, call| {
    deny(&format!("system call {}", call.number as i64), Errno::ENOSYS, "it is not known")
});

/// Makes the call that the guest stands at.
#[inline]
pub fn run(task: &mut Task) -> Outcome {
    task.space.exchange_with_rings();
    let call = begin(task);
    let suspended = task.thread.suspended.take();
    let (mut outcome, deadline) = match suspended {
        Some(suspended) => (restart::resume(task, &call, suspended, make), suspended.deadline),
        None => {
            let AddressSpace { guest, clock, .. } = &mut *task.space;
            let deadline = Deadline::of(guest, call.row.number, &call.arguments, *clock);
            (make(task, &call), deadline)
        }
    };
    if task.thread.mailbox.has_mail() && outcome != Outcome::NotStarted {
        outcome = restart::suspend(task, &call, outcome, deadline);
    }
    end(task, &call, outcome);
    outcome
}

#[inline(always)]
fn make(task: &mut Task, call: &Call) -> Outcome {
    let reply = dispatch(task, call);
    outcome_of(task, reply)
}

/// Ends the call that a thread has been taken out of, since a signal with this action has come.
#[cold]
pub fn end_suspended(task: &mut Task, suspended: Suspended, action: &Action) {
    let call = begin(task);
    end(task, &call, restart::outcome_for(suspended, action));
}

/// Reads the call from the guest's registers.
#[inline]
pub fn begin(task: &mut Task) -> Call {
    task.space.schedule.note_call();
    let guest = task.guest();
    guest.log.at_call = true;
    let (number, arguments) =
        (guest.registers().general[RAX], guest.registers().syscall_arguments());
    let row = table::find(number).unwrap_or(&UNKNOWN);
    let path = row.path.and_then(|at| {
        let address = GuestAddr(arguments[usize::from(at)]);
        guest.string(address, PATH_MAX as usize, Errno::ENAMETOOLONG).ok()
    });
    Call { number, row, arguments, path: path.unwrap_or_default() }
}

#[inline(always)]
pub fn dispatch(task: &mut Task, call: &Call) -> Reply {
    let row = call.row;
    if seccomp::binds(task)
        && let Some(reply) = seccomp::intercept(task, call)
    {
        return reply;
    } else if let Some((errno, why)) = row.denial {
        return deny(row.number.name(), errno, why);
    } else if row.on_descriptor && task.thread.descriptors().is_hidden(call.fd(0)) {
        return Err(Errno::EBADF.into());
    }
    let reply = match row.handler {
        Some(handler) => handler(task, call),
        None => perform::perform(task, call),
    };
    if let Some(at) = row.changes
        && let Target::File(slot) = task.thread.descriptors().target(call.fd(at.into()))
    {
        task.space.guest.log.control.note_write(slot);
    }
    reply
}

/// The guest gets a failure as the call's error. The user is told of a denial.
#[inline]
pub fn outcome_of(task: &mut Task, reply: Reply) -> Outcome {
    match reply {
        Ok(outcome) => outcome,
        Err(Failure::Errno(errno)) => Outcome::error(errno),
        Err(Failure::Denied(denial)) => {
            task.guest().note(Topic::Denied, denial.to_note());
            Outcome::error(denial.errno)
        }
    }
}

#[inline]
pub fn end(task: &mut Task, call: &Call, outcome: Outcome) {
    task.thread.lent.clear();
    task.thread.lent_pages.clear();
    let guest = task.guest();
    finish::finish(guest, call, outcome);
    guest.may_have_news |= can_bring_news(call);
    task.space.publish_card();
    if gives_up_rights(call) {
        // If this fails, the supervisor is gone, and keeps nothing.
        let _ = log::send(&Message::Confined, None);
    }
}

/// Whether the guest may from now on be unable to write to its user's files by itself.
#[inline]
fn gives_up_rights(call: &Call) -> bool {
    use Sysno::*;
    match call.row.number {
        setuid | setreuid | setresuid => {
            let owner = files::status(hidden::control()).map_or(0, |it| it.st_uid);
            let ids = call.arguments[..call.row.arity.into()].iter().map(|&id| id as u32);
            ids.filter(|&id| id != u32::MAX).any(|id| id != owner)
        }
        prctl => call.arguments[0] == u64::from(PR_SET_SECCOMP),
        capset
        | chroot
        | pivot_root
        | Sysno::seccomp
        | landlock_restrict_self
        | setns
        | unshare => true,
        _ => false,
    }
}

/// False for the frequent calls by which a guest cannot learn what another process has done.
#[inline]
fn can_bring_news(call: &Call) -> bool {
    use Sysno::*;
    match call.row.number {
        clock_gettime | gettimeofday | time | getrusage | getpid | gettid | sched_yield => false,
        rt_sigprocmask | rt_sigaction | brk | mmap | munmap | mprotect | madvise | close => false,
        futex => call.arguments[1] as u32 & FUTEX_PRIVATE_FLAG == 0,
        _ => true,
    }
}
