//! What can be wrong with a pinball.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use serde::ser::{Serialize, SerializeStruct, Serializer};

/// A kind of problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// The manifest is gone.
    NoManifest,
    /// Another file is gone.
    MissingFile,
    /// A file is there, but cannot be read.
    Unreadable,
    /// A file is a link, a directory or a device.
    NotAFile,
    /// A `.address` file has no bytes.
    EmptyAddressFile,
    /// A file is cut short.
    Truncated,
    /// A file goes on past its end.
    Extended,
    /// A file's bytes have changed.
    ChecksumMismatch,
    /// A file is from another pinball, or has been renamed.
    ForeignFile,
    /// A file's checksums hold, but it cannot be decoded.
    Malformed,
    /// A limit of the reader is passed.
    OverLimit,
    /// Events, stored pages and `.address` disagree.
    PagesMismatch,
    /// Events are not in a possible order.
    BadEvents,
    /// The manifest tells another story than the events.
    SummaryMismatch,
    /// The recording never ended.
    NoExitStatus,
    /// Recording stopped: the disk or a quota was full.
    DiskFull,
    /// Recording stopped at `--max-size` or at the limit on a file's size.
    SizeLimit,
    /// Recording stopped at another failed write.
    WriteFailed,
    /// Something happened that could not be logged.
    LostEvents,
    /// The format is newer than this build.
    NewerFormat,
    /// It is valid, but of a kind that we cannot use.
    Unsupported,
    /// A replay did not follow the recording.
    Diverged,
}

impl Code {
    /// The stable name for scripts, and the next step for people.
    pub fn name_and_remedy(self) -> (&'static str, &'static str) {
        const COPY: &str = "copy the pinball again from its source, or record it again";
        const COPY_OR_PARTIAL: &str = "copy the pinball again, or use what is left with --partial";
        const RECORD: &str = "record it again, and report a bug if that gives the same";
        match self {
            Self::NoManifest => ("no-manifest", COPY),
            Self::MissingFile => ("missing-file", COPY),
            Self::Unreadable => {
                ("unreadable", "check the file's permissions, its disk and `ulimit -n`")
            }
            Self::NotAFile => ("not-a-file", "put the file itself there (cp -rL follows links)"),
            Self::EmptyAddressFile => ("empty-address-file", COPY),
            Self::Truncated => ("truncated", COPY_OR_PARTIAL),
            Self::Extended => ("extended", COPY),
            Self::ChecksumMismatch => ("checksum-mismatch", COPY),
            Self::ForeignFile => ("foreign-file", "copy the pinball again, into a new directory"),
            Self::Malformed => ("malformed", RECORD),
            Self::OverLimit => ("over-limit", "record a smaller part of the run"),
            Self::PagesMismatch => ("pages-mismatch", RECORD),
            Self::BadEvents => ("bad-events", RECORD),
            Self::SummaryMismatch => ("summary-mismatch", RECORD),
            Self::NoExitStatus => {
                ("no-exit-status", "record it again, or replay what is there with --partial")
            }
            Self::DiskFull => {
                ("disk-full", "free some space and record again, or replay with --partial")
            }
            Self::SizeLimit => {
                ("size-limit", "raise the limit and record again, or replay with --partial")
            }
            Self::WriteFailed => {
                ("write-failed", "remove that cause and record again, or replay with --partial")
            }
            Self::LostEvents => {
                ("lost-events", "record again without that, or replay up to it with --partial")
            }
            Self::NewerFormat => ("newer-format", "install a newer `pinball`"),
            Self::Unsupported => ("unsupported", "record the program with `pinball record`"),
            Self::Diverged => ("diverged", "replay on the kind of CPU that recorded it"),
        }
    }
}

/// One thing that is wrong with a pinball. Its text may hold a guest's: escape it for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}; {remedy}")]
pub struct Problem {
    /// What kind of thing.
    pub code: Code,
    /// The file at fault, within the pinball.
    pub file: String,
    /// What was found. It starts with the file's name.
    pub message: String,
    /// What to do about it.
    pub remedy: &'static str,
}

impl Problem {
    /// `predicate` continues a sentence that starts with the file's name.
    pub fn new(code: Code, file: impl Display, predicate: impl Display) -> Self {
        let (message, remedy) = (format!("{file} {predicate}"), code.name_and_remedy().1);
        Self { code, file: file.to_string(), message, remedy }
    }

    /// A file could not be opened or read.
    pub fn io(file: impl Display, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::new(Code::MissingFile, file, "is missing"),
            io::ErrorKind::UnexpectedEof => Self::new(Code::Truncated, file, "is cut short"),
            _ => Self::new(Code::Unreadable, file, format!("cannot be read: {error}")),
        }
    }
}

impl Serialize for Problem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Problem", 4)?;
        fields.serialize_field("code", self.code.name_and_remedy().0)?;
        fields.serialize_field("file", &self.file)?;
        fields.serialize_field("message", &self.message)?;
        fields.serialize_field("remedy", self.remedy)?;
        fields.end()
    }
}

/// Why a pinball cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// There is none there.
    #[error(
        "{path} is not a pinball: {reason}; name a directory that `pinball record` made, or a file that `pinball pack` made"
    )]
    NotAPinball {
        /// Where we looked.
        path: PathBuf,
        /// What is there instead.
        reason: String,
    },
    /// Its manifest is of no use.
    #[error("{path}: {problem}")]
    Damaged {
        /// The pinball.
        path: PathBuf,
        /// What is wrong with its manifest.
        problem: Problem,
    },
}
