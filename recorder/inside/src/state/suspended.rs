//! A call that we have taken a thread out of, for reasons of our own. It goes on as if nothing had
//! happened: with the time that it has left, unless a signal comes for the guest meanwhile.

use linux_raw_sys::general as k;
use pinball_engine::sys::Sysno;
use pinball_guest::GuestAddr;
use pinball_link::Restart;

use super::process::Process;
use crate::host::clock::{self, SECOND, VdsoClock};
use crate::memory::Guest;

const MILLISECOND: i128 = SECOND / 1000;

/// The thread stands before the call's instruction.
#[derive(Clone, Copy)]
pub struct Suspended {
    pub restart: Restart,
    pub deadline: Option<Deadline>,
    /// The bytes that it has transferred so far.
    pub done: u64,
}

impl Suspended {
    pub fn new(restart: Restart) -> Self {
        Self { restart, deadline: None, done: 0 }
    }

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
    #[inline]
    pub fn of(
        guest: &mut Guest,
        number: Sysno,
        arguments: &[u64; 6],
        clock: Option<VdsoClock>,
    ) -> Option<Self> {
        let [first, second, ..] = arguments.map(|argument| argument as u32);
        let is_wall_clock =
            || [k::CLOCK_REALTIME, k::CLOCK_MONOTONIC, k::CLOCK_BOOTTIME].contains(&first);
        let (argument, is_in_milliseconds) = match number {
            Sysno::nanosleep => (0, false),
            Sysno::clock_nanosleep if second & k::TIMER_ABSTIME == 0 && is_wall_clock() => {
                (2, false)
            }
            Sysno::futex if second & k::FUTEX_CMD_MASK as u32 == k::FUTEX_WAIT => (3, false),
            Sysno::rt_sigtimedwait => (2, false),
            Sysno::semtimedop | Sysno::epoll_pwait2 => (3, false),
            Sysno::io_getevents | Sysno::io_pgetevents => (4, false),
            Sysno::poll => (2, true),
            Sysno::epoll_wait | Sysno::epoll_pwait => (3, true),
            _ => return None,
        };
        let duration = match arguments[argument] {
            0 => return None,
            given if is_in_milliseconds => {
                i128::from(u32::try_from(given as i32).ok()?) * MILLISECOND
            }
            given => nanoseconds(guest.get(GuestAddr(given)).ok()?),
        };
        let now = clock.and_then(|it| it.read(k::CLOCK_MONOTONIC.into()).ok()).map(nanoseconds);
        let now = now.unwrap_or_else(|| clock::nanoseconds(k::CLOCK_MONOTONIC));
        Some(Self { argument, is_in_milliseconds, nanoseconds: now + duration })
    }

    /// Puts the time left among `arguments`. The result is a `timespec` that must lie at `place`.
    pub fn shorten(self, arguments: &mut [u64; 6], place: GuestAddr) -> [u64; 2] {
        let left = (self.nanoseconds - clock::nanoseconds(k::CLOCK_MONOTONIC)).max(0);
        let milliseconds = ((left + MILLISECOND - 1) / MILLISECOND) as u64;
        arguments[self.argument] = if self.is_in_milliseconds { milliseconds } else { place.0 };
        [(left / SECOND) as u64, (left % SECOND) as u64]
    }
}

fn nanoseconds([seconds, nanoseconds]: [u64; 2]) -> i128 {
    i128::from(seconds) * SECOND + i128::from(nanoseconds)
}
