//! Keeps the cache within its limit, by removing the entries that were used longest ago.
//!
//! Looking at every entry takes too long for each run. So a run appends what it has added to a
//! *tally*, and the entries are looked at only when its sum passes the limit.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::entry::Kind;

const TALLY: &str = "added-bytes";
/// A longer tally is replaced by one sum.
const LONGEST_TALLY: u64 = 8 << 10;
const BLOCK: u64 = 4096;

/// What a cache holds of one kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// How many entries.
    pub entries: u64,
    /// The room that they take.
    pub bytes: u64,
}

struct Listed {
    name: CString,
    kind: Kind,
    bytes: u64,
    used: (i64, u64),
}

/// The room for an entry of this length, with its checksum.
pub fn on_disk(length: u64) -> u64 {
    (length + 16).next_multiple_of(BLOCK)
}

fn list(dir: &OwnedFd) -> io::Result<Vec<Listed>> {
    let mut all = Vec::new();
    for found in Dir::read_from(dir)? {
        let name = found?.file_name().to_owned();
        // Another run may have removed it since.
        if let Some(kind) = Kind::of(name.as_bytes())
            && let Ok(status) = rustix::fs::statat(dir, &name, AtFlags::SYMLINK_NOFOLLOW)
        {
            let bytes = (status.st_size as u64).next_multiple_of(BLOCK);
            all.push(Listed { name, kind, bytes, used: (status.st_mtime, status.st_mtime_nsec) });
        }
    }
    Ok(all)
}

pub fn usage(dir: &OwnedFd, kind: Kind) -> io::Result<Usage> {
    let sizes = list(dir)?.into_iter().filter(|it| it.kind == kind).map(|it| it.bytes);
    Ok(sizes.fold(Usage::default(), |sum, bytes| Usage {
        entries: sum.entries + 1,
        bytes: sum.bytes + bytes,
    }))
}

fn add_to_tally(dir: &OwnedFd, bytes: u64) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut tally = File::from(rustix::fs::openat(dir, TALLY, flags, Mode::RUSR | Mode::WUSR)?);
    tally.write_all(&bytes.to_le_bytes()).map(|()| tally)
}

/// Takes note that a run has added so many bytes.
pub fn account(dir: &OwnedFd, added: u64, limit: u64) -> io::Result<()> {
    let (mut tally, mut words) = (add_to_tally(dir, added)?, Vec::new());
    tally.rewind()?;
    tally.take(LONGEST_TALLY).read_to_end(&mut words)?;
    let sum =
        words.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)).fold(0, u64::saturating_add);
    // A tally that we have begun knows nothing of the entries that were there before.
    if sum > limit || sum == added || words.len() as u64 == LONGEST_TALLY {
        trim(dir, if sum > limit { limit / 4 * 3 } else { limit })?;
    }
    Ok(())
}

/// Removes entries until at most `most` bytes are left.
pub fn trim(dir: &OwnedFd, most: u64) -> io::Result<()> {
    let remove = |name: &[u8]| match rustix::fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        removed => removed,
    };
    // What another run adds from here on is counted twice, and not lost.
    remove(TALLY.as_bytes())?;
    let mut all = list(dir)?;
    all.sort_unstable_by_key(|it| it.used);
    let mut left: u64 = all.iter().map(|it| it.bytes).sum();
    for oldest in all {
        if left <= most && most != 0 {
            return add_to_tally(dir, left).map(drop);
        }
        remove(oldest.name.as_bytes())?;
        left -= oldest.bytes;
    }
    Ok(())
}
