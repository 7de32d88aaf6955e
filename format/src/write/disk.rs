//! The writer's only way to the file system, so that tests can fail each operation in turn.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};

use super::early_sync::EarlySync;
use crate::name::FileName;

/// Up to this many files are synced one by one, which spares us other programs' dirty pages.
const FEW_FILES: usize = 24;

pub trait Disk: Send {
    /// Writes the parts one after another, from `position` on. A write at 0 creates the file if need be.
    fn write(&mut self, file: FileName, position: u64, parts: &[&[u8]]) -> io::Result<()>;
    fn truncate(&mut self, file: FileName, length: u64) -> io::Result<()>;
    /// Makes these files and the directory durable.
    fn sync(&mut self, files: &[FileName]) -> io::Result<()>;
    fn rename(&mut self, from: FileName, to: FileName) -> io::Result<()>;
    fn free_space(&self) -> io::Result<u64>;
    /// Begins to sync a file, so that a later sync has less to wait for.
    fn hasten(&mut self, _file: FileName) {}
    /// Deletes files of a spool, once no reader holds that. Returns false if it would have to wait,
    /// and may not.
    fn delete(&mut self, files: &[FileName], may_wait: bool) -> bool;
}

/// Holds the directory open, so that it may be moved meanwhile, and no stream: there may be thousands.
pub struct Directory {
    dir: File,
    early_sync: Option<EarlySync>,
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { dir: File::open(path)?, early_sync: None })
    }

    fn file(&self, file: FileName, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::WRONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        Ok(rustix::fs::openat(&self.dir, file.to_string(), flags, Mode::RUSR | Mode::WUSR)?.into())
    }
}

impl Disk for Directory {
    fn write(&mut self, file: FileName, position: u64, parts: &[&[u8]]) -> io::Result<()> {
        let flags = if position == 0 { OFlags::CREATE } else { OFlags::empty() };
        let (file, mut position) = (self.file(file, flags)?, position);
        for part in parts {
            file.write_all_at(part, position)?;
            position += part.len() as u64;
        }
        Ok(())
    }

    fn truncate(&mut self, file: FileName, length: u64) -> io::Result<()> {
        self.file(file, OFlags::empty())?.set_len(length)
    }

    fn sync(&mut self, files: &[FileName]) -> io::Result<()> {
        self.early_sync.take().map_or(Ok(()), EarlySync::finish)?;
        #[cfg(target_os = "linux")]
        if files.len() > FEW_FILES {
            return Ok(rustix::fs::syncfs(&self.dir)?);
        }
        files.iter().try_for_each(|&file| self.file(file, OFlags::empty())?.sync_data())?;
        match self.dir.sync_all() {
            // Some network file systems cannot sync a directory.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }

    fn rename(&mut self, from: FileName, to: FileName) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.dir, from.to_string(), &self.dir, to.to_string())?)
    }

    fn hasten(&mut self, file: FileName) {
        // If any of this fails, the last sync does the work.
        self.early_sync = self.early_sync.take().or_else(|| EarlySync::start().ok());
        if let (Some(early_sync), Ok(file)) = (&self.early_sync, self.file(file, OFlags::empty())) {
            early_sync.request(file);
        }
    }

    fn delete(&mut self, files: &[FileName], may_wait: bool) -> bool {
        let pages = self.file(FileName::Pages, OFlags::empty());
        // Some network file systems cannot lock.
        match &pages {
            Ok(pages) if may_wait => _ = pages.lock(),
            Ok(pages) if let Err(TryLockError::WouldBlock) = pages.try_lock() => return false,
            _ => {}
        }
        // A file that stays behind only takes room.
        files.iter().for_each(|file| {
            _ = rustix::fs::unlinkat(&self.dir, file.to_string(), AtFlags::empty())
        });
        true
    }

    fn free_space(&self) -> io::Result<u64> {
        let space = rustix::fs::fstatvfs(&self.dir)?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }
}
