//! Where the cache is, and whether that place can be trusted.

use std::env;
use std::fs::DirBuilder;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::process::geteuid;

const DEFAULT_MEGABYTES: u64 = 1024;
const STICKY: u32 = 0o1000;

/// What the environment says about the cache.
pub struct Settings {
    /// Its directory.
    pub path: PathBuf,
    /// The most bytes that its entries may take.
    pub limit: u64,
}

/// Why runs do without a cache.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Unusable {
    #[error("PINBALL_CACHE turns it off")]
    Off,
    #[error("there is no home directory; name a directory with PINBALL_CACHE")]
    NoHome,
    #[error("PINBALL_CACHE is a relative path; give a whole path, or `off`")]
    Relative,
    #[error("PINBALL_CACHE_MB is not a whole number; give one such as 500")]
    BadLimit,
    #[error("nothing has been recorded with it yet")]
    Missing,
    #[error(
        "another user owns it, or can write to it; use chmod go-w, or name another directory with PINBALL_CACHE"
    )]
    NotPrivate,
    #[error("{0}; name another directory with PINBALL_CACHE")]
    System(#[from] io::Error),
}

impl Settings {
    /// Reads `PINBALL_CACHE`, `PINBALL_CACHE_MB`, `XDG_CACHE_HOME` and `HOME`.
    pub fn from_environment() -> Result<Self, Unusable> {
        let named = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let whole = |name| named(name).filter(|it| it.is_absolute());
        let path = match named("PINBALL_CACHE") {
            Some(word) if word.as_os_str().eq_ignore_ascii_case("off") => {
                return Err(Unusable::Off);
            }
            // Commands that run in other directories would each make one.
            Some(path) if path.is_relative() => return Err(Unusable::Relative),
            Some(path) => path,
            None => {
                let caches =
                    whole("XDG_CACHE_HOME").or_else(|| Some(whole("HOME")?.join(".cache")));
                caches.ok_or(Unusable::NoHome)?.join("pinball")
            }
        };
        let megabytes = named("PINBALL_CACHE_MB")
            .map_or(Some(DEFAULT_MEGABYTES), |text| text.to_str()?.trim().parse().ok());
        Ok(Self { path, limit: megabytes.ok_or(Unusable::BadLimit)?.saturating_mul(1 << 20) })
    }
}

/// Whether nobody but our user can have written a file or a directory.
pub fn is_private(status: &Stat) -> bool {
    status.st_uid == geteuid().as_raw() && status.st_mode & 0o022 == 0
}

pub fn open(path: &Path, creates: bool) -> Result<OwnedFd, Unusable> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let dir = match rustix::fs::open(path, flags, Mode::empty()) {
        Err(Errno::NOENT) if creates => return create(path).and_then(|()| open(path, false)),
        Err(Errno::NOENT) => return Err(Unusable::Missing),
        opened => opened.map_err(io::Error::from)?,
    };
    let status = rustix::fs::fstat(&dir).map_err(io::Error::from)?;
    if is_private(&status) { Ok(dir) } else { Err(Unusable::NotPrivate) }
}

fn create(path: &Path) -> Result<(), Unusable> {
    // Under `sudo`, root must not leave a directory in the user's home that the user cannot use.
    let nearest = path.ancestors().find_map(|it| it.metadata().ok());
    if nearest.is_some_and(|it| it.uid() != geteuid().as_raw() && it.mode() & STICKY == 0) {
        return Err(Unusable::NotPrivate);
    }
    Ok(DirBuilder::new().recursive(true).mode(0o700).create(path)?)
}
