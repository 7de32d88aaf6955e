//! Passes translations on to later processes of the recording that run the same program.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general::RLIMIT_FSIZE;
use pinball_engine::{Machine, Snapshot};
use pinball_guest::PAGE;
use pinball_link::{Control, SNAPSHOTS};

use crate::host::{files, hidden, limits};
use crate::memory::mapped_file::version_of;

/// The key of the program that this process loaded. A forked child has none, since its parent saves.
#[derive(Default)]
pub struct SharedTranslations(Option<u64>);

impl SharedTranslations {
    /// `low` is where the code cache lies, which translations depend on.
    pub fn of_program(fd: i32, low: u64) -> Self {
        Self(files::status(fd).ok().map(|status| version_of(&status).0 as u64 ^ low))
    }

    fn slot(&self, machine: &Machine, control: &'static Control) -> Option<&'static AtomicU64> {
        // Breakpoints are part of the translations.
        control.snapshots.slot(self.0.filter(|_| !machine.is_instrumented())?)
    }

    /// Must come before the guest's first instruction.
    pub fn adopt(&self, machine: &mut Machine, control: &'static Control) {
        if let Some(found @ 1..) = self.slot(machine, control).map(|slot| slot.load(Acquire)) {
            // SAFETY: `save` wrote that snapshot, in a process with the same image and layout.
            // Without it the guest is only slower.
            let _ = unsafe { machine.cache.adopt(hidden::control(), (found >> 32) * PAGE) };
        }
    }

    /// Must come when the guest will run no further.
    pub fn save(&self, machine: &mut Machine, control: &'static Control) {
        let is_tree = control.last_process.load(Relaxed) != 0;
        let Some(slot) = self.slot(machine, control).filter(|_| is_tree) else { return };
        let code_bytes = machine.cache.translated_bytes();
        if !Snapshot::is_worthwhile(code_bytes, slot.load(Relaxed) & 0xffff_ffff) {
            return;
        }
        let snapshot = machine.cache.snapshot(&mut machine.memory);
        let offset = SNAPSHOTS.start + control.snapshot_bytes.fetch_add(snapshot.size(), Relaxed);
        if offset + snapshot.size() <= SNAPSHOTS.end.min(limits::get(RLIMIT_FSIZE)[0])
            && snapshot.write(hidden::control(), offset).is_ok()
        {
            slot.store((offset / PAGE) << 32 | code_bytes, Release);
        }
    }
}
