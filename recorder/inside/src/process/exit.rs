//! The end of threads and processes.

use core::convert::Infallible;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{Ending, Kind};
use pinball_guest::GuestAddr;

use crate::host::{futex, signals};
use crate::memory::Guest;
use crate::state::{AddressSpace, Task, Thread};

/// Logs the end of the current process. The caller must then end it, or leave the recording.
pub fn log_end(task: &mut Task, ending: Ending) {
    let AddressSpace { guest, range, process, translations, .. } = &mut *task.space;
    range.before_end(guest, task.thread.ids());
    guest.log_event(Kind::End(ending));
    if !process.borrows_memory {
        guest.log.channel.close();
        translations.save(&mut guest.machine, guest.log.control);
    }
}

pub fn exit_process(task: &mut Task, status: u8) -> ! {
    log_end(task, Ending::Code(status));
    // SAFETY: the call does not use the heap.
    unsafe { leave(task, || sys::exit(status)) }
}

/// Ends the process as the signal's default action does.
pub fn kill_process(task: &mut Task, signal: u32) -> ! {
    log_end(task, Ending::Signal(signal as u8));
    // SAFETY: the calls do not use the heap.
    unsafe { leave(task, || signals::die_by(signal)) }
}

/// Ends the process. One that borrows its memory must first pass the turn to those that stay there.
///
/// # Safety
/// `end` must not use the heap.
unsafe fn leave(task: &mut Task, end: impl FnOnce() -> Infallible) -> ! {
    if task.space.process.borrows_memory {
        let place = task.end_turn();
        // SAFETY: the caller's promise.
        unsafe { task.space.release(place, end) }
    }
    match end() {}
}

/// Does to memory what the kernel would for a thread that exits while others go on.
pub fn release_futexes(guest: &mut Guest, thread: &Thread) {
    thread.robust_list().abandon(guest, thread.tid);
    if thread.clear_tid != GuestAddr::NULL && guest.put(thread.clear_tid, &0u32).is_ok() {
        futex::wake_one(guest.for_kernel(thread.clear_tid.span(4)));
    }
}

pub fn exit_thread(task: &mut Task, status: u8) -> ! {
    task.space.log_death(task.thread.id);
    task.space.process.live_threads -= 1;
    task.thread.mailbox.tid.store(0, Relaxed);
    let place = task.space.schedule.pick();
    // SAFETY: the call uses no memory.
    unsafe {
        task.space.release(place, || {
            loop {
                let _ = sys::call(Sysno::exit, [status.into()]);
            }
        })
    }
}
