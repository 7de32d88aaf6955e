//! Making a pinball's directory, and removing it.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::WriteError;
use crate::name::FileName;
use crate::read::files::holds_pinball;

/// A pinball holds the environment and all that the program read.
const PRIVATE: u32 = 0o700;

/// Leaves an empty, private directory at `dir`.
pub fn claim(dir: &Path, force: bool) -> Result<(), WriteError> {
    match DirBuilder::new().mode(PRIVATE).create(dir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && force => empty(dir),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            Err(WriteError::Exists { dir: dir.into() })
        }
        result => result.map_err(|error| WriteError::create(dir, error)),
    }
}

fn empty(dir: &Path) -> Result<(), WriteError> {
    let refuse = |reason: String| Err(WriteError::NotAPinball { dir: dir.into(), reason });
    if !dir.is_dir() {
        return refuse("is not a directory".into());
    }
    let (ours, others) = list(dir).map_err(|error| WriteError::create(dir, error))?;
    if let Some(other) = others.first() {
        return refuse(format!("holds {}, which is no part of a pinball", other.display()));
    }
    if !ours.is_empty() && !holds_pinball(dir) {
        return refuse("is not a pinball".into());
    }
    ours.iter()
        .try_for_each(fs::remove_file)
        .and_then(|()| fs::set_permissions(dir, Permissions::from_mode(PRIVATE)))
        .map_err(|error| WriteError::create(dir, error))
}

/// The paths of a pinball's files with the litter of copying them, and the names of the rest.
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
pub fn remove(dir: &Path) -> io::Result<()> {
    list(dir)?.0.iter().try_for_each(fs::remove_file)?;
    fs::remove_dir(dir)
}
