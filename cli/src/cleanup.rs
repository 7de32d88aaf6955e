//! Removes a command's temporary directories when a signal ends it.

use std::sync::Once;
use std::{fs, io, thread};

use nix::sys::signal::{SigSet, SigmaskHow};
use pinball_format::Scratch;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// For a command that writes files. It starts a thread, so `record --attach` cannot use it.
pub fn on_signals() {
    static STARTED: Once = Once::new();
    // If it cannot be set up, the command works all the same.
    STARTED.call_once(|| _ = start());
}

fn start() -> io::Result<()> {
    // What `nohup` has had us ignore must stay ignored, also for a program that we record.
    let status = fs::read_to_string("/proc/self/status")?;
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = u64::from_str_radix(ignored.unwrap_or("0").trim(), 16).unwrap_or(0);
    let handled = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ];
    let handled = handled.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
    let mut signals = Signals::new([0; 0])?;
    let handle = signals.handle();
    // The recorder takes signals by blocking them, so this thread must not accept any itself.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let spawned = thread::Builder::new().spawn(move || {
        // At the limit on a file's size, the write fails and the command says so.
        if let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) {
            Scratch::remove_all_then(|| _ = emulate_default_handler(signal));
        }
    });
    mask.thread_set_mask()?;
    spawned?;
    { handled }.try_for_each(|signal| handle.add_signal(signal))
}
