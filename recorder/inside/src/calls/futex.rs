//! Futexes. With priority inheritance the kernel writes the word while its caller sleeps, so for
//! private memory we do that part ourselves, during turns, and sleep on a plain futex.

use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};

use super::{Call, Outcome, Reply};
use crate::table::INT;
use crate::task::Task;
use crate::turn::TURN;
use crate::{kernel, table};

const ANY: u64 = k::FUTEX_BITSET_MATCH_ANY as u64;

pub fn futex(task: &mut Task, call: &Call) -> Reply {
    let [word, operation, value, timeout, other, _] = call.arguments;
    // The kernel knows a futex by the real memory.
    task.recorder.share(&(word..word.saturating_add(1)));
    let is_live = |task: &Task, at| task.recorder.space.live_alias(&(at..at)).is_some();
    let clock = operation & u64::from(k::FUTEX_CLOCK_REALTIME);
    // Few operations use all six arguments, and the rest may look like pointers.
    let with = |arity| table::row(Sysno::futex, arity).futex(0).futex(4);
    let row = match operation as u32 & k::FUTEX_CMD_MASK as u32 {
        k::FUTEX_WAIT | k::FUTEX_WAIT_BITSET => with(4).may_block(),
        k::FUTEX_WAKE | k::FUTEX_WAKE_BITSET => with(1),
        k::FUTEX_WAKE_OP if !is_live(task, other) => with(5).writes(4, INT),
        k::FUTEX_REQUEUE | k::FUTEX_CMP_REQUEUE | k::FUTEX_WAKE_OP => with(5),
        k::FUTEX_LOCK_PI..=k::FUTEX_LOCK_PI2 if is_live(task, word) => {
            task.mirror_robust_list();
            with(5).may_block()
        }
        k::FUTEX_LOCK_PI => {
            return task.lock(word, Some((timeout, k::FUTEX_CLOCK_REALTIME.into())));
        }
        k::FUTEX_LOCK_PI2 => return task.lock(word, Some((timeout, clock))),
        k::FUTEX_TRYLOCK_PI => return task.lock(word, None),
        k::FUTEX_UNLOCK_PI => return task.unlock(word),
        k::FUTEX_WAIT_REQUEUE_PI => {
            let slept = task.sleep(word, value as u32, timeout, clock)?;
            return if slept == Outcome::ZERO {
                task.lock(other, Some((timeout, clock)))
            } else {
                Ok(slept)
            };
        }
        k::FUTEX_CMP_REQUEUE_PI => {
            let wake_all = [
                word,
                k::FUTEX_CMP_REQUEUE.into(),
                (timeout as u32).saturating_add(1).min(i32::MAX as u32).into(),
                0,
                other,
                call.arguments[5],
            ];
            return task.perform_with(&with(5), wake_all);
        }
        _ => return Err(Errno::ENOSYS),
    };
    task.perform_with(&row, call.arguments)
}

impl Task {
    fn sleep(&mut self, word: u64, value: u32, deadline: u64, clock: u64) -> Reply {
        let arguments =
            [word, u64::from(k::FUTEX_WAIT_BITSET) | clock, value.into(), deadline, 0, ANY];
        self.perform_with(&table::row(Sysno::futex, 4).futex(0).may_block(), arguments)
    }

    /// `patience` is the deadline and its clock, if the caller will wait at all.
    fn lock(&mut self, word: u64, patience: Option<(u64, u64)>) -> Reply {
        loop {
            let value: u32 = self.recorder.get(word)?;
            let (deadline, clock) = match value & k::FUTEX_TID_MASK {
                // Others may still be asleep, so the unlock must come to us too.
                0 => {
                    return self
                        .recorder
                        .put(word, &(value | k::FUTEX_WAITERS | self.tid))
                        .map(|()| Outcome::ZERO);
                }
                owner if owner == self.tid => return Err(Errno::EDEADLK),
                _ => patience.ok_or(Errno::EAGAIN)?,
            };
            self.recorder.put(word, &(value | k::FUTEX_WAITERS))?;
            match self.sleep(word, value | k::FUTEX_WAITERS, deadline, clock)? {
                slept if slept == Outcome::ZERO || slept.is(Errno::EAGAIN) => {}
                slept if slept.is(Errno::EINTR) => return Ok(Outcome::Restarted),
                slept => return Ok(slept),
            }
        }
    }

    /// Wakes all: one that was woken alone could be kept from the lock by a signal.
    fn unlock(&mut self, word: u64) -> Reply {
        if self.recorder.get::<u32>(word)? & k::FUTEX_TID_MASK != self.tid {
            return Err(Errno::EPERM);
        }
        self.recorder.put(word, &0u32)?;
        kernel::plain(Sysno::futex, [word, k::FUTEX_WAKE.into(), i32::MAX as u64])
            .map(|_| Outcome::ZERO)
    }
}

/// The array in which a call names its words, as the kernel must get it.
fn waiters(task: &mut Task, array: u64, count: u64) -> sys::Result<Vec<[u64; 3]>> {
    if array == 0 || count > k::FUTEX_WAITV_MAX.into() {
        return Err(Errno::EINVAL);
    }
    let translate = |index| {
        let [value, word, flags]: [u64; 3] = task.recorder.get(array.wrapping_add(24 * index))?;
        Ok([value, task.recorder.for_kernel(word..word.saturating_add(4)), flags])
    };
    (0..count).map(translate).collect()
}

pub fn wait_for_any(task: &mut Task, call: &Call) -> Reply {
    let mut arguments = call.arguments;
    let waiters = waiters(task, arguments[0], u64::from(arguments[1] as u32))?;
    (arguments[0], arguments[1]) = (sys::input(&*waiters), waiters.len() as u64);
    task.perform_with(call.row, arguments)
}

pub fn requeue(task: &mut Task, call: &Call) -> Reply {
    let mut arguments = call.arguments;
    let both = waiters(task, arguments[0], 2)?;
    arguments[0] = sys::input(&*both);
    task.perform_with(call.row, arguments)
}

pub fn sched_yield(task: &mut Task, call: &Call) -> Reply {
    if TURN.waiting() == 0 {
        return task.perform(call);
    }
    let recorder = &mut *task.recorder;
    if !recorder.schedule.postpones_yield(recorder.machine.cpu.count.0) {
        task.give_way();
    }
    Ok(Outcome::ZERO)
}
