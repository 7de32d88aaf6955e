//! The `pinball` command. It parses arguments and prints results; the work is the libraries'.

// These macros panic when their stream is full or closed. `output` has what to use instead.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod arguments;
mod cleanup;
mod command_line;
mod commands;
mod failure;
mod knobs;
mod notices;
mod open;
mod output;
mod progress;

use std::process::ExitCode;

use pinball_analysis::pinplay::knobs::begins_with_knob;

use crate::failure::Failure;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let run = if begins_with_knob(&args) { knobs::run } else { command_line::parse_and_run };
    run(&args).unwrap_or_else(Failure::report)
}
