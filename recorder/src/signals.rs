//! The signals that are sent to `record` and meant for the program.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use pinball_link::Control;

use crate::Error;

/// They keep their effect on `record`, or tell of its own affairs. All others are passed on.
const OUR_OWN: [Signal; 5] = {
    use Signal::*;
    [SIGTTIN, SIGTTOU, SIGCHLD, SIGXFSZ, SIGPIPE]
};
/// A signal that was sent to the whole process group reaches the program within this time.
const SPREAD: Duration = Duration::from_millis(20);
/// In ticks of the time stamp counter, about a tenth of a second.
const JUST_NOW: u64 = 1 << 28;

/// While it lives, this thread and those that it starts have the signals blocked.
pub struct Blocked {
    set: SigSet,
    /// The mask before, which a program inherits.
    pub inherited: SigSet,
    stands_in: bool,
}

impl Blocked {
    pub fn new(stands_in: bool) -> Result<Self, Error> {
        // At the file size limit a write must fail, not kill us.
        let mut set = SigSet::from(Signal::SIGXFSZ);
        // Nor may any signal that the program sends to its process group.
        if stands_in {
            set = SigSet::all();
            set.remove(Signal::SIGTTIN);
            set.remove(Signal::SIGTTOU);
        }
        Ok(Self { set, inherited: set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?, stands_in })
    }

    /// A reader of them, for one recording. Of several readers, only one gets each signal.
    pub fn signals(&self) -> Result<Signals, Error> {
        let caught =
            SignalFd::with_flags(&self.set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Signals { caught, stands_in: self.stands_in, wants_end: false, wants_stop: false })
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // Those that are still pending were meant for a program that has ended.
        if let Ok(signals) = self.signals() {
            while let Ok(Some(_)) = signals.caught.read_signal() {}
        }
        // Nothing can be done about a failure.
        let _ = self.inherited.thread_set_mask();
    }
}

pub struct Signals {
    caught: SignalFd,
    pub stands_in: bool,
    pub wants_end: bool,
    /// A terminal or a user has just asked for a stop.
    pub wants_stop: bool,
}

impl Signals {
    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.caught.as_fd()
    }

    /// Passes on the signals that have not reached the program by themselves. A terminal's have,
    /// and so have those that a `recorded` process meant for it.
    /// `targets` are the first process or, once it has ended, those that are left.
    pub fn pass_on(&mut self, control: &Control, targets: &[Pid], recorded: &[Pid]) {
        while let Ok(Some(info)) = self.caught.read_signal() {
            let signal = info.ssi_signo as i32;
            if OUR_OWN.iter().any(|&own| own as i32 == signal) {
                continue;
            }
            self.wants_end |=
                matches!(signal, libc::SIGHUP | libc::SIGINT | libc::SIGQUIT | libc::SIGTERM);
            self.wants_stop = signal == libc::SIGTSTP;
            if info.ssi_code > 0 && signal != libc::SIGHUP
                || recorded.contains(&Pid::from_raw(info.ssi_pid as i32))
            {
                continue;
            }
            std::thread::sleep(SPREAD);
            // SAFETY: `rdtsc` has no effect.
            let now = unsafe { core::arch::x86_64::_rdtsc() };
            if now.wrapping_sub(control.signalled_at[signal as usize].swap(0, Relaxed)) > JUST_NOW {
                for pid in targets {
                    // SAFETY: it takes no pointer. nix's own call cannot send a real-time signal.
                    unsafe { libc::kill(pid.as_raw(), signal) };
                }
            }
        }
    }
}
