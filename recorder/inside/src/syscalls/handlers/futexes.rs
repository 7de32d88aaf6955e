//! Futexes, robust lists and `sched_yield`.
//!
//! With priority inheritance the kernel would write the futex word while its caller sleeps. So for
//! private memory we do that part ourselves, during turns, and sleep on a plain futex.

use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;

use crate::host::futex;
use crate::host::outcome::Outcome;
use crate::memory::robust::HEAD_SIZE;
use crate::memory::{Guest, sharing};
use crate::state::Task;
use crate::syscalls::perform::{perform, perform_with};
use crate::syscalls::reply::{Reply, deny, zero_or_error};
use crate::syscalls::row::{Call, INT, Row, row};

const ANY: u64 = k::FUTEX_BITSET_MATCH_ANY as u64;

/// Few operations use all six arguments, and the rest may look like pointers.
const fn with(arity: u8) -> Row {
    row(Sysno::futex, arity).futex(0).futex(4)
}

/// A pointer to a deadline, and the flag that chooses its clock.
#[derive(Clone, Copy)]
struct Deadline(u64, u64);

pub fn futex(task: &mut Task, call: &Call) -> Reply {
    let [_, operation, value, timeout, _, third_value] = call.arguments;
    let (word, other) = (call.address(0), call.address(4));
    // The kernel knows a futex by the real memory.
    sharing::share(task.guest(), &word.span(1));
    let is_shadowed = |task: &Task, at| task.space.guest.map.shadow_alias(at).is_some();
    let deadline = Deadline(timeout, operation & u64::from(k::FUTEX_CLOCK_REALTIME));
    let row = match operation as u32 & k::FUTEX_CMD_MASK as u32 {
        k::FUTEX_WAIT | k::FUTEX_WAIT_BITSET => with(4).may_block(),
        k::FUTEX_WAKE | k::FUTEX_WAKE_BITSET => with(1),
        k::FUTEX_WAKE_OP if !is_shadowed(task, other) => with(5).writes(4, INT),
        k::FUTEX_REQUEUE | k::FUTEX_CMP_REQUEUE | k::FUTEX_WAKE_OP => with(5),
        k::FUTEX_LOCK_PI..=k::FUTEX_LOCK_PI2 if is_shadowed(task, word) => {
            task.thread.robust_list().publish(&mut task.space.guest);
            with(5).may_block()
        }
        k::FUTEX_LOCK_PI => {
            return lock(task, word, Some(Deadline(timeout, k::FUTEX_CLOCK_REALTIME.into())));
        }
        k::FUTEX_LOCK_PI2 => return lock(task, word, Some(deadline)),
        k::FUTEX_TRYLOCK_PI => return lock(task, word, None),
        k::FUTEX_UNLOCK_PI => return unlock(&mut task.space.guest, word, task.thread.tid),
        k::FUTEX_WAIT_REQUEUE_PI => {
            let slept = sleep(task, word, value as u32, deadline)?;
            return if slept == Outcome::ZERO {
                lock(task, other, Some(deadline))
            } else {
                Ok(slept)
            };
        }
        // The waiters are woken in place of being requeued, and each then takes the lock itself.
        k::FUTEX_CMP_REQUEUE_PI => {
            let count = (timeout as u32).saturating_add(1).min(i32::MAX as u32).into();
            let wake = [word.0, k::FUTEX_CMP_REQUEUE.into(), count, 0, other.0, third_value];
            return perform_with(task, &with(5), wake);
        }
        _ => return Err(Errno::ENOSYS.into()),
    };
    perform_with(task, &row, call.arguments)
}

fn sleep(task: &mut Task, word: GuestAddr, value: u32, Deadline(time, clock): Deadline) -> Reply {
    let arguments = [word.0, u64::from(k::FUTEX_WAIT_BITSET) | clock, value.into(), time, 0, ANY];
    perform_with(task, &with(4).may_block(), arguments)
}

