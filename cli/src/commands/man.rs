//! `pinball man`

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::CommandFactory;

use crate::Cli;
use crate::failure::Failure;

/// Print the manual page, or write one for every command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball man | man -l -")]
pub struct Args {
    /// Write pinball.1 and a page for each command into this directory
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    match args.output {
        None => clap_mangen::Man::new(Cli::command()).render(&mut io::stdout())?,
        Some(dir) => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &dir))
            .map_err(|error| {
                let dir = dir.display();
                Failure::usage(format!("cannot write to {dir}: {error}; choose another with -o"))
            })?,
    }
    Ok(ExitCode::SUCCESS)
}
