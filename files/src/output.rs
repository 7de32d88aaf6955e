//! The files that commands write.
//!
//! A result holds a guest's command line, names or addresses, so it is as private as a pinball.
//! It gets its name only when it is whole, and never inside a pinball.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use pinball_format::{Scratch, enclosing_pinball, is_packed, parent_of};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::compression::{Compression, Compressor};

const PRIVATE: u32 = 0o600;
const BUFFER_BYTES: usize = 1 << 16;
/// As many symbolic links as the kernel follows.
const MOST_LINKS: usize = 40;

/// Why a result was not written. Whatever had its name before is untouched.
#[derive(Debug, thiserror::Error)]
pub enum OutputError {
    /// The system refused.
    #[error("cannot write {path}: {cause}; {}", remedy(.cause))]
    Unwritable {
        /// The result.
        path: PathBuf,
        /// Why.
        cause: io::Error,
    },
    /// It would damage a pinball.
    #[error("{path} would be inside the pinball {pinball}; choose a place outside it")]
    InsidePinball {
        /// The result.
        path: PathBuf,
        /// The pinball around it.
        pinball: PathBuf,
    },
    /// It would replace a packed pinball.
    #[error("{0} is a pinball; choose another name")]
    IsPinball(PathBuf),
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some space, and run the same command again"
        }
        _ => "choose another place",
    }
}

impl OutputError {
    /// [`Self::Unwritable`].
    pub fn unwritable(path: &Path, cause: io::Error) -> Self {
        Self::Unwritable { path: path.into(), cause }
    }
}

/// A result that is being written. If it is dropped before [`Self::commit`], nothing is left of it.
pub struct OutputFile {
    /// As the user spelled it.
    path: PathBuf,
    out: BufWriter<Compressor>,
    /// `None` for a pipe or a device, which is written directly.
    draft: Option<Draft>,
}

/// A file that does not have its name yet.
struct Draft {
    file: File,
    target: PathBuf,
    /// The directory that holds it, on a file system that has no files without a name.
    scratch: Option<Scratch>,
}

impl OutputFile {
    /// Starts a file that is compressed as its ending says. `-` is stdout.
    pub fn create(path: &Path) -> Result<Self, OutputError> {
        match is_packed(path) {
            true => Err(OutputError::IsPinball(path.into())),
            false => Self::create_over_pinball(path),
        }
    }

    /// The same, for a file that may replace a packed pinball.
    pub fn create_over_pinball(path: &Path) -> Result<Self, OutputError> {
        let unwritable = |cause| OutputError::unwritable(path, cause);
        let (out, draft): (Box<dyn Write + Send>, _) = if path == "-" {
            (Box::new(io::stdout()), None)
        } else if let Some(target) = regular_target(path) {
            if let Some(pinball) = enclosing_pinball(parent_of(&target)) {
                return Err(OutputError::InsidePinball { path: path.into(), pinball });
            }
            let draft = Draft::create(target).map_err(unwritable)?;
            (Box::new(draft.file.try_clone().map_err(unwritable)?), Some(draft))
        } else {
            (Box::new(File::options().append(true).open(path).map_err(unwritable)?), None)
        };
        let out = Compressor::new(out, Compression::of(path)).map_err(unwritable)?;
        Ok(Self { path: path.into(), out: BufWriter::with_capacity(BUFFER_BYTES, out), draft })
    }

    /// The error to report for a write to this file that has failed.
    pub fn error(&self, cause: io::Error) -> OutputError {
        OutputError::unwritable(&self.path, cause)
    }

    /// Lets its owner run the file. A pipe or a device stays as it is.
    pub fn make_executable(&self) -> Result<(), OutputError> {
        let Some(draft) = &self.draft else { return Ok(()) };
        rustix::fs::fchmod(&draft.file, Mode::RWXU).map_err(|cause| self.error(cause.into()))
    }

    /// Writes the rest of the file, and commits it.
    pub fn fill(
        mut self,
        write: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> Result<(), OutputError> {
        write(&mut self).map_err(|cause| self.error(cause))?;
        self.commit()
    }

    /// Gives the file its name, in one step that replaces any file of that name.
    pub fn commit(self) -> Result<(), OutputError> {
        let Self { path, out, draft } = self;
        out.into_inner()
            .map_err(io::IntoInnerError::into_error)
            .and_then(Compressor::finish)
            .and_then(|()| draft.map_or(Ok(()), Draft::rename))
            .map_err(|cause| OutputError::Unwritable { path, cause })
    }
}

impl Write for OutputFile {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Draft {
    const NAME: &str = "draft";

    /// Prefers a file without a name, of which not even `SIGKILL` leaves anything.
    fn create(target: PathBuf) -> io::Result<Self> {
        // A rename would replace a file that its owner has made read-only.
        if target.exists() {
            File::options().write(true).open(&target)?;
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        if let Ok(file) = rustix::fs::open(parent_of(&target), flags, Mode::from(PRIVATE))
            && Path::new("/proc/self/fd").exists()
        {
            return Ok(Self { file: file.into(), target, scratch: None });
        }
        let scratch = Scratch::beside(&target)?;
        let path = scratch.path().join(Self::NAME);
        let file = File::options().write(true).create_new(true).mode(PRIVATE).open(path)?;
        Ok(Self { file, target, scratch: Some(scratch) })
    }

    fn rename(self) -> io::Result<()> {
        // A network file system may report a full disk only now.
        self.file.sync_data()?;
        let scratch = match self.scratch {
            Some(scratch) => scratch,
            None => {
                let scratch = Scratch::beside(&self.target)?;
                let (unnamed, named) =
                    (format!("/proc/self/fd/{}", self.file.as_raw_fd()), scratch.path());
                let flags = AtFlags::SYMLINK_FOLLOW;
                rustix::fs::linkat(CWD, unnamed, CWD, named.join(Self::NAME), flags)?;
                scratch
            }
        };
        fs::rename(scratch.path().join(Self::NAME), self.target)
    }
}

/// The regular file that `path` leads to, or will make. `None` for anything else, and for an open
/// descriptor such as `/dev/stdout`, whose file belongs to whoever opened it.
fn regular_target(path: &Path) -> Option<PathBuf> {
    let mut target = path.to_owned();
    for _ in 0..MOST_LINKS {
        let dir = parent_of(&target);
        if dir.canonicalize().is_ok_and(|dir| dir.starts_with("/proc")) {
            return None;
        }
        match target.read_link() {
            Ok(next) => target = dir.join(next),
            Err(_) => {
                let names_directory = target.as_os_str().as_encoded_bytes().ends_with(b"/");
                let is_regular = target.metadata().map_or(!names_directory, |it| it.is_file());
                return is_regular.then_some(target);
            }
        }
    }
    None
}

/// Writes a whole result.
pub fn write_file(
    path: &Path,
    write: impl FnOnce(&mut OutputFile) -> io::Result<()>,
) -> Result<(), OutputError> {
    OutputFile::create(path)?.fill(write)
}

/// Makes a directory for results, and those above it, unless it is there.
pub fn create_private_dir(dir: &Path) -> Result<(), OutputError> {
    if let Some(pinball) = enclosing_pinball(dir) {
        return Err(OutputError::InsidePinball { path: dir.join("*"), pinball });
    }
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.map_err(|cause| OutputError::unwritable(dir, cause))
}

/// Whether two paths lead to one file, or would make the same one.
pub fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    match (identity(one), identity(other)) {
        (None, None) => {
            one.file_name() == other.file_name()
                && identity(parent_of(one)) == identity(parent_of(other))
        }
        (one, other) => one == other,
    }
}
