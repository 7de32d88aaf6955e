//! Our real signal handler, and the real action that serves each of the guest's.
//!
//! The handler only leaves the signal in the thread's mailbox, and makes the thread come back to
//! its loop soon. It never allocates, and touches nothing that needs the turn.

use linux_raw_sys::general as k;
use pinball_engine::fault::{Action, SYNCHRONOUS, SignalInfo, UserContext};
use pinball_engine::{handlers, sys};

use super::signals::{self, ALWAYS_OPEN, DEFAULT, IGNORE, IGNORED_BY_DEFAULT, STOPPING, bit};
use super::{detach_signal, mailbox, stacks};

/// The flags that the kernel itself must act on.
const PASSED_ON: u64 = (k::SA_RESTART | k::SA_NOCLDSTOP | k::SA_NOCLDWAIT) as u64;

/// Whether our handler stands in for an action of the guest's. A signal that would kill the guest
/// is caught too, so that the end is logged at its exact count.
pub fn is_caught(signal: u32, guest: &Action) -> bool {
    let is_harmless = guest.handler == IGNORE
        || guest.handler == DEFAULT && bit(signal) & (IGNORED_BY_DEFAULT | STOPPING) != 0;
    !is_harmless || bit(signal) & ALWAYS_OPEN != 0
}

/// Sets the real action that serves a guest's.
pub fn install(signal: u32, guest: &Action) {
    let real = if is_caught(signal, guest) { Action::ours(on_signal) } else { *guest };
    // With this flag, the detach signal shows whether the call that it interrupts can be restarted.
    let restarts = signal == detach_signal::SIGNAL && detach_signal::is_expected();
    let flags =
        real.flags | guest.flags & PASSED_ON | if restarts { k::SA_RESTART.into() } else { 0 };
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
    } else {
        mailbox.put_signal(info);
    }
    interrupted.mask |= !ALWAYS_OPEN;
    signals::note_arrival(signal);
    mailbox::cancel_call(interrupted);
    if asks_to_detach {
        interrupted.mask |= bit(signal);
        // SAFETY: this is the kernel's frame, and its mask has just been made as required.
        unsafe { detach_signal::return_without_sigreturn(interrupted) }
    }
}
