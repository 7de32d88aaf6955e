//! Reads a program or library as the guests have it.
//!
//! No file is kept open, since that would keep its mount busy. The [copy](pinball_link::copies) has
//! every page that a guest has used, so the file itself only fills the rest of a piece.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::time::Duration;

use pinball_format::event::ObjectId;
use pinball_link::copies::FileCopy;

use crate::shared::ControlPage;

/// What a process sends when it has mapped a program or library.
pub struct MappedFile {
    pub id: ObjectId,
    pub file: File,
    pub path: Vec<u8>,
    pub whole: bool,
    pub copy: Option<FileCopy>,
}

/// A file of which more may be needed.
pub struct Source {
    pub path: Vec<u8>,
    pub first_seen: Metadata,
    pub copy: Option<FileCopy>,
    /// The copy can do without what comes after this offset, since no loader maps it.
    pub loaded_end: u64,
    pub piece_bytes: u64,
}

/// Opens a path that a guest has named, if that is a regular file. It may lead elsewhere for us.
pub fn open_regular(path: &[u8]) -> Option<File> {
    let path = OsStr::from_bytes(path);
    fs::metadata(path).ok().filter(Metadata::is_file)?;
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()
}

impl Source {
    /// Whether it has just been built, and is likely to be built again.
    pub fn is_new(&self) -> bool {
        let age = self.first_seen.modified().ok().and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age < Duration::from_secs(60))
    }

    /// Reads a piece. Without `file`, it is opened again if need be. False if that is no longer
    /// the same, and no guest has any of the piece: a replay then needs none of it.
    pub fn read(
        &self,
        control: &ControlPage,
        file: Option<&File>,
        offset: u64,
        piece: &mut [u8],
    ) -> io::Result<bool> {
        let offsets = offset..offset + piece.len() as u64;
        if let Some(copy) = self.copy.filter(|copy| copy.has(control.file().as_raw_fd(), &offsets))
        {
            return control.file().read_exact_at(piece, copy.position_of(offset)).map(|()| true);
        }
        let reopened = file.is_none().then(|| open_regular(&self.path)).flatten();
        let version = |it: &Metadata| (it.dev(), it.ino(), it.len(), it.mtime(), it.mtime_nsec());
        let is_same =
            |it: &File| it.metadata().is_ok_and(|it| version(&it) == version(&self.first_seen));
        // The first test keeps the bytes of another file out of the pinball.
        let is_unchanged = file.or(reopened.as_ref()).is_some_and(|it| {
            is_same(it) && it.read_exact_at(piece, offset).is_ok() && is_same(it)
        });
        let Some(copy) = self.copy else { return Ok(is_unchanged) };
        let is_unchanged = is_unchanged && copy.size == self.first_seen.len();
        let adds = is_unchanged && offset < self.loaded_end;
        let had_any = copy.reconcile((control, control.file().as_raw_fd()), offset, piece, adds);
        Ok(had_any.map_err(|errno| io::Error::from_raw_os_error(errno.into_raw()))? || is_unchanged)
    }
}
