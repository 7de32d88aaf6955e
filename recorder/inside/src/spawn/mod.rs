//! The birth of threads and processes.

mod birth;
mod fork;
mod request;

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::Action;
use pinball_engine::sys::Errno;

use self::request::Request;
use crate::calls::{Call, Outcome, Reply};
use crate::signals::{self, IGNORE};
use crate::task::Task;

pub const NATIVE_CHILD: &str =
    "a child of the process ran natively, and its output is not replayed";

impl Task {
    /// The first things that a new task does.
    fn welcome(&mut self, request: &Request) {
        self.settle_in(request);
        self.mailbox.set_mask(self.mask);
    }

    fn settle_in(&mut self, request: &Request) {
        self.clear_tid = if request.has(k::CLONE_CHILD_CLEARTID) { request.child_tid } else { 0 };
        if request.has(k::CLONE_CHILD_SETTID) {
            let _ = self.recorder.put(request.child_tid, &self.tid);
        }
        if request.flags & k::CLONE_CLEAR_SIGHAND != 0 {
            for signal in signals::catchable() {
                if self.process.actions[signal as usize].handler > IGNORE {
                    self.set_action(signal, Action::default());
                }
            }
        }
    }

    fn new_process_number(&self) -> u32 {
        self.recorder.log.control.last_process.fetch_add(1, Relaxed) + 1
    }
}

/// `fork`, `vfork`, `clone` and `clone3`.
pub fn clone(task: &mut Task, call: &Call) -> Reply {
    let (request, mut pidfd) = (Request::read(task, call)?, 0);
    let (is_thread, shares_memory) = (request.has(k::CLONE_THREAD), request.has(k::CLONE_VM));
    if shares_memory && !is_thread && !request.has(k::CLONE_VFORK) {
        return task.deny(
            "clone with CLONE_VM alone",
            Errno::EINVAL,
            "only threads and vfork children can share all memory",
        );
    } else if is_thread && (!shares_memory || task.process.borrows_memory) {
        return Err(Errno::EINVAL);
    } else if !is_thread
        && request.has(k::CLONE_FILES)
        && task.decline("a child with the same descriptors")
        || !task.mailbox.set_mask(!0)
    {
        return Ok(Outcome::NotStarted);
    }
    task.bury();
    let told = [(k::CLONE_PARENT_SETTID, request.parent_tid), (k::CLONE_PIDFD, request.pidfd)]
        .map(|(flag, at)| request.has(flag).then_some(at));
    let made = match (is_thread, shares_memory) {
        (true, _) => task.spawn_thread(request, &mut pidfd),
        (false, true) => task.spawn_borrower(request, &mut pidfd),
        (false, false) => task.fork(&request, &mut pidfd),
    };
    if made == Ok(0) {
        return Ok(Outcome::Logged);
    }
    task.mailbox.set_mask(task.mask);
    let id = made?;
    for (address, value) in told.into_iter().zip([id as u32, pidfd]) {
        address.inspect(|&address| _ = task.recorder.put(address, &value));
    }
    Ok(Outcome::Returned(id as i64))
}
