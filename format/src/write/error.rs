//! Why a pinball could not be written.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::manifest::{Cause, Stop};

/// Why a pinball could not be written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WriteError {
    /// Something is in the way.
    #[error("{dir} exists; choose another name with -o, or replace a pinball with --force")]
    Exists {
        /// Where.
        dir: PathBuf,
    },
    /// Something is in the way that `force` does not replace.
    #[error("{dir} {reason}, and --force replaces only a pinball; choose another name with -o")]
    NotAPinball {
        /// Where.
        dir: PathBuf,
        /// What it is.
        reason: String,
    },
    /// Another process is writing or replacing the pinball that is in the way.
    #[error("{dir} is still being written; wait for that to end, or choose another name with -o")]
    InUse {
        /// Where.
        dir: PathBuf,
    },
    /// The new pinball would lie within another one.
    #[error("{dir} would be inside the pinball {pinball}; choose a place outside it with -o")]
    InsidePinball {
        /// Where.
        dir: PathBuf,
        /// The pinball around it.
        pinball: PathBuf,
    },
    /// The directory or its first files could not be made.
    #[error("cannot create {dir}: {cause}; choose a place that you can write to with -o")]
    Create {
        /// Where.
        dir: PathBuf,
        /// Why not.
        cause: String,
    },
    /// The new pinball did not get its name. Whatever had that name is untouched.
    #[error("{cause}; {dir} is left as it was, and the new pinball is {kept}")]
    NotInstalled {
        /// The name that it was to get.
        dir: PathBuf,
        /// Where it is instead.
        kept: PathBuf,
        /// Why.
        cause: String,
    },
    /// A write to a pinball that was to appear only when finished has failed. Nothing is left of it.
    #[error("cannot write {dir}: {}; make room for it, and run the same command again", .stop.detail)]
    Discarded {
        /// The name that it was to get.
        dir: PathBuf,
        /// The failure.
        stop: Stop,
    },
    /// A write failed. What came before it is usable.
    #[error("{}", .0.problem())]
    Stopped(Stop),
}

impl WriteError {
    /// Whether the cause is a full disk or quota.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Stopped(stop) | Self::Discarded { stop, .. } if stop.cause == Cause::DiskFull)
    }

    /// [`Self::Create`], from any cause.
    pub fn create(dir: &Path, cause: impl Display) -> Self {
        Self::Create { dir: dir.into(), cause: cause.to_string() }
    }
}
