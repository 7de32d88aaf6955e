//! Runs a command line in PinPlay's spelling.

use std::ffi::OsString;
use std::process::ExitCode;

use pinball_analysis::pinplay::knobs::translate;
use pinball_files::create_private_dir;

use crate::command_line::parse_and_run;
use crate::failure::{self, Failure};
use crate::output::say;

/// Runs each command that `args` stand for, and returns the first status that is not 0.
pub fn run(args: &[OsString]) -> Result<ExitCode, Failure> {
    let has = |knob: &str| args.iter().take_while(|arg| *arg != "--").any(|arg| arg == knob);
    let recording = has("-log") && !has("-replay");
    let refusal = if recording { failure::RECORDING_FAILED } else { failure::USAGE };
    let translation = translate(args).map_err(|why| Failure::new(refusal, why))?;
    translation.notes.iter().for_each(say);
    if let Some(directory) = &translation.directory {
        create_private_dir(directory).map_err(|error| Failure::new(refusal, error))?;
    }
    let mut status = ExitCode::SUCCESS;
    for command in &translation.commands {
        let own = parse_and_run(command)?;
        if status == ExitCode::SUCCESS {
            status = own;
        }
    }
    Ok(status)
}
