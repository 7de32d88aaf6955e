//! The end of threads and processes.

use alloc::format;
use core::convert::Infallible;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::SIGABRT;
use pinball_engine::fault::{SYNCHRONOUS, SignalInfo};
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{Ending, Kind, RAN_NATIVELY, Topic};
use pinball_guest::GuestAddr;
use pinball_link::Message;

use super::core_file;
use crate::host::{futex, signals};
use crate::memory::Guest;
use crate::remote::tracee;
use crate::state::{AddressSpace, Task, Thread};

/// Logs the end of the current process. The caller must then end it, or leave the recording.
pub fn log_end(task: &mut Task, ending: Ending) {
    task.guest().stop_lanes();
    if task.space.process.borrows_memory {
        clear_tid(&mut task.space.guest, task.thread);
    } else {
        note_survivors(&mut task.space);
    }
    let AddressSpace { guest, range, process, translations, sharers, is_orphaned, .. } =
        &mut *task.space;
    range.before_end(guest, task.thread.ids());
    guest.log_event(Kind::End(ending));
    if !process.borrows_memory {
        sharers.iter().for_each(|sharer| guest.log_event(Kind::Death(sharer.id)));
        guest.log.channel.close();
        // A program that has crashed may have written over its translations first.
        if !matches!(ending, Ending::Signal(signal) if is_crash(signal.into())) {
            translations.save(&mut guest.machine, guest.log.control);
        }
        *is_orphaned = true;
    }
    task.space.current_sharer().into_iter().for_each(|sharer| sharer.has_ended = true);
    let status = match ending {
        Ending::Code(code) => Some(u32::from(code) << 8),
        Ending::Signal(signal) => Some(signal.into()),
        _ => None,
    };
    tracee::note_process_end(task, status);
}

fn is_crash(signal: u32) -> bool {
    signal == SIGABRT || SYNCHRONOUS.contains(&signal)
}

/// Tells the user of children that stay in this memory after its owner has left it.
pub fn note_survivors(space: &mut AddressSpace) {
    space.reap_sharers();
    let AddressSpace { guest, sharers, .. } = space;
    for sharer in sharers.iter().filter(|sharer| !sharer.is_leaving) {
        let text = format!(
            "the rest of process {} {RAN_NATIVELY}: it outlived the process whose memory it shares",
            sharer.id.process
        );
        guest.note(Topic::Native, text);
    }
}

pub fn exit_process(task: &mut Task, status: u8) -> ! {
    log_end(task, Ending::Code(status));
    let log = &mut task.guest().log;
    // The kernel takes milliseconds to free our memory, in which the supervisor can fill the cache.
    if log.control.last_process.load(Relaxed) == 0 {
        log.channel.tell(&Message::LastSave, None);
    }
    // SAFETY: the call does not use the heap.
    unsafe { leave(task, || sys::exit(status)) }
}

/// Ends the process as the signal's default action does.
pub fn kill_process(task: &mut Task, info: &SignalInfo) -> ! {
    let signal = info.signal;
    tracee::announce_exit(task, signal, tracee::Position::BetweenCalls);
    log_end(task, Ending::Signal(signal as u8));
    core_file::dump_if_wanted(task, info);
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
    clear_tid(guest, thread);
}

fn clear_tid(guest: &mut Guest, thread: &Thread) {
    if thread.clear_tid != GuestAddr::NULL && guest.put(thread.clear_tid, &0u32).is_ok() {
        futex::wake_one(guest.for_kernel(thread.clear_tid.span(4)));
    }
}

pub fn exit_thread(task: &mut Task, status: u8) -> ! {
    tracee::note_thread_exit(task, u32::from(status) << 8);
    task.space.log_death(task.thread.id);
    task.space.process.live_threads -= 1;
    task.space.lanes.note_exit(task.thread.id.thread);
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
