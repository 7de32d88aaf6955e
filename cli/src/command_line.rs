//! The list of commands, and the way from a command line to one of them.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands;
use crate::failure::{self, Failure};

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
    Record(commands::record::Args),
    Save(commands::save::Args),
    Replay(commands::replay::Args),
    Verify(commands::verify::Args),
    Explain(commands::explain::Args),
    Info(commands::info::Args),
    Dump(commands::dump::Args),
    Pack(commands::pack::Args),
    Snippet(commands::snippet::Args),
    Import(commands::import::Args),
    Slice(commands::slice::Args),
    Bbv(commands::bbv::Args),
    Simpoint(commands::simpoint::Args),
    Pinpoints(commands::pinpoints::Args),
    Combine(commands::combine::Args),
    Debug(commands::debug::Args),
    Profile(commands::profile::Args),
    Trace(commands::trace::Args),
    Export(commands::export::Args),
    Translate(commands::translate::Args),
    Cache(commands::cache::Args),
    Completions(commands::completions::Args),
    Man(commands::man::Args),
}

fn run(command: Command) -> Result<ExitCode, Failure> {
    match command {
        Command::Record(args) => commands::record::run(args),
        Command::Save(args) => commands::save::run(args),
        Command::Replay(args) => commands::replay::run(args),
        Command::Verify(args) => commands::verify::run(args),
        Command::Explain(args) => commands::explain::run(args),
        Command::Info(args) => commands::info::run(args),
        Command::Dump(args) => commands::dump::run(args),
        Command::Pack(args) => commands::pack::run(args),
        Command::Snippet(args) => commands::snippet::run(args),
        Command::Import(args) => commands::import::run(args),
        Command::Slice(args) => commands::slice::run(args),
        Command::Bbv(args) => commands::bbv::run(args),
        Command::Simpoint(args) => commands::simpoint::run(args),
        Command::Pinpoints(args) => commands::pinpoints::run(args),
        Command::Combine(args) => commands::combine::run(args),
        Command::Debug(args) => commands::debug::run(args),
        Command::Profile(args) => commands::profile::run(args),
        Command::Trace(args) => commands::trace::run(args),
        Command::Export(args) => commands::export::run(args),
        Command::Translate(args) => commands::translate::run(args),
        Command::Cache(args) => commands::cache::run(args),
        Command::Completions(args) => commands::completions::run(args, Cli::command()),
        Command::Man(args) => commands::man::run(args, Cli::command()),
    }
}

/// `args` lack the program's own name.
pub fn parse_and_run(args: &[OsString]) -> Result<ExitCode, Failure> {
    match Cli::try_parse_from([&"pinball".into()].into_iter().chain(args)) {
        Ok(cli) => run(cli.command),
        Err(error) => explain_usage(&error, args),
    }
}

/// Prints help, the version or a usage error.
fn explain_usage(error: &clap::Error, args: &[OsString]) -> Result<ExitCode, Failure> {
    let printed = error.print();
    // `record` passes on its program's status, and programs often exit 2.
    let recording = args.first().is_some_and(|command| command == "record");
    Ok(match (error.use_stderr(), recording) {
        (false, _) => printed.map(|()| ExitCode::SUCCESS)?,
        (true, false) => ExitCode::from(failure::USAGE),
        (true, true) => ExitCode::from(failure::RECORDING_FAILED),
    })
}
