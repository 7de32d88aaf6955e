//! A recording that another command goes on from, and which is of use only if it is complete.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::unistd::dup2_stdout;
use pinball_format::{Manifest, Problem, WriteError, WriteOptions};
use pinball_recorder::{Level, Options};

use crate::Notify;

/// Why there is no complete pinball.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    /// The recording could not start.
    #[error(transparent)]
    Record(#[from] pinball_recorder::Error),
    /// The pinball could not be written to its end.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// Something could not be logged.
    #[error(transparent)]
    Incomplete(#[from] Problem),
    /// The user or a scheduler ended it.
    #[error("it was interrupted; run the same command again")]
    Interrupted,
    /// The program's stdout could not be sent to stderr.
    #[error("cannot redirect stdout: {0}; raise `ulimit -n`")]
    Redirect(io::Error),
}

/// How such recordings are made.
#[derive(Clone, Copy)]
pub struct Capturer<'a> {
    /// The program's stdout goes to stderr, since the caller prints JSON on its own.
    pub stdout_to_stderr: bool,
    /// See [`Notify`].
    pub notify: Notify<'a>,
}

impl Capturer<'_> {
    /// Records a command into `dir`, over any pinball that is there.
    pub fn record(
        &self,
        command: &[OsString],
        level: Level,
        dir: &Path,
    ) -> Result<Manifest, CaptureError> {
        let write = WriteOptions { force: true, ..WriteOptions::default() };
        let options = Options {
            write,
            level,
            stands_in: true,
            checkpoints: true,
            dense_checkpoints: true,
            ..Options::default()
        };
        let redirection = self.stdout_to_stderr.then(Redirection::to_stderr).transpose();
        let _redirection = redirection.map_err(CaptureError::Redirect)?;
        let recorded = pinball_recorder::record(command, dir, &options, self.notify)?;
        if recorded.was_interrupted {
            return Err(CaptureError::Interrupted);
        }
        let manifest = recorded.manifest?;
        match manifest.shortcomings().into_iter().next() {
            Some(problem) => Err(problem.into()),
            None => Ok(manifest),
        }
    }
}

/// Holds the real stdout, and puts it back when it is dropped.
struct Redirection(OwnedFd);

impl Redirection {
    fn to_stderr() -> io::Result<Self> {
        let stdout = io::stdout().as_fd().try_clone_to_owned()?;
        dup2_stdout(io::stderr())?;
        Ok(Self(stdout))
    }
}

impl Drop for Redirection {
    fn drop(&mut self) {
        // Both descriptors are open, so it cannot fail.
        let _ = dup2_stdout(&self.0);
    }
}
