//! Calls that are interrupted by something that the guest may never see: the doorbell, a signal that
//! its tracer can take away, or one that we catch although the guest blocks it. Such a call is
//! [suspended](Suspended). It goes on afterwards, unless a signal does reach the guest.

use linux_raw_sys::general as k;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_WAITALL};
use pinball_engine::fault::Action;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;
use pinball_link::Restart;
use zerocopy::IntoBytes;

use super::row::Call;
use crate::host::files::{self, Fcntl};
use crate::host::ids::is_init;
use crate::host::outcome::Outcome;
use crate::state::{Deadline, Suspended, Task};

/// How a call that a signal has ended goes on, if it did end by one.
pub fn restart_of(call: &Call, outcome: Outcome) -> Option<Restart> {
    let operation = call.arguments[1] as u32 & k::FUTEX_CMD_MASK as u32;
    match (outcome, call.row.number) {
        // A lock with priority inheritance never fails for a signal, so it can simply start again.
        (Outcome::Restarted, Sysno::futex)
            if ![k::FUTEX_WAIT, k::FUTEX_WAIT_BITSET].contains(&operation) =>
        {
            None
        }
        (Outcome::Restarted, _) => Some(Restart::IfAsked),
        (_, Sysno::close) => None,
        _ => outcome.is(Errno::EINTR).then_some(Restart::Never),
    }
}

/// Whether a call waits until it has transferred all of its buffer.
fn transfers_all(call: &Call) -> bool {
    let blocks =
        || files::fcntl(call.fd(0), Fcntl::GetFl, 0).is_ok_and(|it| it & k::O_NONBLOCK == 0);
    let flags = call.arguments[3] as u32;
    match call.row.number {
        Sysno::write => blocks(),
        Sysno::sendto => flags & MSG_DONTWAIT == 0 && blocks(),
        Sysno::recvfrom => flags == MSG_WAITALL && blocks() && files::is_stream_socket(call.fd(0)),
        _ => false,
    }
}

/// Suspends a call that mail has ended with `outcome`, unless that is what the guest must get.
/// Returns the outcome that is left.
#[cold]
pub fn suspend(
    task: &mut Task,
    call: &Call,
    outcome: Outcome,
    deadline: Option<Deadline>,
) -> Outcome {
    let may_vanish = || task.space.process.is_traced() || is_init();
    if task.thread.mailbox.ordinary_signal().is_some() && !may_vanish() {
        return outcome;
    }
    task.thread.suspended = match outcome.value() {
        Some(done @ 1..) if done < call.arguments[2] && transfers_all(call) => {
            Some(Suspended { done, ..Suspended::new(Restart::Never) })
        }
        _ => restart_of(call, outcome).map(|restart| Suspended { restart, deadline, done: 0 }),
    };
    if task.thread.suspended.is_some() { Outcome::NotStarted } else { outcome }
}

/// Makes the rest of a suspended call with `make`, and returns the outcome of all of it.
#[cold]
pub fn resume(
    task: &mut Task,
    call: &Call,
    suspended: Suspended,
    make: fn(&mut Task, &Call) -> Outcome,
) -> Outcome {
    let mut rest = Call { path: call.path.clone(), ..*call };
    if let Some(deadline) = suspended.deadline {
        let time = task.thread.lent.push_mut(alloc::vec![0; 16]);
        let left = deadline.shorten(&mut rest.arguments, GuestAddr(sys::output(&mut **time)));
        time.copy_from_slice(left.as_bytes());
    }
    rest.arguments[1] += suspended.done;
    rest.arguments[2] -= suspended.done;
    task.thread.temporary_mask = None;
    let outcome = make(task, &rest);
    match (outcome, suspended.done) {
        (Outcome::NotStarted, _) => task.thread.suspended = Some(suspended),
        (_, done @ 1..) => return Outcome::of(done + outcome.value().unwrap_or(0)),
        _ => {}
    }
    outcome
}

/// What a suspended call returns when a signal with this action comes.
pub fn outcome_for(suspended: Suspended, action: &Action) -> Outcome {
    match suspended.restart {
        _ if suspended.done != 0 => Outcome::of(suspended.done),
        Restart::IfAsked if action.flags & u64::from(k::SA_RESTART) != 0 => Outcome::Restarted,
        _ => Outcome::error(Errno::EINTR),
    }
}
