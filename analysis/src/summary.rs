//! `pinpoints.json`: what `pinball pinpoints` did, and the regions that it made.
//!
//! The field names are JSON keys that users' scripts read, so they may be added to but not changed.

use std::path::Path;

use pinball_files::{InputError, Limits, read_text};
use pinball_format::Exit;
use serde::{Deserialize, Serialize};

use crate::estimate::Estimate;

pub const FILE_NAME: &str = "pinpoints.json";
/// The page that shows it.
pub const REPORT: &str = "report.html";

#[derive(Debug, thiserror::Error)]
enum SummaryError {
    #[error(
        "it has no {FILE_NAME}; give the directory that `pinball pinpoints` wrote for one workload"
    )]
    Missing,
    #[error("{0}; run `pinball pinpoints` again to write it anew")]
    Malformed(serde_json::Error),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub exit: Option<Exit>,
    /// The process that the regions are from, and its instructions.
    #[serde(default)]
    pub process: Option<u32>,
    pub instructions: u64,
    pub phases: Vec<Phase>,
    pub regions: Vec<Region>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<Estimate>,
    /// Such as which process was taken, or what a serial schedule hides.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// One workload of a suite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberSummary {
    /// Its directory, relative to the suite's.
    pub path: String,
    /// Why it did not pass.
    pub failure: Option<String>,
    #[serde(flatten)]
    pub summary: Summary,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub status: Status,
    pub reason: Option<String>,
    /// How long it took, in the run that did its work.
    #[serde(default)]
    pub seconds: Option<f64>,
    /// It failed for want of room.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disk_full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

/// Paths are relative to the directory of the summary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    /// `regions/ID`
    pub path: String,
    pub start: u64,
    pub length: u64,
    pub warmup: u64,
    pub weight: f64,
    /// With LoopPoint: the whole run's time is the sum of each region's times this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub multiplier: Option<f64>,
    /// The file of the first of `traces`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub traces: Vec<Trace>,
}

/// A row of `traces.csv`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub file: String,
    /// The region's weight, or this thread's share of it.
    pub weight: f64,
    /// These two count what the trace's reader does, such as each repetition of a `rep`.
    pub warmup: u64,
    pub length: u64,
    /// `None` if it holds all threads.
    pub thread: Option<u32>,
}

impl Region {
    pub fn set_traces(&mut self, traces: Vec<Trace>) {
        (self.trace, self.traces) = (traces.first().map(|it| it.file.clone()), traces);
    }

    pub fn id(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or(&self.path)
    }
}

impl Summary {
    pub fn read(dir: &Path) -> Result<Self, InputError> {
        let file = dir.join(FILE_NAME);
        if !file.exists() {
            return Err(InputError::whole(dir, SummaryError::Missing));
        }
        serde_json::from_str(&read_text(&file, Limits::SMALL)?)
            .map_err(|error| InputError::whole(&file, SummaryError::Malformed(error)))
    }

    pub fn failure(&self) -> Option<&Phase> {
        self.phases.iter().find(|phase| phase.status == Status::Failed)
    }
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        }
    }
}

/// The time of a phase, for people.
pub fn show_seconds(seconds: Option<f64>) -> String {
    seconds.map_or("-".into(), |seconds| format!("{seconds:.1} s"))
}
