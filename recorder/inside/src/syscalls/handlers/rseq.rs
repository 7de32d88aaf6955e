//! Registers restartable sequences, and keeps their CPU number true.

use pinball_engine::sys::Errno;
use pinball_link::Rseq;

use crate::state::Task;
use crate::state::rseq::{self, LEAST_SIZE, UNREGISTER};
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Reply, zero_or_error};
use crate::syscalls::row::Call;

pub fn rseq(Task { thread, space }: &mut Task, call: &Call) -> Reply {
    let [area, size, flags, signature, ..] = call.arguments;
    let given = Rseq { area, size: size as u32, signature: signature as u32 };
    let is_at = |known: Rseq| (known.area, known.size) == (given.area, given.size);
    zero_or_error(match (thread.rseq, u64::from(flags as u32)) {
        (Some(known), 0 | UNREGISTER) if is_at(known) && known != given => Err(Errno::EPERM),
        (Some(known), 0) if known == given => Err(Errno::EBUSY),
        (Some(known), UNREGISTER) if known == given => {
            rseq::abandon(&mut space.guest, given).map(|()| thread.rseq = None)
        }
        (None, 0) if given.size >= LEAST_SIZE && area.is_multiple_of(LEAST_SIZE.into()) => {
            rseq::start(&mut space.guest, given).map(|()| thread.rseq = Some(given))
        }
        _ => Err(Errno::EINVAL),
    })
}

/// `sched_setaffinity`, which has moved the thread by the time that it returns.
pub fn set_affinity(task: &mut Task, call: &Call) -> Reply {
    let outcome = perform(task, call)?;
    task.note_preemption();
    Ok(outcome)
}
