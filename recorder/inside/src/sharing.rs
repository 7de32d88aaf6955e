//! Passes translations on to later processes of the recording that run the same program.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general::RLIMIT_FSIZE;
use pinball_engine::Snapshot;
use pinball_engine::layout::PAGE;
use pinball_link::Control;

use crate::kernel;
use crate::recorder::Recorder;

/// The memory that all snapshots of a recording may take.
const MOST_BYTES: u64 = 512 << 20;

/// The key of the program that this process loaded; 0 in a forked child, whose parent saves.
#[derive(Default)]
pub struct Sharing(pub u64);

impl Recorder {
    fn snapshot_slot(&self) -> Option<&'static AtomicU64> {
        // Breakpoints are part of the translations.
        let key =
            Some(self.sharing.0).filter(|&key| key != 0 && !self.machine.is_instrumented())?;
        let slots = &self.log.control.snapshots;
        let mut probed = slots.iter().cycle().skip(key as usize % slots.len()).take(slots.len());
        probed
            .find(|[owner, _]| {
                owner.compare_exchange(0, key, Relaxed, Relaxed).err().is_none_or(|it| it == key)
            })
            .map(|[_, slot]| slot)
    }

    pub fn adopt_translations(&mut self, control: i32) {
        if let Some(found @ 1..) = self.snapshot_slot().map(|slot| slot.load(Acquire)) {
            // SAFETY: a process of this recording wrote the snapshot, with this image and layout.
            // If this fails, the program is only slower.
            let _ = unsafe { self.machine.cache.adopt(control, (found >> 32) * PAGE) };
        }
    }

    /// Must come when the guest will run no further.
    pub fn save_translations(&mut self, control: i32) {
        let (shared, code_bytes) = (self.log.control, self.machine.cache.translated_bytes());
        let Some(slot) = self.snapshot_slot().filter(|_| shared.last_process.load(Relaxed) != 0)
        else {
            return;
        };
        let known = slot.load(Relaxed) & 0xffff_ffff;
        if !Snapshot::is_worthwhile(code_bytes, known) {
            return;
        }
        let snapshot = self.machine.cache.snapshot(&mut self.machine.memory);
        let offset =
            Control::SIZE as u64 + shared.snapshot_bytes.fetch_add(snapshot.size(), Relaxed);
        if offset + snapshot.size() <= MOST_BYTES.min(kernel::limit(RLIMIT_FSIZE)[0])
            && snapshot.write(control, offset).is_ok()
        {
            slot.store((offset / PAGE) << 32 | code_bytes, Release);
        }
    }
}
