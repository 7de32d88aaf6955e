//! Why an import failed.

use pinball_format::{Problem, WriteError};

/// Why a pinball was not imported.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    /// Its files are at fault.
    #[error(transparent)]
    Source(#[from] Problem),
    /// The new pinball could not be written.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// The replay that finds the system calls failed.
    #[error("the pinball does not replay: {0}")]
    Replay(#[from] ProbeError),
}

/// Why a replay could not tell what a system call was.
#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[cfg(feature = "replay")]
    #[error(transparent)]
    Replay(#[from] pinball_replayer::Error),
    #[error("thread {thread} is not alive at count {count}; copy its files again")]
    NoThread { thread: u32, count: u64 },
    #[error("it has no memory at {0:#x}; copy its files again")]
    NoMemory(u64),
}
