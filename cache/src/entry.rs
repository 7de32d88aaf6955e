//! One file of the cache: its contents, and then a checksum of its name and contents.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Mode, OFlags};
use twox_hash::XxHash3_128;

use crate::directory::is_private;

const CHECKSUM_BYTES: u64 = 16;
/// How much is read or written at once. More would take huge pages, which a virtual machine is slow to supply.
pub const BUFFER_BYTES: usize = 128 << 10;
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

fn name_and_sum(kind: Kind, key: u128) -> (String, XxHash3_128) {
    let (name, mut sum) = (format!("{}{key:032x}", kind.prefix()), XxHash3_128::new());
    sum.write(name.as_bytes());
    (name, sum)
}

/// An entry that is open for reading. Its bytes are worthless unless [`Reader::check`] passes.
pub struct Reader {
    file: File,
    pub length: u64,
    sum: XxHash3_128,
    modified: SystemTime,
}

impl Reader {
    pub fn open(dir: &OwnedFd, kind: Kind, key: u128) -> io::Result<Self> {
        let (name, sum) = name_and_sum(kind, key);
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(dir, &name, flags, Mode::empty())?);
        let status = rustix::fs::fstat(&file)?;
        let length =
            (status.st_size as u64).checked_sub(CHECKSUM_BYTES).filter(|_| is_private(&status));
        let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(status.st_mtime.max(0) as u64);
        Ok(Self { file, length: length.ok_or(io::ErrorKind::InvalidData)?, sum, modified })
    }

    pub fn read_all(mut self, contents: &mut Vec<u8>) -> io::Result<()> {
        contents.resize(self.length as usize, 0);
        self.read(contents)?;
        self.check()
    }

    pub fn copy_to(mut self, mut out: impl Write) -> io::Result<()> {
        let length = self.length as usize;
        let mut buffer = vec![0; length.min(BUFFER_BYTES)];
        for start in (0..length).step_by(BUFFER_BYTES) {
            let chunk = &mut buffer[..(length - start).min(BUFFER_BYTES)];
            self.read(chunk)?;
            out.write_all(chunk)?;
        }
        self.check()
    }

    fn read(&mut self, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact(into).map(|()| self.sum.write(into))
    }

    fn check(mut self) -> io::Result<()> {
        let mut stored = [0; CHECKSUM_BYTES as usize];
        self.file.read_exact(&mut stored)?;
        if self.sum.finish_128().to_le_bytes() != stored {
            return Err(io::ErrorKind::InvalidData.into());
        } else if self.modified.elapsed().is_ok_and(|age| age > STAMP_PRECISION) {
            // The cache may be read-only.
            let _ = self.file.set_modified(SystemTime::now());
        }
        Ok(())
    }
}

pub fn write(
    dir: &OwnedFd,
    (kind, key): (Kind, u128),
    length: u64,
    contents: impl BufRead,
) -> io::Result<()> {
    let (name, sum) = name_and_sum(kind, key);
    let unfinished = format!("{name}.{}", std::process::id());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(dir, &unfinished, flags, Mode::RUSR | Mode::WUSR)?);
    fill(file, sum, contents.take(length))
        .and_then(|()| Ok(rustix::fs::renameat(dir, &unfinished, dir, &name)?))
        .inspect_err(|_| _ = rustix::fs::unlinkat(dir, &unfinished, AtFlags::empty()))
}

fn fill(mut file: File, mut sum: XxHash3_128, mut rest: io::Take<impl BufRead>) -> io::Result<()> {
    while rest.limit() != 0 {
        let chunk = rest.fill_buf()?.chunks(BUFFER_BYTES).next();
        let chunk = chunk.ok_or(io::ErrorKind::UnexpectedEof)?;
        sum.write(chunk);
        file.write_all(chunk)?;
        let length = chunk.len();
        rest.consume(length);
    }
    file.write_all(&sum.finish_128().to_le_bytes())
}
