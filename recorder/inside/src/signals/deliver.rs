//! Decides what a signal does to the guest, as the kernel would.

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, Fault, SignalInfo};
use pinball_format::event::Kind;

use super::frame;
use crate::host::signals::{self, ALWAYS_OPEN, DEFAULT, IGNORE, STOPPING, UNBLOCKABLE, bit};
use crate::process::exit;
use crate::remote::tracee::{self, Cause};
use crate::state::{Suspended, Task};

/// Acts on every signal that waits for this thread. Returns whether a handler is now to run.
/// `end_call` ends the call that the thread is suspended in, for a signal with that action.
pub fn deliver_pending(task: &mut Task, end_call: fn(&mut Task, Suspended, &Action)) -> bool {
    let mut has_entered = false;
    loop {
        let (thread, space) = (&mut *task.thread, &mut *task.space);
        let mask = thread.temporary_mask.unwrap_or(thread.mask);
        let unblocked = thread.held.iter().position(|info| bit(info.signal) & mask == 0);
        let next = unblocked.map(|at| thread.held.remove(at));
        let Some(info) = next.or_else(|| thread.mailbox.take_signal()) else { return has_entered };
        space.schedule.note_signal(space.guest.count());
        space.guest.may_have_news = true;
        let passed =
            if bit(info.signal) & mask == 0 { ask_tracer(task, &info) } else { Some(info) };
        if let Some(info) = passed.filter(|info| needs_delivery(task, info, mask)) {
            if let Some(call) = task.thread.suspended.take() {
                end_call(task, call, &task.space.process.action(info.signal));
            }
            deliver(task, &info, None);
            has_entered = true;
        }
        task.thread.temporary_mask = None;
        task.thread.mailbox.set_mask(task.thread.mask);
    }
}

/// The signal that a tracer puts in place of this one, if any.
fn ask_tracer(task: &mut Task, info: &SignalInfo) -> Option<SignalInfo> {
    match task.thread.tracee {
        Some(_) => tracee::stop(task, Cause::Signal(*info), tracee::position_of(task)).signal,
        None => Some(*info),
    }
}

/// Deals with a signal that is blocked, ignored or stops the process. Returns true for any other.
fn needs_delivery(task: &mut Task, info: &SignalInfo, mask: u64) -> bool {
    let (signal, process) = (info.signal, &task.space.process);
    let handler = process.action(signal).handler;
    let stops = handler == DEFAULT && bit(signal) & (STOPPING | bit(k::SIGSTOP)) != 0;
    if bit(signal) & mask != 0 || signal == k::SIGKILL || stops && task.thread.tracee.is_none() {
        put_back(task, *info, stops && bit(signal) & mask == 0);
    } else if stops {
        tracee::stop_group(task, signal);
    } else {
        return handler > IGNORE || process.is_fatal(signal);
    }
    false
}

/// Leaves a signal pending, since the mask or the action has changed after we caught it.
fn put_back(Task { thread, space }: &mut Task, mut info: SignalInfo, stops_now: bool) {
    // While another thread is traced we would only catch it again.
    if stops_now && space.process.is_traced() {
        info.signal = k::SIGSTOP;
    }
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
    match ask_tracer(task, info) {
        Some(passed) if passed.signal == info.signal => deliver(task, &passed, fault),
        other => task.thread.held.extend(other),
    }
    task.thread.mailbox.set_mask(task.thread.mask);
}

/// Enters the signal's handler, or ends the process if it has none.
pub fn deliver(task: &mut Task, info: &SignalInfo, fault: Option<Fault>) {
    let (signal, action) = (info.signal, task.space.process.action(info.signal));
    task.note_preemption();
    let address = fault.map(|it| it.address.0);
    task.guest().log_event(Kind::Signal { number: signal as u8, code: info.code, fault: address });
    if action.handler == DEFAULT {
        exit::kill_process(task, info);
    }
    let (thread, space) = (&mut *task.thread, &mut *task.space);
    if action.flags & u64::from(k::SA_RESETHAND) != 0 {
        space.process.set_action(signal, Action { handler: DEFAULT, ..action });
    }
    let entry = frame::Entry { action: &action, info, fault: fault.unwrap_or_default() };
    if frame::enter_handler(&mut space.guest, thread, space.host_xsave, &entry).is_err() {
        if signal == k::SIGSEGV {
            exit::kill_process(task, info);
        }
        return deliver_fault(task, Fault::GENERAL);
    }
    let itself = if action.flags & u64::from(k::SA_NODEFER) == 0 { bit(signal) } else { 0 };
    let interrupted = thread.temporary_mask.take().unwrap_or(thread.mask);
    thread.mask = (interrupted | action.mask | itself) & !UNBLOCKABLE;
    thread.tracee.iter_mut().for_each(|it| (it.has_entered_handler, it.last_call) = (true, None));
}

/// Does what `sigaction` does.
pub fn set_action(Task { thread, space }: &mut Task, signal: u32, action: Action) {
    space.process.set_action(signal, action);
    let owner = space.process.actions_owner;
    let sharing = space.others.iter_mut().filter(|other| other.actions_owner == owner);
    sharing.for_each(|other| other.note_action(signal, action));
    if action.handler == IGNORE {
        thread.held.retain(|info| info.signal != signal);
    }
}
