//! `mlockall`. The real call would count the engine's gigabytes against the guest's limit, so the
//! guest's mappings are locked one by one. Pages are locked when they are first used.

use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::{GuestAddr, GuestRange};

use crate::host::outcome::Outcome;
use crate::memory::{Guest, change};
use crate::state::Task;
use crate::syscalls::perform::perform;
use crate::syscalls::reply::Reply;
use crate::syscalls::row::Call;

/// The kernel starts a stack with this much room. Ours is mapped whole, and the rest must not count.
const STACK_ROOM: u64 = 128 << 10;

fn lock(guest: &Guest, range: &Range<GuestAddr>) -> sys::Result<()> {
    guest.map.parts(range).into_iter().try_for_each(|(part, mapping)| {
        let is_aliased = mapping.is_shared && !mapping.is_not_yet_shared();
        let real = if is_aliased { mapping.real_memory(&part) } else { part.raw() };
        let arguments = [real.start, real.end - real.start, k::MLOCK_ONFAULT.into()];
        // SAFETY: it changes no contents.
        unsafe { sys::call(Sysno::mlock2, arguments) }.map(drop)
    })
}

/// Locks a new mapping that `is_locked` itself, or comes after `MCL_FUTURE`. One that would pass the limit is removed again.
#[inline]
pub(super) fn lock_if_asked(
    guest: &mut Guest,
    range: &Range<GuestAddr>,
    is_locked: bool,
) -> sys::Result<()> {
    if (is_locked || guest.map.locks_new_mappings) && lock(guest, range).is_err() {
        change::unmap(guest, range)?;
        return Err(Errno::EAGAIN);
    }
    Ok(())
}

pub fn mlockall(task: &mut Task, call: &Call) -> Reply {
    let (guest, flags) = (task.guest(), call.arguments[0] as u32);
    let when = flags & !k::MCL_ONFAULT;
    if when == 0 || when & !(k::MCL_CURRENT | k::MCL_FUTURE) != 0 {
        return Err(Errno::EINVAL.into());
    }
    // SAFETY: an empty range changes nothing. It fails if the process may lock nothing at all.
    unsafe { sys::call(Sysno::mlock, [0, 0]) }?;
    if flags & k::MCL_CURRENT != 0 {
        let (stack, sp) = (guest.map.stack.clone(), guest.registers().sp());
        let deepest = if stack.contains(&sp) { sp.page_start() } else { stack.end };
        let used = GuestAddr(deepest.0.saturating_sub(STACK_ROOM)).max(stack.start);
        let all = [GuestAddr::USER.start..stack.start, used..GuestAddr::USER_END];
        if let Err(errno) = all.iter().try_for_each(|range| lock(guest, range)) {
            // SAFETY: it changes no contents.
            let _ = unsafe { sys::call(Sysno::munlockall, []) };
            return Err(errno.into());
        }
    }
    guest.map.locks_new_mappings = flags & k::MCL_FUTURE != 0;
    Ok(Outcome::ZERO)
}

pub fn munlockall(task: &mut Task, call: &Call) -> Reply {
    task.guest().map.locks_new_mappings = false;
    perform(task, call)
}
