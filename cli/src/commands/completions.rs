//! `pinball completions`

use std::io::{self, Write};
use std::process::ExitCode;

use clap_complete::Shell;

use crate::failure::Failure;

/// Print a script that completes pinball's arguments in a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(pinball completions bash)")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args, mut pinball: clap::Command) -> Result<ExitCode, Failure> {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut pinball, "pinball", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
