//! Passes translations on to later processes that run the same program, in this recording and,
//! through the supervisor, in later ones.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general::RLIMIT_FSIZE;
use pinball_engine::{Machine, Provenance, Snapshot};
use pinball_link::{Checkpointing, Control, Message, SNAPSHOTS, Settings, SnapshotPlace};

use crate::host::{hidden, limits};
use crate::memory::Guest;

/// What this process knows of its program's snapshot. A forked child has none, since its parent saves.
#[derive(Default)]
pub struct SharedTranslations {
    slot: Option<&'static AtomicU64>,
    adopted: SnapshotPlace,
    /// Several processes have had to confirm the snapshot by hashes. Saved again, it has their tags.
    wants_tags: bool,
}

impl SharedTranslations {
    /// Must come before the guest's first instruction.
    pub fn adopt(guest: &mut Guest, key: u64, settings: &Settings) -> Self {
        // Breakpoints are part of the translations.
        let slot =
            guest.log.control.snapshots.slot(key).filter(|_| !guest.machine.is_instrumented());
        let Some(word) = slot else { return Self::default() };
        if word.load(Relaxed) == 0 {
            guest.log.channel.request(|stream| Message::LoadTranslations(stream, key));
        }
        let word = word.fetch_or(SnapshotPlace::ADOPTED, Acquire);
        let adopted = SnapshotPlace::from_word(word);
        // Only a page that is read is stored, and a window may have dropped what others have read.
        let is_window = matches!(settings.checkpointing, Checkpointing::Periodic(_));
        let provenance = match adopted.is_cached || is_window {
            true => Provenance::EarlierRun,
            false => Provenance::ThisRun,
        };
        if adopted.size != 0 {
            // SAFETY: `save` wrote that snapshot, with the same build and key. Without it the guest
            // is only slower.
            let _ = unsafe {
                guest.machine.adopt_translations(hidden::control(), adopted.offset, provenance)
            };
        }
        Self { slot, adopted, wants_tags: adopted.is_cached && word & SnapshotPlace::ADOPTED != 0 }
    }

    /// Must come when the guest will run no further.
    pub fn save(&self, machine: &mut Machine, control: &'static Control) {
        let Some(slot) = self.slot.filter(|_| !machine.is_instrumented()) else { return };
        let has_takers = control.last_process.load(Relaxed) != 0 || control.has_cache.load(Relaxed);
        let latest = SnapshotPlace::from_word(slot.load(Relaxed));
        let wants_tags = self.wants_tags && latest.is_cached;
        if !has_takers || !wants_tags && !machine.cache.has_grown() {
            return;
        }
        let snapshot = machine.cache.snapshot(&mut machine.memory);
        let (size, live_bytes) = (snapshot.size(), snapshot.live_bytes);
        let is_better = snapshot.is_better
            && (latest == self.adopted || Snapshot::is_worthwhile(live_bytes, latest.live_bytes));
        if !is_better && !wants_tags {
            return;
        }
        let offset = SNAPSHOTS.start + control.snapshot_bytes.fetch_add(size, Relaxed);
        if offset + size <= SNAPSHOTS.end.min(limits::get(RLIMIT_FSIZE)[0])
            && snapshot.write(hidden::control(), offset).is_ok()
        {
            let place =
                SnapshotPlace { offset, size, live_bytes, is_cached: false, is_new: is_better };
            slot.store(place.to_word(), Release);
        }
    }
}
