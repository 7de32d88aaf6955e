//! `pinball translate`

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::translation;
use pinball_replayer::{Blocks, Observation, Point, ProcessChoice, Session};

use crate::failure::Failure;
use crate::open::{chosen, open};

/// Print a block's original and translated code side by side
#[derive(clap::Args)]
#[command(after_help = "The listing is for people, and changes with the translator.

Example:\n  pinball translate run --at main --with accesses")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// The code that runs next at a COUNT, SYMBOL[:N] or 0xADDRESS[:N]
    #[arg(long, value_name = "POINT")]
    at: Point,
    /// Include the code that is inserted to observe this
    #[arg(long, value_name = "WHAT", ignore_case = true)]
    with: Option<Observed>,
    /// The process [default: the first]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Observed {
    /// How often each block runs, as for bbv
    Counts,
    /// Each run of a block, as for a tool
    Blocks,
    /// The address of each access too
    Accesses,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let recording = open(&args.dir, false)?;
    let mut session = Session::open(
        &recording,
        chosen(recording.pinball(), &args.process)?.unwrap_or(recording.first_process()),
    )?;
    args.at.seek(&mut session, &mut ())?;
    let blocks = match args.with {
        None => Blocks::Ignored,
        Some(Observed::Counts) => Blocks::Counted,
        Some(Observed::Blocks) => Blocks::Traced,
        Some(Observed::Accesses) => Blocks::TracedWithAddresses,
    };
    session.observe(Observation { blocks, ..Observation::default() })?;
    translation::write(&mut session, &mut io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}
