//! Why a suite could not be run. A member that fails is no such error.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use pinball_files::{InputError, OutputError};

const NO_SLURM: &str = "run this where Slurm's commands work, or use --executor local";

#[derive(Debug, thiserror::Error)]
pub enum SuiteError {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Output(#[from] OutputError),
    #[error("{0} holds the results of one workload; give the suite another directory with -o")]
    HoldsOneWorkload(PathBuf),
    #[error("{0} exists and is not from `pinball pinpoints`; choose another directory with -o")]
    ForeignFile(PathBuf),
    #[error("cannot start threads: {0}; lower --jobs")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    #[error("cannot run {0}: {1}; {NO_SLURM}")]
    CannotRun(String, io::Error),
    #[error("{program} failed: {said}; {NO_SLURM}")]
    Refused { program: String, said: String },
    #[error("sbatch answered '{0:.80}', not a job id; use --executor local")]
    NoJobId(String),
    #[error("{} cannot be written in a shell script; rename it", .0.display())]
    Unquotable(OsString),
}
