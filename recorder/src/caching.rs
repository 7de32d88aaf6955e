//! Moves translations and compressed pieces between a recording and the user's cache.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Weak};
use std::thread::{Builder, JoinHandle};

use nix::fcntl::{FallocateFlags, fallocate};
use pinball_cache::{Cache, Kind};
use pinball_engine::Snapshot;
use pinball_engine::cpuid::Level;
use pinball_engine::layout::Layout;
use pinball_format::PieceCache;
use pinball_images::cache_key;
use pinball_link::{COPIES, LARGE_PIECE, SNAPSHOTS, SnapshotPlace};

use crate::launch::Launch;
use crate::shared::ControlPage;

/// A position in the control file, whose own offset the recorded processes share.
struct Cursor<'a>(&'a File, u64);

impl Write for Cursor<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_at(bytes, self.1).inspect(|&written| self.1 += written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Puts the cache's snapshot for a key into the control file, or notes that there is none.
pub fn load_translations(cache: Option<&Cache>, control: &ControlPage, key: u64) {
    let Some(slot) = control.snapshots.slot(key).filter(|it| it.load(Relaxed) == 0) else { return };
    let load = |cache: &Cache| {
        let (mut offset, key) = (0, cache_key(key));
        let size = cache.copy(Kind::Translations, key, |size| {
            offset = SNAPSHOTS.start + control.snapshot_bytes.fetch_add(size, Relaxed);
            (offset + size <= SNAPSHOTS.end).then_some(Cursor(control.file(), offset))
        })?;
        Some(SnapshotPlace { offset, size, is_cached: true, ..SnapshotPlace::default() })
    };
    slot.store(cache.and_then(load).unwrap_or_default().to_word(), Release);
}

/// Lets a recording use the cache's translations. Those that its first process is likely to ask for
/// are loaded now, while that is still starting.
pub fn offer_translations(cache: &Cache, Launch { control, path, .. }: &Launch, level: Level) {
    control.has_cache.store(true, Relaxed);
    if let Ok(file) = path.canonicalize() {
        let key = Snapshot::key(file.as_os_str().as_bytes(), Layout::USUAL, level);
        load_translations(Some(cache), control, key);
    }
}

/// A thread that fills the cache while the pinball is being finished. Dropping it waits for that.
pub struct Keeper {
    thread: Option<JoinHandle<()>>,
    control: Weak<ControlPage>,
}

impl Keeper {
    /// No guest may run any more. Without a thread, nothing is kept.
    pub fn start(cache: &Arc<Cache>, control: &Arc<ControlPage>) -> Self {
        let (cache, shared) = (Arc::clone(cache), Arc::clone(control));
        let thread = Builder::new().spawn(move || keep_translations(&cache, &shared)).ok();
        Self { thread, control: Arc::downgrade(control) }
    }

    /// Frees the copies of libraries, which would take the thread milliseconds at its end. All that is
    /// needed of them must have been stored.
    pub fn finish(self) {
        if let Some(control) = self.control.upgrade() {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let (start, end) = (COPIES.start.cast_signed(), COPIES.end.cast_signed());
            let _ = fallocate(control.file(), hole, start, end - start);
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // The cache changes nothing but the time, even if this has panicked.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Keeps the snapshots that are better than the cache's.
fn keep_translations(cache: &Cache, control: &ControlPage) {
    for (key, word) in control.snapshots.entries() {
        if let SnapshotPlace { offset, size, is_new: true, .. } = SnapshotPlace::from_word(word)
            // SAFETY: a snapshot is listed once it has been written, and no guest runs any more.
            && let Ok(contents) = unsafe { control.part(offset, size as usize) }
        {
            cache.write(Kind::Translations, cache_key(key), contents.as_ref());
        }
    }
}

/// The cache's pieces.
pub struct Pieces<'a>(pub &'a Cache);

impl PieceCache for Pieces<'_> {
    fn find(&self, key: u128) -> Option<Vec<u8>> {
        self.0.read(Kind::Piece, key, LARGE_PIECE)
    }

    fn keep(&self, key: u128, stored: &[u8]) {
        self.0.write(Kind::Piece, key, stored);
    }
}
