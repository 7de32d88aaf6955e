//! Decides what a signal does to the guest, as the kernel would.

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, Fault, SignalInfo};
use pinball_format::event::Kind;

use super::frame;
use crate::host::signals::{self, ALWAYS_OPEN, DEFAULT, IGNORE, STOPPING, UNBLOCKABLE, bit};
use crate::process::exit;
use crate::state::{Process, Task, Thread};

/// Acts on every signal that waits for this thread. Returns whether a handler is now to run.
pub fn deliver_pending(task: &mut Task) -> bool {
    let mut has_entered = false;
    loop {
        let (thread, space) = (&mut *task.thread, &mut *task.space);
        let mask = thread.temporary_mask.unwrap_or(thread.mask);
        let unblocked = thread.held.iter().position(|info| bit(info.signal) & mask == 0);
        let next = unblocked.map(|at| thread.held.remove(at));
        let Some(info) = next.or_else(|| thread.mailbox.take_signal()) else { return has_entered };
        space.schedule.note_signal(space.guest.count());
        space.guest.may_have_news = true;
        let handler = space.process.action(info.signal).handler;
        if bit(info.signal) & mask != 0 || handler == DEFAULT && bit(info.signal) & STOPPING != 0 {
            put_back(thread, info);
        } else if handler > IGNORE || space.process.is_fatal(info.signal) {
            deliver(task, &info, None);
            has_entered = true;
        }
        task.thread.temporary_mask = None;
        task.thread.mailbox.set_mask(task.thread.mask);
    }
}

/// Leaves a signal pending, since the mask or the action has changed after we caught it.
fn put_back(thread: &mut Thread, info: SignalInfo) {
    if bit(info.signal) & ALWAYS_OPEN == 0 {
        signals::queue(thread.tid, &info);
    } else if thread.held.iter().all(|held| held.signal != info.signal) {
        thread.held.push(info);
    }
}

/// Delivers a signal that an instruction raised.
pub fn deliver_fault(task: &mut Task, fault: Fault) {
    let mut info = signals::bare_info(fault.signal, fault.code);
    info.fields[0] = fault.address.0;
    force(task, &info, Some(fault));
}

/// Delivers a signal that cannot wait. If it is blocked or ignored, it kills.
pub fn force(task: &mut Task, info: &SignalInfo, fault: Option<Fault>) {
    let action = task.space.process.action(info.signal);
    if task.thread.mask & bit(info.signal) != 0 || action.handler == IGNORE {
        task.space.process.set_action(info.signal, Action { handler: DEFAULT, ..action });
    }
    deliver(task, info, fault);
    task.thread.mailbox.set_mask(task.thread.mask);
}

/// Enters the signal's handler, or ends the process if it has none.
pub fn deliver(task: &mut Task, info: &SignalInfo, fault: Option<Fault>) {
    let (signal, action) = (info.signal, task.space.process.action(info.signal));
    task.abort_restartable_sequence();
    let address = fault.map(|it| it.address.0);
    task.guest().log_event(Kind::Signal { number: signal as u8, code: info.code, fault: address });
    if action.handler == DEFAULT {
        exit::kill_process(task, signal);
    }
    let (thread, space) = (&mut *task.thread, &mut *task.space);
    if action.flags & u64::from(k::SA_RESETHAND) != 0 {
        space.process.set_action(signal, Action { handler: DEFAULT, ..action });
    }
    let entry = frame::Entry { action: &action, info, fault: fault.unwrap_or_default() };
    if frame::enter_handler(&mut space.guest, thread, space.host_xsave, &entry).is_err() {
        if signal == k::SIGSEGV {
            exit::kill_process(task, signal);
        }
        return deliver_fault(task, Fault::GENERAL);
    }
    let itself = if action.flags & u64::from(k::SA_NODEFER) == 0 { bit(signal) } else { 0 };
    let interrupted = thread.temporary_mask.take().unwrap_or(thread.mask);
    thread.mask = (interrupted | action.mask | itself) & !UNBLOCKABLE;
}

/// Does what `sigaction` does.
pub fn set_action(process: &mut Process, thread: &mut Thread, signal: u32, action: Action) {
    process.set_action(signal, action);
    if action.handler == IGNORE {
        thread.held.retain(|info| info.signal != signal);
    }
}
