//! Why the pipeline, or one step of it, could not go on.

use std::io;
use std::path::PathBuf;

use pinball_capture::CaptureError;
use pinball_files::{InputError, OutputError};
use pinball_format::{OpenError, Problem, WriteError};
use pinball_replayer::slice::SliceError;

use crate::bb::MOST_SLICES;
use crate::estimate::Inaccuracy;
use crate::regions::CutsError;
use crate::trace::TraceError;

/// The directory cannot be used at all, so not even a summary says why.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error(transparent)]
    Output(#[from] OutputError),
    #[error("another `pinball pinpoints` is using {0}; wait for it to end")]
    InUse(PathBuf),
    #[error("{0} exists and is not from `pinball pinpoints`; choose another directory with -o")]
    ForeignFile(PathBuf),
    #[error("{0} would be replaced; choose another directory with -o")]
    ReplacesSource(PathBuf),
    #[error(
        "{log} is the finished log of another command, `{command:.200}` with --cpu {cpu}; choose \
         another directory with -o, or replace the log with --force"
    )]
    OtherLog { log: PathBuf, command: String, cpu: String },
}

/// A step failed. The summary holds this as the phase's reason.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Capture(#[from] CaptureError),
    #[error(
        "the program exited with status {0}, which a shell gives when it cannot find or run a \
         command; check the command's spelling, its directory and PATH"
    )]
    DidNotRun(u8),
    #[error("the process ran no instruction; choose another with --process")]
    NoInstructions,
    #[error("the run has {0} slices, and the limit is {MOST_SLICES}; raise --slice-size")]
    TooManySlices(u64),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Damaged(#[from] Problem),
    #[error(transparent)]
    Replay(#[from] pinball_replayer::Error),
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Output(#[from] OutputError),
    #[error(transparent)]
    Write(#[from] WriteError),
    #[error(transparent)]
    Cuts(#[from] CutsError),
    #[error(transparent)]
    Slice(#[from] SliceError),
    #[error(transparent)]
    Trace(#[from] TraceError),
    #[error(transparent)]
    Inaccurate(#[from] Inaccuracy),
    #[error("cannot start threads: {0}; lower --jobs")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    #[error("the disk is full; free some space, and run the same command again")]
    LogFillsDisk,
    #[error("{0}: {1}")]
    Region(String, Box<StepError>),
}

impl StepError {
    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::LogFillsDisk => true,
            Self::Write(error) | Self::Slice(SliceError::Write(error)) => error.is_disk_full(),
            Self::Output(OutputError::Unwritable { cause, .. })
            | Self::Trace(TraceError::Output(OutputError::Unwritable { cause, .. })) => {
                matches!(cause.kind(), StorageFull | QuotaExceeded)
            }
            Self::Region(_, error) => error.is_disk_full(),
            _ => false,
        }
    }
}
