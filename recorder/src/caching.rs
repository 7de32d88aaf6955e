//! Moves translations and compressed pieces between a recording and the user's cache.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Weak};
use std::thread::{Builder, JoinHandle};

use crossbeam::channel::Sender;
use nix::fcntl::{FallocateFlags, fallocate};
use pinball_cache::{BUFFER_BYTES, Cache, Kind};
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

/// One recording's use of the cache.
pub struct Caching {
    cache: Option<Arc<Cache>>,
    /// Otherwise it serves for pieces only.
    has_translations: bool,
    /// Some process has given up rights, so nothing that it can have made is kept.
    has_confined: AtomicBool,
}

impl Caching {
    pub fn of_pieces() -> Self {
        let cache = Cache::of_user(true).map(Arc::new);
        Self { cache, has_translations: false, has_confined: false.into() }
    }

    /// The translations that the first process is likely to ask for are loaded now, while that is
    /// still starting.
    pub fn of_all(Launch { control, path, .. }: &Launch, level: Level) -> Self {
        let caching = Self { has_translations: true, ..Self::of_pieces() };
        control.has_cache.store(caching.cache.is_some(), Relaxed);
        if let Ok(file) = path.canonicalize() {
            let key = Snapshot::key(file.as_os_str().as_bytes(), Layout::USUAL, level);
            caching.load_translations(control, key);
        }
        caching
    }

    fn for_translations(&self) -> Option<&Arc<Cache>> {
        self.cache.as_ref().filter(|_| self.has_translations)
    }

    /// Puts the cache's snapshot for a key into the control file, or notes that there is none.
    pub fn load_translations(&self, control: &ControlPage, key: u64) {
        let Some(slot) = control.snapshots.slot(key).filter(|it| it.load(Relaxed) == 0) else {
            return;
        };
        let load = |cache: &Arc<Cache>| {
            let (mut offset, key) = (0, cache_key(key));
            let size = cache.copy(Kind::Translations, key, |size| {
                offset = SNAPSHOTS.start + control.snapshot_bytes.fetch_add(size, Relaxed);
                (offset + size <= SNAPSHOTS.end).then_some(Cursor(control.file(), offset))
            })?;
            Some(SnapshotPlace { offset, size, has_old_tags: true, ..SnapshotPlace::default() })
        };
        slot.store(self.for_translations().and_then(load).unwrap_or_default().to_word(), Release);
    }

    pub fn note_confined(&self) {
        self.has_confined.store(true, Relaxed);
    }

    /// No guest may run any more. `None` if no translations are to be kept.
    pub fn start_keeper(&self, control: &Arc<ControlPage>) -> Option<Keeper> {
        let is_sound = !self.has_confined.load(Relaxed) && !control.abandoned.load(Relaxed);
        self.for_translations().filter(|_| is_sound).map(|cache| Keeper::start(cache, control))
    }
}

impl PieceCache for Caching {
    fn find(&self, key: u128, stored: &mut Vec<u8>) -> bool {
        self.cache.as_ref().is_some_and(|it| it.read(Kind::Piece, key, LARGE_PIECE, stored))
    }

    fn keep(&self, key: u128, stored: &[u8]) {
        // A confined process could map a file that it has made to have the key of a library's piece.
        if let Some(cache) = self.cache.as_ref().filter(|_| !self.has_confined.load(Relaxed)) {
            cache.write(Kind::Piece, key, stored.len() as u64, stored);
        }
    }
}

/// A thread that fills the cache and frees the control file, while the pinball is being finished.
/// Dropping it waits for that.
pub struct Keeper {
    thread: Option<JoinHandle<()>>,
    control: Weak<ControlPage>,
    /// The thread holds the control file until this is dropped.
    hold: Option<Sender<()>>,
}

impl Keeper {
    /// Without a thread, nothing is kept.
    fn start(cache: &Arc<Cache>, control: &Arc<ControlPage>) -> Self {
        let (cache, shared) = (Arc::clone(cache), Arc::clone(control));
        let (hold, released) = crossbeam::channel::bounded(0);
        let thread = Builder::new().spawn(move || {
            keep_translations(&cache, &shared);
            drop(cache);
            let _ = released.recv();
        });
        Self { thread: thread.ok(), control: Arc::downgrade(control), hold: Some(hold) }
    }

    /// Lets the thread free the control file. Nobody else should hold that any more.
    pub fn release(&mut self) {
        self.hold = None;
    }

    /// Frees the copies of libraries if the thread is still busy, since that would take it
    /// milliseconds at its end. All that is needed of them must have been stored.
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
        self.release();
        // The cache changes nothing but the time, even if this has panicked.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Keeps the snapshots that are better than the cache's.
fn keep_translations(cache: &Cache, control: &ControlPage) {
    for (key, word) in control.snapshots.entries() {
        if let SnapshotPlace { offset, size, is_new: true, .. } = SnapshotPlace::from_word(word) {
            let contents = BufReader::with_capacity(BUFFER_BYTES, Cursor(control.file(), offset));
            cache.write(Kind::Translations, cache_key(key), size, contents);
        }
    }
}
