//! Calls that are blocked when a visit begins or ends. They go on as if nothing had happened: with
//! the time that they have left, unless a signal came for the guest meanwhile.

use linux_raw_sys::general as k;
use pinball_engine::memory::WRITE;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::Restart;

use super::recall;
use crate::calls::{Call, Outcome, Reply};
use crate::kernel;
use crate::mailbox::bit;
use crate::signals::{self, IGNORE};
use crate::table::{self, denied::KERNELS};
use crate::task::Task;

const SECOND: i128 = 1_000_000_000;
const MILLISECOND: i128 = SECOND / 1000;

/// The call that a thread stands before, after it has been taken out of it.
#[derive(Clone, Copy)]
pub struct Suspended {
    pub restart: Restart,
    pub deadline: Option<Deadline>,
}

/// The end of a timeout that a call takes as a duration, and does not count down itself.
#[derive(Clone, Copy)]
pub struct Deadline {
    argument: usize,
    is_in_milliseconds: bool,
    nanoseconds: i128,
}

impl Deadline {
    /// Puts the time left among `arguments`. The result is a `timespec` that must lie at `place`.
    pub fn shorten(self, arguments: &mut [u64; 6], place: u64) -> [u64; 2] {
        let left = (self.nanoseconds - kernel::time(k::CLOCK_MONOTONIC)).max(0);
        let milliseconds = ((left + MILLISECOND - 1) / MILLISECOND) as u64;
        arguments[self.argument] = if self.is_in_milliseconds { milliseconds } else { place };
        [(left / SECOND) as u64, (left % SECOND) as u64]
    }
}

/// The signals that would end a call, were they to arrive.
pub fn interrupting(task: &Task) -> u64 {
    let Some(Suspended { restart, .. }) = task.suspended else { return 0 };
    let interrupts = |&signal: &u32| {
        let action = &task.process.actions[signal as usize];
        action.handler > IGNORE
            && (restart == Restart::Never || action.flags & u64::from(k::SA_RESTART) == 0)
    };
    signals::catchable().filter(interrupts).map(bit).sum::<u64>() & !task.mask
}

/// Whether one of these blocked signals waits for the calling thread.
pub fn is_pending(signals: u64) -> bool {
    let mut pending = 0u64;
    // SAFETY: the kernel writes one word.
    let _ = unsafe { sys::call(Sysno::rt_sigpending, [sys::output(&mut pending), 8]) };
    pending & signals != 0
}

/// Such a call never fails for a signal.
fn inherits_priority(call: &Call) -> bool {
    let operation = call.arguments[1] as u32 & k::FUTEX_CMD_MASK as u32;
    call.row.number == Sysno::futex && ![k::FUTEX_WAIT, k::FUTEX_WAIT_BITSET].contains(&operation)
}

impl Task {
    fn deadline_of(&mut self, call: &Call) -> Option<Deadline> {
        let [first, second, ..] = call.arguments.map(|argument| argument as u32);
        let is_wall_clock = [k::CLOCK_REALTIME, k::CLOCK_MONOTONIC, k::CLOCK_BOOTTIME];
        let (argument, is_in_milliseconds) = match call.row.number {
            Sysno::nanosleep => (0, false),
            Sysno::clock_nanosleep
                if second & k::TIMER_ABSTIME == 0 && is_wall_clock.contains(&first) =>
            {
                (2, false)
            }
            Sysno::futex if second & k::FUTEX_CMD_MASK as u32 == k::FUTEX_WAIT => (3, false),
            Sysno::rt_sigtimedwait => (2, false),
            Sysno::semtimedop | Sysno::epoll_pwait2 => (3, false),
            Sysno::poll => (2, true),
            Sysno::epoll_wait | Sysno::epoll_pwait => (3, true),
            _ => return None,
        };
        let given = call.arguments[argument];
        let duration = match is_in_milliseconds {
            true => i128::from(u32::try_from(given as i32).ok()?) * MILLISECOND,
            false => {
                let [seconds, nanoseconds]: [u64; 2] = self.recorder.get(given).ok()?;
                i128::from(seconds) * SECOND + i128::from(nanoseconds)
            }
        };
        let nanoseconds = kernel::time(k::CLOCK_MONOTONIC) + duration;
        Some(Deadline { argument, is_in_milliseconds, nanoseconds })
    }

    /// Makes a call of a visit, whose end the guest must not notice.
    #[cold]
    pub fn attend(&mut self, call: &Call, make: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        let deadline = self.deadline_of(call);
        let outcome = make(self);
        let is_declined =
            self.recorder.visit.as_mut().is_some_and(|it| core::mem::take(&mut it.is_declined));
        if is_declined || outcome == Outcome::NotStarted {
            return Outcome::NotStarted;
        }
        self.suspended = None;
        let restart = match outcome {
            _ if !self.mailbox.is_recalled() => return outcome,
            Outcome::Restarted if inherits_priority(call) => return outcome,
            Outcome::Restarted => Restart::IfAsked,
            _ if outcome.is(Errno::EINTR) && call.row.number != Sysno::close => Restart::Never,
            _ => return outcome,
        };
        signals::block_all();
        if self.mailbox.has_guest_signal() {
            return outcome;
        }
        (self.suspended, self.temporary_mask) = (Some(Suspended { restart, deadline }), None);
        Outcome::NotStarted
    }

    /// A set of signals for a call to block or to wait for, which leaves ours out.
    pub fn without_recall(&self, signals: Option<u64>) -> Option<u64> {
        signals.filter(|_| self.recorder.is_visiting()).map(|set| set & !bit(recall::SIGNAL))
    }
}

/// Goes on with the `poll`, `futex` or sleep that a thread was found in. Only the kernel knows which
/// it is and when it ends, so all that any of them writes is logged.
pub fn restart_syscall(task: &mut Task, call: &Call) -> Reply {
    const MOST_POLLED: u64 = 1 << 20;
    if !task.recorder.is_visiting() {
        return task.deny("restart_syscall", Errno::ENOSYS, KERNELS);
    }
    let [first, second, _, fourth, ..] = call.arguments;
    if task.recorder.space.live_alias(&(first..first)).is_some() {
        // The kernel would look for the word where its shadow is now. A futex may wake for no reason.
        return Ok(Outcome::ZERO);
    }
    let polled = if second <= MOST_POLLED { 8 * second } else { 0 };
    let written = [(first, polled), (second, 16), (fourth, 16)].map(|(start, length)| {
        let (end, is_live) = task.recorder.extent(&(start..start.saturating_add(length)), WRITE);
        start..if is_live { start } else { end }
    });
    let row = table::row(Sysno::restart_syscall, 0).may_block();
    let outcome = task.perform_with(&row, call.arguments);
    written.into_iter().for_each(|range| task.recorder.log_memory(range));
    outcome
}
