//! Moves translations and compressed pieces between a recording and the user's cache.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::thread::Scope;

use crossbeam::channel::{Sender, bounded};
use pinball_cache::{Cache, Kind};
use pinball_format::PieceCache;
use pinball_images::cache_key;
use pinball_link::{SNAPSHOTS, SnapshotPlace};

use crate::shared::ControlPage;

/// More pieces than this do not wait to be written. They are kept another time.
const MOST_WAITING: usize = 256;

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

/// Keeps the snapshots that are better than the cache's. No recorded process may be left.
pub fn keep_translations(cache: &Cache, control: &ControlPage) {
    for (key, word) in control.snapshots.entries() {
        if let SnapshotPlace { offset, size, is_new: true, .. } = SnapshotPlace::from_word(word) {
            // The last page of the last snapshot may not be whole in the file.
            let contents = Cursor(control.file(), offset).chain(io::repeat(0));
            cache.write(Kind::Translations, cache_key(key), contents, size);
        }
    }
}

/// The cache's pieces. New ones are written by a thread of their own, so that they hold nothing up.
pub struct Pieces<'scope, 'env> {
    cache: &'env Cache,
    scope: &'scope Scope<'scope, 'env>,
    new: OnceCell<Sender<(u128, Vec<u8>)>>,
}

impl<'scope, 'env> Pieces<'scope, 'env> {
    pub fn new(cache: &'env Cache, scope: &'scope Scope<'scope, 'env>) -> Self {
        Self { cache, scope, new: OnceCell::new() }
    }
}

impl PieceCache for Pieces<'_, '_> {
    fn find(&self, key: u128, stored: &mut Vec<u8>) -> bool {
        self.cache.read(Kind::Piece, key, stored).is_some()
    }

    fn keep(&self, key: u128, stored: &[u8]) {
        let start = || {
            let (cache, (sender, receiver)) =
                (self.cache, bounded::<(u128, Vec<u8>)>(MOST_WAITING));
            // Without the thread nothing is received, and nothing is kept.
            let _ = std::thread::Builder::new().spawn_scoped(self.scope, move || {
                for (key, bytes) in receiver {
                    cache.write(Kind::Piece, key, &bytes[..], bytes.len() as u64);
                }
            });
            sender
        };
        let _ = self.new.get_or_init(start).try_send((key, stored.into()));
    }
}
