//! What the caller asks of the pipeline, and how it hears of the progress.

use std::ffi::OsString;
use std::path::PathBuf;

use pinball_capture::Level;
use serde::{Deserialize, Serialize};

use super::step::Step;
use pinball_replayer::ProcessChoice;

use crate::simpoint::Clusters;
use crate::summary::Phase;
use crate::trace::Format;

pub enum Source {
    Command(Command),
    Pinball(PathBuf),
}

/// A program to record.
pub struct Command {
    /// The program and its arguments.
    pub words: Vec<OsString>,
    pub level: Level,
    /// Record it even if the directory holds a finished log, of this command or of another.
    pub force: bool,
    /// Use a finished log of this command, whatever has changed since. This wins over `force`.
    pub keep_log: bool,
}

/// How a run is divided into slices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// By instructions.
    #[default]
    SimPoint,
    /// By work, at loop entries, and with a part of the vector for each thread.
    LoopPoint,
}

pub struct Settings {
    pub source: Source,
    /// `None` for the one with the most instructions.
    pub process: Option<ProcessChoice>,
    pub method: Method,
    pub slice_size: u64,
    /// `None` for what each region is measured to need.
    pub warmup: Option<u64>,
    pub clusters: Clusters,
    pub coverage: f64,
    pub seed: u64,
    pub trace: Option<Format>,
    pub check: bool,
    /// How many regions are worked on at once.
    pub jobs: usize,
    /// The last step to take.
    pub until: Option<Step>,
    /// Warnings for the report.
    pub notes: Vec<String>,
}

/// Shows the user what the pipeline does.
pub trait Observer: Sync {
    fn progress(&self, step: Step, done: u64, total: u64);
    fn ended(&self, phase: &Phase);
    fn warn(&self, note: &str);
}
