//! The calls that close, copy or unshare descriptors. Ours must survive them all.

use linux_raw_sys::general::CLONE_FILES;
use pinball_engine::sys::{Errno, Sysno};

use super::uring;
use crate::host::files;
use crate::host::outcome::Outcome;
use crate::process::busy;
use crate::state::descriptors::Target;
use crate::state::{Task, Thread};
use crate::syscalls::perform::{perform, perform_with};
use crate::syscalls::reply::Reply;
use crate::syscalls::row::Call;

const CLOSE_RANGE_UNSHARE: u32 = 2;
const CLOSE_RANGE_CLOEXEC: u32 = 4;

pub fn close(task: &mut Task, call: &Call) -> Reply {
    let (fd, before) = (call.fd(0), task.thread.descriptors().cached(call.fd(0)));
    let ring = uring::before_close(task, fd);
    // The number is free again while a slow call still waits, and another thread can then get it.
    task.thread.descriptors().note_closed(fd as u32..=fd as u32);
    let outcome = perform(task, call)?;
    let mut table = task.thread.descriptors();
    match outcome {
        Outcome::NotStarted => {
            table.set(fd, before);
            table.rings.extend(ring.map(|handle| (fd, handle)));
        }
        _ if matches!(table.cached(fd), Target::Standard(_)) => {}
        _ => table.set(fd, Target::Unknown),
    }
    Ok(outcome)
}

pub fn close_range(task: &mut Task, call: &Call) -> Reply {
    let [first, last, flags] = [0, 1, 2].map(|at| call.arguments[at] as u32);
    if first > last || flags & !(CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC) != 0 {
        return Err(Errno::EINVAL.into());
    } else if flags & CLOSE_RANGE_UNSHARE != 0 {
        files::unshare_descriptors()?;
        note_unshared(task.thread);
    }
    let mut table = task.thread.descriptors();
    let mut ends = table.all_hidden().map(i64::from).to_vec();
    ends.retain(|fd| (first.into()..=last.into()).contains(fd));
    ends.sort_unstable();
    let mut next = i64::from(first);
    for end in ends.into_iter().chain([i64::from(last) + 1]) {
        if next < end {
            files::close_range(next as u32, (end - 1) as u32, flags & CLOSE_RANGE_CLOEXEC)?;
        }
        next = end + 1;
    }
    if flags & CLOSE_RANGE_CLOEXEC == 0 {
        table.note_closed(first..=last);
    }
    Ok(Outcome::ZERO)
}

/// `dup`, `dup2`, `dup3`, and `fcntl` when it does the same.
pub fn duplicate(task: &mut Task, call: &Call) -> Reply {
    if matches!(call.row.number, Sysno::dup2 | Sysno::dup3) {
        let mut table = task.thread.descriptors();
        // Closing a descriptor for the control file releases our locks on it.
        if table.vacate(call.fd(1))? {
            busy::mark_running(table.hidden.program);
        }
    }
    let outcome = perform_with(task, &call.row.never_blocks(), call.arguments)?;
    if let Some(copy) = outcome.value() {
        task.thread.descriptors().note_duplicated(call.fd(0), copy as i32);
    }
    Ok(outcome)
}

pub fn unshare(task: &mut Task, call: &Call) -> Reply {
    let outcome = perform(task, call)?;
    if outcome == Outcome::ZERO && call.arguments[0] & u64::from(CLONE_FILES) != 0 {
        note_unshared(task.thread);
    }
    Ok(outcome)
}

/// Locks belong to a table of descriptors, and a new one has none.
pub(super) fn note_unshared(thread: &mut Thread) {
    thread.note_unshared_descriptors();
    busy::mark_running(thread.descriptors().hidden.program);
}
