//! One workload of a suite: the command that does it, and what became of it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use pinball_files::{OutputError, create_private_dir};

use crate::pinpoints::Step;
use crate::summary::{MemberSummary, Summary};

/// Holds a member's messages and its program's output.
const LOG: &str = "pinpoints.log";

pub struct Member {
    pub name: String,
    pub dir: PathBuf,
    /// `pinball pinpoints` with its options, except those for the directory and the last step.
    pub command: Vec<OsString>,
    /// The last words of the command, which say what to record or to start from.
    pub source: Vec<OsString>,
}

/// What the user may want to hear of a member.
pub enum Progress {
    Started,
    Ended,
    /// It found the disk full while others ran, and is tried once more alone.
    Retried,
    /// Slurm has these jobs for it.
    Submitted(Vec<u64>),
}

/// Why a member did not pass.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("it has not ended")]
    Unfinished,
    #[error("it could not start: {0}")]
    CannotStart(io::Error),
    #[error("it ended with {0}")]
    Status(ExitStatus),
    #[error("Slurm job {id}, up to {}, ended as {state}", .until.name())]
    Job { id: u64, until: Step, state: String },
}

impl Member {
    pub fn log(&self) -> PathBuf {
        self.dir.join(LOG)
    }

    /// The file that a Slurm job makes when it has got up to `until`.
    pub(super) fn success_mark(&self, until: Step) -> PathBuf {
        self.dir.join(format!(".passed-{}", until.name()))
    }

    /// Makes its directory and its log, before a shell could make the log readable by all.
    pub(super) fn prepare(&self) -> Result<(), OutputError> {
        create_private_dir(&self.dir)?;
        self.open_log().map(drop).map_err(|cause| OutputError::unwritable(&self.log(), cause))
    }

    pub(super) fn open_log(&self) -> io::Result<File> {
        File::options().read(true).append(true).create(true).mode(0o600).open(self.log())
    }

    /// With `keeps_log`, the command goes on from a log that an earlier one has just made.
    pub(super) fn words(&self, until: Step, keeps_log: bool) -> Vec<OsString> {
        // With `=`, a directory may begin with a dash.
        let output = ["--output".as_ref(), self.dir.as_os_str()].join("=".as_ref());
        let mut own = vec![output, format!("--until={}", until.name()).into()];
        own.extend(keeps_log.then(|| "--keep-log".into()));
        [&self.command[..], &own, &self.source].concat()
    }

    pub(super) fn summary(&self, fault: Option<&Fault>) -> MemberSummary {
        let summary = Summary::read(&self.dir).unwrap_or_default();
        let failure = fault.map(|fault| match (fault, summary.failure()) {
            (Fault::Unfinished, _) => fault.to_string(),
            (_, Some(phase)) => {
                let reason = phase.reason.as_deref().unwrap_or_default();
                format!("{fault} in the phase {}: {reason}", phase.name)
            }
            (_, None) => format!("{fault}; its messages say why"),
        });
        MemberSummary { path: self.name.clone(), failure, summary }
    }
}
