//! `pinpoints.json`: what `pinball pinpoints` did, and the regions that it made.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::InputError;
use crate::estimate::Estimate;
use crate::input::read_text;

pub const FILE_NAME: &str = "pinpoints.json";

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub status: Status,
    pub reason: Option<String>,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
}

impl Summary {
    pub fn read(dir: &Path) -> Result<Self, InputError> {
        let file = dir.join(FILE_NAME);
        let remedy = "give the directory that `pinball pinpoints -o` wrote";
        if !file.exists() {
            return Err(InputError::whole(dir, format!("it has no {FILE_NAME}; {remedy}")));
        }
        serde_json::from_str(&read_text(&file)?)
            .map_err(|error| InputError::whole(&file, format!("{error}; {remedy}")))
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
