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
    /// Only a page that is read is stored, and a window may have dropped what others have read.
    must_read_pages: bool,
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
        let adopted = SnapshotPlace::from_word(word.load(Acquire));
        let must_read_pages = matches!(settings.checkpointing, Checkpointing::Periodic(_));
        let this = Self { slot, adopted, must_read_pages };
        if adopted.size != 0 {
            let (fd, provenance) = (hidden::control(), this.provenance_of(adopted));
            // SAFETY: `save` wrote that snapshot, with the same build and key. Without it the guest
            // is only slower.
            let _ = unsafe { guest.machine.adopt_translations(fd, adopted.offset, provenance) };
        }
        this
    }

    fn provenance_of(&self, snapshot: SnapshotPlace) -> Provenance {
        match snapshot.has_old_tags || self.must_read_pages {
            true => Provenance::EarlierRun,
            false => Provenance::ThisRun,
        }
    }

    /// Must come when the guest will run no further.
    pub fn save(&self, machine: &mut Machine, control: &'static Control) {
        let Some(slot) = self.slot.filter(|_| !machine.is_instrumented()) else { return };
        let has_others = control.last_process.load(Relaxed) != 0;
        if has_others && !self.must_read_pages {
            self.share_tags(machine, slot);
        }
        if (has_others || control.has_cache.load(Relaxed)) && machine.cache.has_grown() {
            self.replace_snapshot(machine, control, slot);
        }
    }

    /// Spares later processes the reading and hashing of the pages that this one has confirmed.
    fn share_tags(&self, Machine { cache, memory, .. }: &mut Machine, slot: &AtomicU64) {
        let (tags, word) = (cache.new_tags(memory), slot.load(Acquire));
        let latest @ SnapshotPlace { offset, size, .. } = SnapshotPlace::from_word(word);
        if !tags.is_empty()
            && offset == self.adopted.offset
            && can_write_up_to(offset + size)
            && Snapshot::retag(hidden::control(), offset, self.provenance_of(latest), &tags).is_ok()
        {
            let tagged = SnapshotPlace { has_old_tags: false, ..latest };
            let _ = slot.compare_exchange(word, tagged.to_word(), Release, Relaxed);
        }
    }

    fn replace_snapshot(&self, machine: &mut Machine, control: &Control, slot: &AtomicU64) {
        let latest = SnapshotPlace::from_word(slot.load(Relaxed));
        let snapshot = machine.cache.snapshot(&mut machine.memory);
        let (size, live_bytes) = (snapshot.size(), snapshot.live_bytes);
        let is_unrivalled = latest.offset == self.adopted.offset
            || Snapshot::is_worthwhile(live_bytes, latest.live_bytes);
        if !snapshot.is_better || !is_unrivalled {
            return;
        }
        let offset = SNAPSHOTS.start + control.snapshot_bytes.fetch_add(size, Relaxed);
        if can_write_up_to(offset + size) && snapshot.write(hidden::control(), offset).is_ok() {
            let place =
                SnapshotPlace { offset, size, live_bytes, has_old_tags: false, is_new: true };
            slot.store(place.to_word(), Release);
        }
    }
}

fn can_write_up_to(end: u64) -> bool {
    end <= SNAPSHOTS.end.min(limits::get(RLIMIT_FSIZE)[0])
}
