//! `pinball save`

use std::path::PathBuf;
use std::process::ExitCode;

use pinball_format::{SaveError, save};

use crate::cleanup;
use crate::failure::Failure;

/// Copy the window of a `record --last` into a pinball, and let the recording go on
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pinball record -o live --last 30 -- ./server &\n  pinball save live -o incident"
)]
pub struct Args {
    /// What `record --last` is writing, or was writing when it was killed
    dir: PathBuf,
    /// Where the pinball goes
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace a pinball that is already there
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    cleanup::on_signals();
    let manifest = save(&args.dir, &args.output, args.force).map_err(|error| match error {
        SaveError::Open(error) => error.into(),
        SaveError::Write(_) | SaveError::NoWindow(_) => Failure::usage(error),
    })?;
    manifest.shortcomings().pop().map_or(Ok(ExitCode::SUCCESS), |problem| Err(problem.into()))
}
