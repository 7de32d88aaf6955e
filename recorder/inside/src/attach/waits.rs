//! Calls that are blocked when we attach or detach. They go on as if nothing had happened: with the
//! time that they have left, unless a signal came for the guest meanwhile.

use linux_raw_sys::general as k;
use pinball_engine::memory::WRITE;
use pinball_engine::sys::Sysno;
use pinball_guest::GuestAddr;
use pinball_link::Restart;

use crate::host::clock::{self, SECOND};
use crate::host::outcome::Outcome;
use crate::memory::Guest;
use crate::state::{Process, Task};
use crate::syscalls::perform::perform_with;
use crate::syscalls::reply::Reply;
use crate::syscalls::row::{Call, row};

const MILLISECOND: i128 = SECOND / 1000;

/// The call that a thread stands before, after it has been taken out of it.
#[derive(Clone, Copy)]
pub struct Suspended {
    pub restart: Restart,
    pub deadline: Option<Deadline>,
}

impl Suspended {
    /// The signals that would end the call, were they to arrive.
    pub fn ended_by(self, process: &Process, mask: u64) -> u64 {
        !mask
            & match self.restart {
                Restart::Never => process.handled_with(0),
                Restart::IfAsked => process.handled_without_restart(),
            }
    }
}

/// The end of a timeout that a call takes as a duration, and does not count down itself.
#[derive(Clone, Copy)]
pub struct Deadline {
    argument: usize,
    is_in_milliseconds: bool,
    nanoseconds: i128,
}

impl Deadline {
    /// That of a call which is about to start.
    pub fn of(guest: &mut Guest, call: &Call) -> Option<Self> {
        let [first, second, ..] = call.arguments.map(|argument| argument as u32);
        let is_wall_clock =
            [k::CLOCK_REALTIME, k::CLOCK_MONOTONIC, k::CLOCK_BOOTTIME].contains(&first);
        let (argument, is_in_milliseconds) = match call.row.number {
            Sysno::nanosleep => (0, false),
            Sysno::clock_nanosleep if second & k::TIMER_ABSTIME == 0 && is_wall_clock => (2, false),
            Sysno::futex if second & k::FUTEX_CMD_MASK as u32 == k::FUTEX_WAIT => (3, false),
            Sysno::rt_sigtimedwait => (2, false),
            Sysno::semtimedop | Sysno::epoll_pwait2 => (3, false),
            Sysno::poll => (2, true),
            Sysno::epoll_wait | Sysno::epoll_pwait => (3, true),
            _ => return None,
        };
        let duration = if is_in_milliseconds {
            i128::from(u32::try_from(call.arguments[argument] as i32).ok()?) * MILLISECOND
        } else {
            let [seconds, nanoseconds]: [u64; 2] = guest.get(call.address(argument)).ok()?;
            i128::from(seconds) * SECOND + i128::from(nanoseconds)
        };
        let nanoseconds = clock::nanoseconds(k::CLOCK_MONOTONIC) + duration;
        Some(Self { argument, is_in_milliseconds, nanoseconds })
    }

    /// Puts the time left among `arguments`. The result is a `timespec` that must lie at `place`.
    pub fn shorten(self, arguments: &mut [u64; 6], place: GuestAddr) -> [u64; 2] {
        let left = (self.nanoseconds - clock::nanoseconds(k::CLOCK_MONOTONIC)).max(0);
        let milliseconds = ((left + MILLISECOND - 1) / MILLISECOND) as u64;
        arguments[self.argument] = if self.is_in_milliseconds { milliseconds } else { place.0 };
        [(left / SECOND) as u64, (left % SECOND) as u64]
    }
}

/// Goes on with the `poll`, `futex` or sleep that a thread was found in. Only the kernel knows which
/// it is and when it ends, so all that any of them writes is logged.
pub fn restart_syscall(task: &mut Task, call: &Call) -> Reply {
    const MOST_POLLED: u64 = 1 << 20;
    if task.space.guest.map.shadow_alias(call.address(0)).is_some() {
        // The kernel would look for the word where its shadow is now. A futex may wake for no reason.
        return Ok(Outcome::ZERO);
    }
    let polled = if call.arguments[1] <= MOST_POLLED { 8 * call.arguments[1] } else { 0 };
    let written = [(0, polled), (1, 16), (3, 16)].map(|(argument, length)| {
        let start = call.address(argument);
        let extent = task.guest().extent(&start.span(length), WRITE);
        start..if extent.is_shadowed { start } else { extent.end }
    });
    let outcome = perform_with(task, &row(Sysno::restart_syscall, 0).may_block(), call.arguments);
    written.into_iter().for_each(|range| task.guest().log_in_place(range));
    outcome
}
