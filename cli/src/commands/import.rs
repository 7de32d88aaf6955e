//! `pinball import`

use std::path::PathBuf;
use std::process::ExitCode;

use pinball_format::{Code, WriteOptions};
use pinball_import::pinplay::{self, ImportError};

use crate::cleanup;
use crate::failure::Failure;

/// Turn a fat x86-64 pinball of PinPlay's into one of ours
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball import pinball.st/log_0 -o region")]
pub struct Args {
    /// What its files' names start with: log_0 for log_0.address
    basename: PathBuf,
    /// The directory to make
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace a pinball that is already there
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let basename = pinplay::basename(&args.basename).ok_or_else(|| {
        let path = args.basename.display();
        Failure::usage(format!("there is no {path}.address; give the name before that ending"))
    })?;
    cleanup::on_signals();
    let log = pinplay::read(&basename).map_err(|problem| explain(problem.into()))?;
    pinplay::import_by_replay(&log, &args.output, WriteOptions::derived(args.force))
        .map_err(explain)?;
    Ok(ExitCode::SUCCESS)
}

fn explain(error: ImportError) -> Failure {
    match &error {
        ImportError::Source(it) if matches!(it.code, Code::Unsupported | Code::NewerFormat) => {
            Failure::usage(error)
        }
        ImportError::Source(_) | ImportError::Replay(_) => Failure::bad_pinball(error),
        ImportError::Write(_) => Failure::usage(error),
    }
}
