//! The place where a new pinball goes.
//!
//! Nothing but a pinball is ever replaced, never one that is still being written, and only once
//! the new one is finished. Whoever writes or replaces a pinball holds a lock on its directory.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::error::WriteError;
use super::scratch::{Scratch, parent_of};
use crate::name::FileName;
use crate::read::files::holds_pinball;

/// A pinball holds the environment and all that the program read.
const PRIVATE: u32 = 0o700;

/// A name that a new pinball may take.
#[derive(Debug)]
pub struct Destination {
    /// As the user spelled it.
    dir: PathBuf,
    /// The lock on the directory that is there already, if there is one.
    existing: Option<File>,
    holds_pinball: bool,
}

impl Destination {
    /// Checks that `dir` is free or, with `force`, that it may be replaced. Changes nothing.
    pub fn reserve(dir: &Path, force: bool) -> Result<Self, WriteError> {
        if let Some(pinball) = enclosing_pinball(parent_of(dir)) {
            return Err(WriteError::InsidePinball { dir: dir.into(), pinball });
        }
        match dir.symlink_metadata() {
            Ok(_) if force => Self::reserve_existing(dir),
            Ok(_) => Err(WriteError::Exists { dir: dir.into() }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Self { dir: dir.into(), existing: None, holds_pinball: false })
            }
            Err(error) => Err(WriteError::create(dir, error)),
        }
    }

    fn reserve_existing(dir: &Path) -> Result<Self, WriteError> {
        let refuse = |reason: String| Err(WriteError::NotAPinball { dir: dir.into(), reason });
        if !dir.is_dir() {
            return refuse("is not a directory".into());
        }
        // A rename would replace a pinball that its owner has made read-only.
        access(dir, Access::WRITE_OK).map_err(|error| WriteError::create(dir, error))?;
        let existing = Some(lock(dir)?);
        let (ours, others) = list(dir).map_err(|error| WriteError::create(dir, error))?;
        if let Some(other) = others.first() {
            return refuse(format!("holds {}, which is no part of a pinball", other.display()));
        }
        if !ours.is_empty() && !holds_pinball(dir) {
            return refuse("is not a pinball".into());
        }
        Ok(Self { dir: dir.into(), existing, holds_pinball: !ours.is_empty() })
    }

    /// The name.
    pub fn path(&self) -> &Path {
        &self.dir
    }

    /// Whether there is a pinball that the new one will replace.
    pub fn holds_pinball(&self) -> bool {
        self.holds_pinball
    }

    /// A temporary directory from which a pinball can be [installed](Self::install).
    pub fn scratch(&self) -> Result<Scratch, WriteError> {
        Scratch::beside(&self.resolved()).map_err(|error| WriteError::create(&self.dir, error))
    }

    /// A symbolic link stays, and the directory that it leads to is replaced.
    fn resolved(&self) -> PathBuf {
        self.dir.canonicalize().unwrap_or_else(|_| self.dir.clone())
    }

    /// Whether a directory is there that holds nothing, so that writing into it loses nothing.
    pub(super) fn is_empty_directory(&self) -> bool {
        self.existing.is_some() && !self.holds_pinball
    }

    /// Leaves an empty, private and locked directory here. There must be no pinball.
    pub(super) fn create_in_place(&mut self) -> Result<(), WriteError> {
        let made = match self.existing {
            Some(_) => fs::set_permissions(&self.dir, Permissions::from_mode(PRIVATE)),
            None => DirBuilder::new().mode(PRIVATE).create(&self.dir),
        };
        made.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => WriteError::Exists { dir: self.dir.clone() },
            _ => WriteError::create(&self.dir, error),
        })?;
        if self.existing.is_none() {
            self.existing = Some(lock(&self.dir)?);
        }
        Ok(())
    }

    /// Gives this name to the pinball `finished`, which is `scratch` or lies in it. On a failure
    /// both pinballs stay where they are.
    pub fn install(self, finished: &Path, scratch: Scratch) -> Result<(), WriteError> {
        let target = self.resolved();
        let moved = match self.holds_pinball {
            true => replace(&target, finished),
            false => fs::rename(finished, &target),
        };
        moved.map_err(|error| {
            self.decline(finished, scratch, format!("the new pinball cannot be renamed: {error}"))
        })
    }

    /// Keeps `finished` under its temporary name, and returns the error that says so.
    pub fn decline(&self, finished: &Path, scratch: Scratch, cause: String) -> WriteError {
        let kept = finished.into();
        scratch.keep();
        WriteError::NotInstalled { dir: self.dir.clone(), kept, cause }
    }
}

/// The pinball that holds `dir` or is `dir`. If `dir` is still to be made, that goes for the
/// nearest directory above it.
pub fn enclosing_pinball(dir: &Path) -> Option<PathBuf> {
    let existing = dir.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
    holds_pinball(existing).then(|| existing.into())
}

/// Whether a writer holds the directory.
pub fn is_being_written(dir: &Path) -> bool {
    File::open(dir).is_ok_and(|it| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

pub(super) fn lock(dir: &Path) -> Result<File, WriteError> {
    let directory = File::open(dir).map_err(|error| WriteError::create(dir, error))?;
    match directory.try_lock() {
        Err(TryLockError::WouldBlock) => Err(WriteError::InUse { dir: dir.into() }),
        // Some network file systems cannot lock a directory, and recording must work there too.
        _ => Ok(directory),
    }
}

/// Moves the old pinball aside first, since not every file system can swap two directories.
fn replace(old: &Path, new: &Path) -> io::Result<()> {
    let aside = Scratch::beside(old)?.keep();
    Scratch::without_interruption(|| {
        fs::rename(old, &aside).inspect_err(|_| _ = fs::remove_dir(&aside))?;
        fs::rename(new, old).inspect_err(|_| _ = fs::rename(&aside, old))?;
        // Whatever has been put into the old pinball since it was reserved stays on the disk.
        let _ = remove(&aside);
        Ok(())
    })
}

/// The paths of a pinball's files with what macOS adds to a copy, and the names of the rest.
fn list(dir: &Path) -> io::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut ours, mut others) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let known = entry.file_name().to_str().is_some_and(|name| {
            name == ".DS_Store" || FileName::parse(name.trim_start_matches("._")).is_some()
        });
        if known && !entry.file_type()?.is_dir() {
            ours.push(entry.path());
        } else {
            others.push(entry.file_name().into());
        }
    }
    Ok((ours, others))
}

/// Removes a pinball's files, and then its directory if nothing else is in it.
pub(super) fn remove(dir: &Path) -> io::Result<()> {
    list(dir)?.0.iter().try_for_each(fs::remove_file)?;
    fs::remove_dir(dir)
}
