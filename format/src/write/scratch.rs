//! Temporary directories beside an output, in which it is built before it gets its name.
//!
//! Every live one is on a list, so that a process that is about to die of a signal can remove them.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How much of the output's name is repeated in the temporary one, which must fit in 255 bytes.
const MOST_NAME_BYTES: usize = 200;
/// Another thread may be adding files while a directory is removed.
const REMOVAL_ATTEMPTS: usize = 10;

static LIVE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn live() -> MutexGuard<'static, Vec<PathBuf>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn prefix_for(output: &Path) -> Vec<u8> {
    let name = output.file_name().unwrap_or_default().as_bytes();
    [&name[..name.len().min(MOST_NAME_BYTES)], b".tmp-"].concat()
}

/// A private directory `NAME.tmp-XXXXXX`, which is removed with its contents when it is dropped.
#[derive(Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    /// Makes one next to `output`, so that a rename from it stays on one file system.
    pub fn beside(output: &Path) -> io::Result<Self> {
        let prefix = prefix_for(output);
        let mut live = live();
        let made = tempfile::Builder::new()
            .prefix(OsStr::from_bytes(&prefix))
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent_of(output));
        // The error's own text names the random path, which would only confuse.
        let path = made.map_err(|error| io::Error::from(error.kind()))?.keep();
        live.push(path.clone());
        Ok(Self(path))
    }

    /// Whether `path` has the name of one that was made for `output`.
    pub(crate) fn is_for(path: &Path, output: &Path) -> bool {
        path.file_name().is_some_and(|name| name.as_bytes().starts_with(&prefix_for(output)))
    }

    /// The directory, as an absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Leaves the directory on the disk.
    pub fn keep(self) -> PathBuf {
        live().retain(|path| *path != self.0);
        self.0.clone()
    }

    /// Removes every one that is alive, and calls `die`. No other is made or kept meanwhile.
    pub fn remove_all_then(die: impl FnOnce()) {
        let live = live();
        for path in live.iter() {
            (0..REMOVAL_ATTEMPTS).any(|_| fs::remove_dir_all(path).is_ok());
        }
        die();
    }

    /// Runs `step`, which [`Self::remove_all_then`] then cannot interrupt.
    pub(super) fn without_interruption<T>(step: impl FnOnce() -> T) -> T {
        let _live = live();
        step()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut live = live();
        if let Some(index) = live.iter().position(|path| *path == self.0) {
            // It is gone already if it was renamed, and nothing else can be done about a failure.
            let _ = fs::remove_dir_all(live.swap_remove(index));
        }
    }
}

/// The directory that holds `path`: `.` for a bare name.
pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
