//! The `pinball` command.

mod commands;
pub mod failure;
pub mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::failure::Failure;

/// Record a Linux program once, replay it exactly anywhere
#[derive(Parser)]
#[command(name = "pinball", version, after_help = EXAMPLE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLE: &str = "Example:
  pinball record -o run -- python3 script.py
  pinball verify run
  pinball replay run";

#[derive(Subcommand)]
enum Command {
    Verify(commands::verify::Args),
    Info(commands::info::Args),
    Dump(commands::dump::Args),
    Import(commands::import::Args),
    Completions(commands::completions::Args),
    Man(commands::man::Args),
}

fn run(command: Command) -> Result<ExitCode, Failure> {
    match command {
        Command::Verify(args) => commands::verify::run(args),
        Command::Info(args) => commands::info::run(args),
        Command::Dump(args) => commands::dump::run(args),
        Command::Import(args) => commands::import::run(args),
        Command::Completions(args) => commands::completions::run(args),
        Command::Man(args) => commands::man::run(args),
    }
}

fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => run(cli.command).unwrap_or_else(Failure::report),
        Err(error) => explain_usage(&error),
    }
}

/// Prints help, the version or a usage error.
fn explain_usage(error: &clap::Error) -> ExitCode {
    // A reader that has left needs no help.
    let _ = error.print();
    // `record` passes on its program's status, and programs often exit 2.
    let recording = std::env::args_os().nth(1).is_some_and(|command| command == "record");
    match (error.use_stderr(), recording) {
        (false, _) => ExitCode::SUCCESS,
        (true, false) => ExitCode::from(failure::USAGE),
        (true, true) => ExitCode::from(failure::RECORDING_FAILED),
    }
}
