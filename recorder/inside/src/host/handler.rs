//! Our real signal handler, and the real action that serves each of the guest's.
//!
//! The handler only leaves the signal in the thread's mailbox, and makes the thread come back to
//! its loop soon. It never allocates, and touches nothing that needs the turn.

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, SYNCHRONOUS, SignalInfo, UserContext};
use pinball_engine::{handlers, sys};

use super::signals::{self, ALWAYS_OPEN, DEFAULT, IGNORE, IGNORED_BY_DEFAULT, STOPPING, bit};
use super::{core_dump, detach_signal, doorbell, mailbox, stacks};

/// The flags that the kernel itself must act on.
const PASSED_ON: u64 = (k::SA_RESTART | k::SA_NOCLDSTOP | k::SA_NOCLDWAIT) as u64;

/// Whether our handler stands in for an action of the guest's. A signal that would kill the guest
/// is caught too, so that the end is logged at its exact count.
pub fn is_caught(signal: u32, guest: &Action) -> bool {
    let is_harmless = guest.handler == IGNORE
        || guest.handler == DEFAULT && bit(signal) & (IGNORED_BY_DEFAULT | STOPPING) != 0;
    !is_harmless || bit(signal) & ALWAYS_OPEN != 0
}

/// Sets the real action that serves a guest's. If the process `is_traced`, its tracer must learn of
/// harmless signals too.
pub fn install(signal: u32, guest: &Action, is_traced: bool) {
    let is_ignored = guest.handler == IGNORE;
    // A terminal treats a process differently if it ignores these.
    let must_stay = is_ignored && matches!(signal, k::SIGTTIN | k::SIGTTOU);
    let catches = is_caught(signal, guest) || is_traced && !must_stay;
    let real = if catches { Action::ours(on_signal) } else { *guest };
    let added = match signal {
        // With this flag, our signal shows whether the call that it interrupts can be restarted.
        detach_signal::SIGNAL => k::SA_RESTART,
        k::SIGCHLD if is_ignored && catches => k::SA_NOCLDWAIT,
        _ => 0,
    };
    let flags = real.flags | guest.flags & PASSED_ON | u64::from(added);
    // SAFETY: an action that is not caught runs no code. Our handler can run anywhere, on the signal
    // stack that every thread of ours has.
    let _ = unsafe { Action { flags, ..real }.install(signal) };
}

extern "C" fn on_signal(signal: u32, info: &SignalInfo, interrupted: &mut UserContext) {
    // SAFETY: the kernel has passed the context of this thread, which we return to.
    unsafe {
        if handlers::intercept_fault(info, interrupted) {
            return;
        }
        handlers::preempt(interrupted);
    }
    if SYNCHRONOUS.contains(&signal) && info.code > 0 && !mailbox::has_finished_call(interrupted) {
        panic!("signal {signal} at {:#x}, for the address {:#x}", interrupted.rip, info.fields[0]);
    }
    // SAFETY: the kernel has put `info` on the signal stack, which lies in this thread's block.
    let mailbox = unsafe { stacks::mailbox_around(sys::input(info)) };
    let asks_to_detach = detach_signal::matches(info);
    if asks_to_detach {
        mailbox.request_detach();
    } else if signals::is_unseen(info) {
        mailbox.note_doorbell();
    } else if !doorbell::matches(info) {
        mailbox.put_signal(info);
        signals::note_arrival(signal);
    } else if core_dump::assume_guest_state(mailbox, interrupted) {
        return;
    } else {
        mailbox.note_doorbell();
    }
    interrupted.mask |= !ALWAYS_OPEN;
    mailbox::cancel_call(interrupted);
    if asks_to_detach {
        interrupted.mask |= bit(signal);
        // SAFETY: this is the kernel's frame, and its mask has just been made as required.
        unsafe { detach_signal::return_without_sigreturn(interrupted) }
    }
}
