//! Keeps translations and compressed pieces of libraries from run to run. Internal to `pinball`.
//!
//! An entry is a file that is named by its key and ends with a checksum. It appears by a rename and
//! never changes, so any number of runs can use the cache with no lock. No failure is reported to a
//! run: it goes on as if the entry were missing.
#![deny(missing_docs)]
#![forbid(unsafe_code)]

mod directory;
mod entry;
mod size;

use std::io::{self, BufRead, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use self::directory::{Settings, Unusable};
use self::entry::Reader;
pub use self::entry::{BUFFER_BYTES, Kind};
pub use self::size::Usage;

/// Nothing is added once the disk has less than this free, since a pinball may need it.
const LEAST_FREE_BYTES: u64 = 512 << 20;

/// A directory that only our user can write to.
pub struct Cache {
    dir: OwnedFd,
    limit: u64,
    /// The bytes that this run has added.
    added: AtomicU64,
}

impl Cache {
    /// The cache that the environment names, if it can be used.
    pub fn of_user(creates: bool) -> Option<Self> {
        Self::open(&Settings::from_environment().ok()?, creates).ok()
    }

    /// With `creates`, a directory that is missing is made.
    pub fn open(settings: &Settings, creates: bool) -> Result<Self, Unusable> {
        let dir = directory::open(&settings.path, creates)?;
        Ok(Self { dir, limit: settings.limit, added: AtomicU64::new(0) })
    }

    /// Replaces `contents` with an entry of at most `most` bytes. After `false`, they are worthless.
    pub fn read(&self, kind: Kind, key: u128, most: u64, contents: &mut Vec<u8>) -> bool {
        let entry = Reader::open(&self.dir, kind, key);
        entry.is_ok_and(|it| it.length <= most && it.read_all(contents).is_ok())
    }

    /// Copies an entry to the place that is chosen for its length, and returns that length. After
    /// `None`, what the place has is worthless.
    pub fn copy<W: Write>(
        &self,
        kind: Kind,
        key: u128,
        place: impl FnOnce(u64) -> Option<W>,
    ) -> Option<u64> {
        let entry = Reader::open(&self.dir, kind, key).ok()?;
        let length = entry.length;
        entry.copy_to(place(length)?).ok().map(|()| length)
    }

    /// Adds or replaces an entry of `length` bytes, if there is room for it.
    pub fn write(&self, kind: Kind, key: u128, length: u64, contents: impl BufRead) {
        let free =
            rustix::fs::fstatvfs(&self.dir).map(|it| it.f_bavail.saturating_mul(it.f_frsize));
        let size = size::on_disk(length);
        // One run must not push out all that the others have left.
        if free.is_ok_and(|free| free >= LEAST_FREE_BYTES + size)
            && self.added.load(Relaxed) + size <= self.limit / 2
            && entry::write(&self.dir, (kind, key), length, contents).is_ok()
        {
            self.added.fetch_add(size, Relaxed);
        }
    }

    /// What it holds of each kind.
    pub fn usage(&self, kind: Kind) -> io::Result<Usage> {
        size::usage(&self.dir, kind)
    }

    /// Removes every entry, and no other file.
    pub fn clear(&self) -> io::Result<()> {
        size::trim(&self.dir, 0)
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if let added @ 1.. = *self.added.get_mut() {
            // The next run that adds something tries again.
            let _ = size::account(&self.dir, added, self.limit);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn settings(dir: &tempfile::TempDir) -> Settings {
        Settings { path: dir.path().join("a/cache"), limit: 1 << 20 }
    }

    fn add(settings: &Settings, key: u128, bytes: &[u8]) {
        Cache::open(settings, true).unwrap().write(Kind::Piece, key, bytes.len() as u64, bytes);
    }

    fn find(settings: &Settings, key: u128) -> Option<Vec<u8>> {
        let (cache, mut copied) = (Cache::open(settings, false).ok()?, Vec::new());
        let length = cache.copy(Kind::Piece, key, |_| Some(&mut copied));
        let mut read = b"earlier".to_vec();
        let read = cache.read(Kind::Piece, key, 1 << 20, &mut read).then_some(read);
        assert_eq!(read, length.map(|_| copied));
        read
    }

    #[test]
    fn an_entry_is_found_only_whole_and_under_its_own_name() {
        let dir = tempfile::tempdir().unwrap();
        let settings = settings(&dir);
        add(&settings, 1, b"contents");
        assert_eq!(find(&settings, 1).unwrap(), b"contents");
        let file = |key: u128| settings.path.join(format!("piece-{key:032x}"));
        let whole = fs::read(file(1)).unwrap();
        fs::copy(file(1), file(2)).unwrap();
        assert_eq!(find(&settings, 2), None);
        for length in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[length] ^= 1;
            for damaged in [&whole[..length], &flipped] {
                fs::write(file(1), damaged).unwrap();
                assert_eq!(find(&settings, 1), None);
            }
        }
    }

    #[test]
    fn what_others_can_write_to_is_not_trusted() {
        let dir = tempfile::tempdir().unwrap();
        let settings = settings(&dir);
        add(&settings, 1, b"contents");
        let file = settings.path.join(format!("piece-{:032x}", 1));
        for (path, open, private) in [(&file, 0o620, 0o600), (&settings.path, 0o707, 0o700)] {
            fs::set_permissions(path, Permissions::from_mode(open)).unwrap();
            assert_eq!(find(&settings, 1), None);
            fs::set_permissions(path, Permissions::from_mode(private)).unwrap();
            assert!(find(&settings, 1).is_some());
        }
    }

    #[test]
    fn it_stays_within_its_limit_and_leaves_other_files_alone() {
        let dir = tempfile::tempdir().unwrap();
        let settings = settings(&dir);
        for key in 0..40 {
            add(&settings, key, &[7; 100_000]);
            let usage = Cache::open(&settings, false).unwrap().usage(Kind::Piece).unwrap();
            assert!(usage.entries > 0 && usage.bytes <= settings.limit);
        }
        fs::write(settings.path.join("piece-of-cake"), "").unwrap();
        let cache = Cache::open(&settings, false).unwrap();
        cache.clear().unwrap();
        assert_eq!(cache.usage(Kind::Piece).unwrap().entries, 0);
        assert!(settings.path.join("piece-of-cake").exists());
    }
}
