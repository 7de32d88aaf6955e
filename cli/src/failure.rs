//! Why a command stopped, and the status that says so.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use pinball_files::{InputError, OutputError};
use pinball_format::{OpenError, Problem};
use pinball_replayer::Error;
use pinball_replayer::slice::SliceError;

use crate::output::say;

/// The pinball diverged, or is incomplete or damaged.
pub const BAD_PINBALL: u8 = 1;
/// Wrong usage, no pinball there, or this machine cannot do it.
pub const USAGE: u8 = 2;
/// Wrong usage of `record`, or the recording failed.
pub const RECORDING_FAILED: u8 = 125;

/// Ends a command with one line, "pinball: cause; remedy".
#[derive(Debug)]
pub struct Failure {
    status: u8,
    line: Option<String>,
}

impl Failure {
    /// `message` gives the cause and then the remedy. It is escaped when it is printed.
    pub fn new(status: u8, message: impl Display) -> Self {
        Self { status, line: Some(message.to_string()) }
    }

    /// A failure with the status [`USAGE`].
    pub fn usage(message: impl Display) -> Self {
        Self::new(USAGE, message)
    }

    /// A failure with the status [`BAD_PINBALL`].
    pub fn bad_pinball(message: impl Display) -> Self {
        Self::new(BAD_PINBALL, message)
    }

    /// Prints the line, and gives the status to exit with.
    pub fn report(self) -> ExitCode {
        self.line.into_iter().for_each(say);
        ExitCode::from(self.status)
    }
}

/// For writes to stdout alone: an error of any other file must name that file.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // The status that a shell shows for SIGPIPE: the work was not finished.
            io::ErrorKind::BrokenPipe => Self { status: 141, line: None },
            _ => Self::usage(format!("cannot write the output: {error}; send it somewhere else")),
        }
    }
}

impl From<OpenError> for Failure {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::NotAPinball { .. } => Self::usage(error),
            OpenError::Damaged { .. } => Self::bad_pinball(error),
        }
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::bad_pinball(problem)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Open(error) => error.into(),
            Error::Output(error) => error.into(),
            Error::Damaged(_)
            | Error::Diverged(_)
            | Error::NoRoom
            | Error::Sandbox(_)
            | Error::CannotStart(_)
            | Error::NoAddressSpace => Self::bad_pinball(error),
            Error::Debugger(_)
            | Error::Interrupted
            | Error::NoForks(_)
            | Error::MissingFeatures(_)
            | Error::NoSuchChoice(_)
            | Error::NoSuchProcess(_)
            | Error::NoSuchPoint(_) => Self::usage(error),
        }
    }
}

impl From<SliceError> for Failure {
    fn from(error: SliceError) -> Self {
        match error {
            SliceError::Replay(error) => error.into(),
            SliceError::Write(_) | SliceError::Range(_) => Self::usage(error),
        }
    }
}

impl From<pinball_recorder::Error> for Failure {
    fn from(error: pinball_recorder::Error) -> Self {
        Self::new(error.status(), error)
    }
}

impl From<InputError> for Failure {
    fn from(error: InputError) -> Self {
        Self::usage(error)
    }
}

impl From<OutputError> for Failure {
    fn from(error: OutputError) -> Self {
        match error {
            OutputError::Unwritable { cause, .. } if cause.kind() == io::ErrorKind::BrokenPipe => {
                cause.into()
            }
            _ => Self::usage(error),
        }
    }
}
