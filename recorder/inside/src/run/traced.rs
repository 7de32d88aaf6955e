//! The stops of a traced thread around its system calls.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use linux_raw_sys::general::{SI_USER, SIGTRAP};
use linux_raw_sys::ptrace as k;
use pinball_engine::sys::Sysno;
use pinball_guest::registers::RAX;

use crate::host::futex;
use crate::host::outcome::Outcome;
use crate::host::signals::bare_info;
use crate::remote::answer::answer_doorbell;
use crate::remote::tracee::{self, Cause, Position, RESTARTS};
use crate::state::Task;
use crate::syscalls;
use crate::syscalls::handlers::seccomp;

#[cold]
pub fn system_call(task: &mut Task) -> Outcome {
    let first_number = task.guest().registers().general[RAX];
    if !enter(task) {
        leave(task, Position::Returned(first_number));
        return Outcome::Replaced;
    }
    let number = task.guest().registers().general[RAX];
    let outcome = syscalls::run(task);
    let birth = task.thread.tracee.as_mut().and_then(|tracee| {
        tracee.has_shown_call = false;
        tracee.birth.take()
    });
    let position = match (outcome, tracee::position_of(task)) {
        (Outcome::NotStarted, suspended @ Position::Interrupted(_)) => suspended,
        (Outcome::NotStarted, _) => Position::Interrupted(RESTARTS[1]),
        (Outcome::Restarted, _) => Position::Interrupted(RESTARTS[0]),
        _ if number == Sysno::rt_sigreturn as u64 => Position::BetweenCalls,
        _ => Position::Returned(number),
    };
    if let Some((event, child)) = birth {
        tracee::report_event(task, event, child.into(), position);
        if event == k::PTRACE_EVENT_VFORK {
            await_sharer(task, child);
            tracee::report_event(task, k::PTRACE_EVENT_VFORK_DONE, child.into(), position);
        }
    }
    leave(task, position);
    outcome
}

/// Returns whether the call is still to be made.
fn enter(task: &mut Task) -> bool {
    if tracee::was_resumed_by(task, k::PTRACE_SYSCALL)
        && !tracee::stop(task, Cause::Call, Position::Entering).is_in_call
    {
        return false;
    }
    let Some(message) = seccomp::message_for_tracer(task) else { return true };
    let resumed =
        tracee::report_event(task, k::PTRACE_EVENT_SECCOMP, message.into(), Position::Entering);
    task.thread.tracee.iter_mut().for_each(|tracee| tracee.has_shown_call = resumed.is_some());
    resumed.is_none_or(|resumed| resumed.is_in_call)
}

fn leave(task: &mut Task, position: Position) {
    if let (Some(tracee), Position::Returned(number)) = (&mut task.thread.tracee, position) {
        tracee.last_call = Some(number);
    }
    if tracee::was_resumed_by(task, k::PTRACE_SYSCALL) {
        tracee::stop(task, Cause::Call, position);
    }
}

/// Waits as `vfork` does, until a child has left this memory.
fn await_sharer(task: &mut Task, child: u32) {
    let find = |task: &Task| {
        task.space
            .sharers
            .iter()
            .find(|it| it.mailbox.tid.load(Relaxed) == child)
            .map(|it| it.mailbox)
    };
    while let Some(mailbox) = find(task) {
        let value = mailbox.occupied.load(Acquire).max(1);
        // SAFETY: the sleep does not use the heap.
        let _ = unsafe { task.without_turn(|| futex::wait(&mailbox.occupied, value, Some(20))) };
        answer_doorbell(task);
    }
}

/// The stops at the end of an `execve` with this number, before the new program's first instruction.
pub fn after_exec(task: &mut Task, number: u64) {
    let Some(old_id) = tracee::resume_after_exec(task) else { return };
    let position = Position::Returned(number);
    let is_seized = tracee::link_of(task).is_some_and(|link| link.is_seized.load(Relaxed));
    if tracee::report_event(task, k::PTRACE_EVENT_EXEC, old_id.into(), position).is_none()
        && !is_seized
    {
        task.thread.held.push(bare_info(SIGTRAP, SI_USER as i32));
    }
    leave(task, position);
}
