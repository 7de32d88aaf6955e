//! Runs a command line in PinPlay's spelling.

use std::ffi::OsString;
use std::process::ExitCode;

use pinball_analysis::pinplay::knobs::translate;
use pinball_format::text::escape;

use crate::failure::{self, Failure};

/// Runs each command that `args` stand for, and returns the first status that is not 0.
pub fn run(args: &[OsString]) -> Result<ExitCode, Failure> {
    let has = |knob: &str| args.iter().take_while(|arg| *arg != "--").any(|arg| arg == knob);
    let recording = has("-log") && !has("-replay");
    let refusal = if recording { failure::RECORDING_FAILED } else { failure::USAGE };
    let translation = translate(args).map_err(|why| Failure::new(refusal, why))?;
    for note in &translation.notes {
        eprintln!("pinball: {}", escape(note));
    }
    if let Some(directory) = &translation.directory {
        std::fs::create_dir_all(directory).map_err(|error| {
            let directory = directory.display();
            let why = format!("cannot create {directory}: {error}; choose another -log:basename");
            Failure::new(refusal, why)
        })?;
    }
    let mut status = ExitCode::SUCCESS;
    for command in &translation.commands {
        let own = crate::parse_and_run(command)?;
        if status == ExitCode::SUCCESS {
            status = own;
        }
    }
    Ok(status)
}
