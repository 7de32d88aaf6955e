//! Samples where the guest is at even intervals of time, for a profile.
//!
//! The timer's handler fills a buffer while translated code runs, and only then. So the replay can
//! empty the buffer between two runs without a lock.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use linux_raw_sys::general::{ITIMER_REAL, SA_RESTART, SIG_UNBLOCK, SIGALRM};
use pinball_engine::fault::{Action, SignalInfo, UserContext};
use pinball_engine::handlers::{is_in_page_fault, locate, preempt};
use pinball_engine::sys::{self, Sysno};
use pinball_guest::{Count, GuestAddr};
use pinball_protocol::{SAMPLE_MICROSECONDS, Sample};

const CAPACITY: usize = 1 << 14;

/// The fields of a [`Sample`] each. A count of 0 is not known.
static SAMPLES: [[AtomicU64; 3]; CAPACITY] = [const { [const { AtomicU64::new(0) }; 3] }; CAPACITY];
static LENGTH: AtomicUsize = AtomicUsize::new(0);

/// Must come before the seccomp filter, which forbids both calls.
pub fn install_handler() {
    let mut action = Action::ours(on_timer);
    action.flags |= u64::from(SA_RESTART);
    let signals = 1_u64 << (SIGALRM - 1);
    // SAFETY: the handler touches only its statics, and asks the engine. The kernel only reads.
    unsafe {
        let _ = action.install(SIGALRM);
        let _ = sys::call(Sysno::rt_sigprocmask, [SIG_UNBLOCK.into(), sys::input(&signals), 0, 8]);
    }
}

/// The timers of CPU time fire only at the kernel's ticks, which are too few. This one follows the
/// clock, and its signals merge into one while the sandbox has no CPU.
pub fn set_timer(is_running: bool) {
    let interval = if is_running { SAMPLE_MICROSECONDS } else { 0 };
    let timer = [0, interval, 0, interval];
    // SAFETY: the kernel only reads.
    let _ = unsafe { sys::call(Sysno::setitimer, [ITIMER_REAL.into(), sys::input(&timer)]) };
}

/// Hands over the samples so far, and forgets them.
pub fn take(mut each: impl FnMut(Sample)) {
    for [address, count, is_in_fault] in &SAMPLES[..LENGTH.swap(0, Relaxed)] {
        let count = Some(count.load(Relaxed)).filter(|&count| count != 0);
        let (address, is_in_fault) =
            (GuestAddr(address.load(Relaxed)), is_in_fault.load(Relaxed) != 0);
        each(Sample { address, count: count.map(Count), is_in_fault });
    }
}

extern "C" fn on_timer(_: u32, _: &SignalInfo, interrupted: &mut UserContext) {
    // SAFETY: this is the kernel's argument.
    let Some((address, count)) = (unsafe { locate(interrupted) }) else { return };
    let length = LENGTH.load(Relaxed);
    if let Some(slot) = SAMPLES.get(length) {
        slot[0].store(address.0, Relaxed);
        slot[1].store(count.map_or(0, |count| count.0), Relaxed);
        // SAFETY: as above, and `locate` has found translated code.
        slot[2].store(unsafe { is_in_page_fault(interrupted) }.into(), Relaxed);
        LENGTH.store(length + 1, Relaxed);
    }
    if length > CAPACITY / 8 {
        // SAFETY: as above.
        unsafe { preempt(interrupted) };
    }
}
