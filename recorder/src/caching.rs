//! Moves translations and compressed pieces between a recording and the user's cache.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::thread::{Builder, JoinHandle};

use pinball_cache::{Cache, Kind};
use pinball_format::PieceCache;
use pinball_images::cache_key;
use pinball_link::{SNAPSHOTS, SnapshotPlace};

use crate::shared::ControlPage;

/// A position in the control file, whose own offset the recorded processes share.
struct Cursor<'a>(&'a File, u64);

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&read| self.1 += read as u64)
    }
}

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
        let size = cache.read_with(Kind::Translations, key, |size| {
            offset = SNAPSHOTS.start + control.snapshot_bytes.fetch_add(size, Relaxed);
            (offset + size <= SNAPSHOTS.end).then_some(Cursor(control.file(), offset))
        })?;
        Some(SnapshotPlace { offset, size, is_cached: true, ..SnapshotPlace::default() })
    };
    slot.store(cache.and_then(load).unwrap_or_default().to_word(), Release);
}

/// A thread that fills the cache while the pinball is being synced. Dropping it waits for that.
pub struct Keeper(Option<JoinHandle<()>>);

impl Keeper {
    /// No recorded process may be left. Without a thread, nothing is kept.
    pub fn start(cache: Cache, control: ControlPage) -> Self {
        Self(Builder::new().spawn(move || keep_translations(&cache, &control)).ok())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // The cache changes nothing but the time, even if this has panicked.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

/// Keeps the snapshots that are better than the cache's.
fn keep_translations(cache: &Cache, control: &ControlPage) {
    for (key, word) in control.snapshots.entries() {
        if let SnapshotPlace { offset, size, is_new: true, .. } = SnapshotPlace::from_word(word) {
            // The last page of the last snapshot may not be whole in the file.
            let contents = Cursor(control.file(), offset).chain(io::repeat(0));
            cache.write(Kind::Translations, cache_key(key), contents, size);
        }
    }
}

/// The cache's pieces.
pub struct Pieces<'a>(pub &'a Cache);

impl PieceCache for Pieces<'_> {
    fn find(&self, key: u128) -> Option<Vec<u8>> {
        let mut stored = Vec::new();
        self.0.read(Kind::Piece, key, &mut stored).map(|_| stored)
    }

    fn keep(&self, key: u128, stored: &[u8]) {
        self.0.write(Kind::Piece, key, stored, stored.len() as u64);
    }
}
