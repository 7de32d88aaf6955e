//! One file of the cache: its contents, and then a checksum of its name and contents.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Mode, OFlags};
use twox_hash::XxHash3_128;

use crate::directory::is_private;

const CHECKSUM_BYTES: u64 = 16;
const BUFFER_BYTES: u64 = 128 << 10;
/// An entry's time stamp says when it was last used, to within this.
const STAMP_PRECISION: Duration = Duration::from_secs(3600);

/// What an entry holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The translations of one program.
    Translations,
    /// A compressed piece of a program or library.
    Piece,
}

impl Kind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Translations => "translations-",
            Self::Piece => "piece-",
        }
    }

    /// The kind of the entry, finished or not, that has this name.
    pub(crate) fn of(name: &[u8]) -> Option<Self> {
        [Self::Translations, Self::Piece].into_iter().find(|kind| {
            let key = name.strip_prefix(kind.prefix().as_bytes()).and_then(|rest| rest.get(..32));
            key.is_some_and(|key| key.iter().all(u8::is_ascii_hexdigit))
        })
    }
}

/// Passes bytes on, and adds them to a checksum.
struct Summed<W>(W, XxHash3_128);

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1.write(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Returns the checksum.
fn copy(name: &str, from: io::Take<impl Read>, to: impl Write) -> io::Result<[u8; 16]> {
    let (length, mut summed) = (from.limit(), Summed(to, XxHash3_128::new()));
    summed.1.write(name.as_bytes());
    let mut from = BufReader::with_capacity(length.min(BUFFER_BYTES) as usize, from);
    if io::copy(&mut from, &mut summed)? != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(summed.1.finish_128().to_le_bytes())
}

pub fn read<W: Write>(
    dir: &OwnedFd,
    kind: Kind,
    key: u128,
    place: impl FnOnce(u64) -> Option<W>,
) -> io::Result<u64> {
    let name = format!("{}{key:032x}", kind.prefix());
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::openat(dir, &name, flags, Mode::empty())?);
    let status = rustix::fs::fstat(&file)?;
    let length =
        (status.st_size as u64).checked_sub(CHECKSUM_BYTES).filter(|_| is_private(&status));
    let length = length.ok_or(io::ErrorKind::InvalidData)?;
    let out = place(length).ok_or(io::ErrorKind::StorageFull)?;
    let (found, mut stored) = (copy(&name, (&file).take(length), out)?, [0; 16]);
    file.read_exact(&mut stored)?;
    if found != stored {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let used = SystemTime::UNIX_EPOCH + Duration::from_secs(status.st_mtime.max(0) as u64);
    if used.elapsed().is_ok_and(|age| age > STAMP_PRECISION) {
        // The cache may be read-only.
        let _ = file.set_modified(SystemTime::now());
    }
    Ok(length)
}

pub fn write(
    dir: &OwnedFd,
    kind: Kind,
    key: u128,
    contents: io::Take<impl Read>,
) -> io::Result<()> {
    let name = format!("{}{key:032x}", kind.prefix());
    let unfinished = format!("{name}.{}", std::process::id());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file =
        File::from(rustix::fs::openat(dir, &unfinished, flags, Mode::RUSR | Mode::WUSR)?);
    copy(&name, contents, &file)
        .and_then(|checksum| file.write_all(&checksum))
        .and_then(|()| Ok(rustix::fs::renameat(dir, &unfinished, dir, &name)?))
        .inspect_err(|_| _ = rustix::fs::unlinkat(dir, &unfinished, AtFlags::empty()))
}