/// Without a deadline, the caller does not wait at all.
fn lock(task: &mut Task, word: GuestAddr, deadline: Option<Deadline>) -> Reply {
    loop {
        let (guest, tid) = (&mut task.space.guest, task.thread.tid);
        let value: u32 = guest.get(word)?;
        let deadline = match value & k::FUTEX_TID_MASK {
            // Others may still be asleep, so the unlock must come to us too.
            0 => return zero_or_error(guest.put(word, &(value | k::FUTEX_WAITERS | tid))),
            owner if owner == tid => return Err(Errno::EDEADLK.into()),
            _ => deadline.ok_or(Errno::EAGAIN)?,
        };
        guest.put(word, &(value | k::FUTEX_WAITERS))?;
        match sleep(task, word, value | k::FUTEX_WAITERS, deadline)? {
            slept if slept == Outcome::ZERO || slept.is(Errno::EAGAIN) => {}
            slept if slept.is(Errno::EINTR) => return Ok(Outcome::Restarted),
            slept => return Ok(slept),
        }
    }
}

/// Wakes all waiters: one that was woken alone could be kept from the lock by a signal.
fn unlock(guest: &mut Guest, word: GuestAddr, tid: u32) -> Reply {
    if guest.get::<u32>(word)? & k::FUTEX_TID_MASK != tid {
        return Err(Errno::EPERM.into());
    }
    guest.put(word, &0u32)?;
    futex::wake_all(word.0);
    Ok(Outcome::ZERO)
}

/// An array of `futex_waitv`, as the kernel must get it.
fn waiters(guest: &mut Guest, array: GuestAddr, count: u64) -> sys::Result<Vec<[u64; 3]>> {
    if array == GuestAddr::NULL || count > k::FUTEX_WAITV_MAX.into() {
        return Err(Errno::EINVAL);
    }
    let translate = |index| {
        let [value, word, flags]: [u64; 3] = guest.get(array.wrapping_add(24 * index))?;
        Ok([value, guest.for_kernel(GuestAddr(word).span(4)), flags])
    };
    (0..count).map(translate).collect()
}

pub fn wait_for_any(task: &mut Task, call: &Call) -> Reply {
    let mut arguments = call.arguments;
    let waiters = waiters(task.guest(), call.address(0), u64::from(arguments[1] as u32))?;
    (arguments[0], arguments[1]) = (sys::input(&*waiters), waiters.len() as u64);
    perform_with(task, call.row, arguments)
}

pub fn requeue(task: &mut Task, call: &Call) -> Reply {
    let (both, mut arguments) = (waiters(task.guest(), call.address(0), 2)?, call.arguments);
    arguments[0] = sys::input(&*both);
    perform_with(task, call.row, arguments)
}

pub fn set_robust_list(task: &mut Task, call: &Call) -> Reply {
    if call.arguments[1] != HEAD_SIZE {
        return Err(Errno::EINVAL.into());
    }
    task.thread.robust_head = call.address(0);
    Ok(Outcome::ZERO)
}

pub fn get_robust_list(Task { thread, space }: &mut Task, call: &Call) -> Reply {
    if ![0, thread.tid].contains(&(call.arguments[0] as u32)) {
        return deny("get_robust_list of another thread", Errno::EPERM, "the kernel has no list");
    }
    space.guest.put(call.address(2), &HEAD_SIZE)?;
    zero_or_error(space.guest.put(call.address(1), &thread.robust_head))
}

pub fn sched_yield(task: &mut Task, call: &Call) -> Reply {
    if task.space.uses_lanes() {
        task.thread.has_yielded = true;
        // SAFETY: the call does not use the heap.
        unsafe { task.wait_without_turn(futex::yield_cpu) };
        return Ok(Outcome::ZERO);
    } else if task.space.waiting() == 0 {
        return perform(task, call);
    }
    let count = task.space.guest.count();
    if !task.space.schedule.postpones_yield(count) {
        task.yield_turn();
    }
    Ok(Outcome::ZERO)
}
