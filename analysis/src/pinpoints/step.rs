//! The phases of the pipeline, and the names of the files that they make in its directory.

use serde::{Deserialize, Serialize};

use crate::trace::Format;

pub const WHOLE: &str = "whole";
/// The log before the last one, if that was made because a file had changed.
pub const OLD_WHOLE: &str = "whole.old";
pub const INPUTS: &str = "inputs.json";
pub const VECTORS: &str = "pinpoints.bb";
pub const SIMPOINTS: &str = "pinpoints.simpoints";
pub const WEIGHTS: &str = "pinpoints.weights";
pub const BY_COUNT: &str = "pinpoints.csv";
pub const BY_ADDRESS: &str = "pinpoints.pc.csv";
pub const REGIONS: &str = "regions";
pub const TRACES: &str = "traces";
pub const TRACE_TABLE: &str = "traces.csv";
pub const SIMULATE: &str = "simulate.sh";
/// Where `simulate.sh` puts the simulator's output, and `combine` looks for it.
pub const RESULTS: &str = "results";
pub const MISSES: &str = "misses.csv";
pub const RESUME: &str = "resume.json";

/// What follows a region's id in the name of a trace, for each format in [`trace_ending`].
pub const TRACE_ENDINGS: [&str; 5] = ["champsim.xz", "drmemtrace", "sift", "dram", "txt.xz"];

pub fn trace_ending(format: Format) -> &'static str {
    TRACE_ENDINGS[match format {
        Format::Champsim => 0,
        Format::Drmemtrace => 1,
        Format::Sift { .. } => 2,
        Format::Dram(_) => 3,
        Format::Memory | Format::Instructions => 4,
    }]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Step {
    Log,
    Verify,
    Profile,
    Cluster,
    Slice,
    VerifyRegions,
    Trace,
    Check,
}

impl Step {
    pub const ALL: [Self; 8] = {
        use Step::*;
        [Log, Verify, Profile, Cluster, Slice, VerifyRegions, Trace, Check]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Verify => "verify",
            Self::Profile => "profile",
            Self::Cluster => "cluster",
            Self::Slice => "slice",
            Self::VerifyRegions => "verify-regions",
            Self::Trace => "trace",
            Self::Check => "check",
        }
    }

    /// The plain files that it may make, and that go when it is outdated.
    pub(super) fn files(self) -> &'static [&'static str] {
        match self {
            Self::Profile => &[VECTORS],
            Self::Cluster => &[SIMPOINTS, WEIGHTS, BY_COUNT],
            Self::Slice => &[BY_ADDRESS],
            Self::Trace => &[TRACE_TABLE, SIMULATE],
            Self::Check => &[MISSES],
            Self::Log | Self::Verify | Self::VerifyRegions => &[],
        }
    }

    /// Whether `other` must be taken again when this one is. The last three stand side by side.
    pub(super) fn outdates(self, other: Self) -> bool {
        other == self || other > self && self <= Self::Slice
    }
}
