//! Has the kernel find the guest's registers in every thread when it writes a core file.
//!
//! Each thread returns from our signal handler with those registers. The dying one has its fatal
//! signal pending by then. Each of the others must find a jump to itself at its `rip`.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use pinball_engine::fault::{SignalInfo, UserContext};
use pinball_engine::sys::{self, Sysno};
use pinball_engine::vector::part;
use pinball_guest::registers::flags;

use super::ids::Id;
use super::mailbox::Mailbox;
use super::signals::{self, bit};
use super::{doorbell, futex};

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;
/// How long the other threads may take, since one may be in a call that no signal ends.
const PATIENCE_MS: u32 = 500;

/// The fatal signal, once the process is dying, and the thread that gets it.
static FATAL: AtomicPtr<SignalInfo> = AtomicPtr::new(core::ptr::null_mut());
static DYING: AtomicU32 = AtomicU32::new(0);

/// Ends the process by a signal. It returns only if the calling thread cannot be reached.
///
/// # Safety
/// The `saved` registers of the calling thread and of `others` must be right, and stay so. Each of
/// the others must stay where it is if it runs natively from there.
pub unsafe fn dump(info: &SignalInfo, others: &[&Mailbox]) {
    let (pid, tid) = (Id::Process.get(), Id::Thread.get());
    DYING.store(tid, Relaxed);
    FATAL.store(core::ptr::from_ref(info).cast_mut(), Release);
    others.iter().for_each(|other| doorbell::ring(pid, Some(other.tid.load(Relaxed))));
    for _ in 0..PATIENCE_MS {
        let is_done = others.iter().all(|other| other.tid.load(Acquire) == 0);
        // A thread says so just before it leaves the handler, so this comes after the test.
        futex::sleep(if is_done && others.is_empty() { 0 } else { 2 });
        if is_done {
            break;
        }
    }
    signals::set_real_mask(!bit(super::detach_signal::SIGNAL));
    doorbell::ring(pid, Some(tid));
}

/// Part of the handler: returns whether the process is dying, and the thread now has its place.
pub(super) fn assume_guest_state(mailbox: &Mailbox, interrupted: &mut UserContext) -> bool {
    // SAFETY: both pointers are null or valid, by the promise made to `dump`.
    let (Some(fatal), Some((registers, xmm))) =
        (unsafe { (FATAL.load(Acquire).as_ref(), mailbox.saved.load(Relaxed).as_ref()) })
    else {
        return false;
    };
    interrupted.general = UserContext::GENERAL_ORDER.map(|number| registers.general[number]);
    (interrupted.rip, interrupted.rflags) = (registers.rip, registers.rflags & !flags::TRAP);
    // SAFETY: the frame has its vector registers there, and our code uses neither FS nor GS.
    unsafe {
        ((interrupted.vectors + part::XMM.start as u64) as *mut [u8; 256]).write(*xmm);
        let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_FS, registers.fs_base]);
        let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_GS, registers.gs_base]);
    }
    interrupted.mask = !0;
    if DYING.load(Relaxed) == Id::Thread.get() {
        signals::set_ignored(fatal.signal, false);
        signals::queue(Id::Thread.get(), fatal);
        interrupted.mask = !bit(fatal.signal);
    }
    mailbox.tid.store(0, Release);
    true
}
