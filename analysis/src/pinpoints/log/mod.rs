//! The step `log`: records the program, unless the directory has a log that still stands for it.
//!
//! A finished log may have taken hours. It is replaced only by another finished one, and only if
//! the user forces that or what the program read has changed; in that case it is kept as well.

mod inputs;
mod paths;

use std::fs;
use std::path::Path;

use pinball_capture::{CaptureError, Capturer};
use pinball_files::OutputError;
use pinball_format::{Destination, Exit, Manifest, Pinball};

use self::inputs::{Change, Inputs};
use super::directory::{Directory, is_intact};
use super::error::{DirectoryError, StepError};
use super::settings::Command;
use super::step::{INPUTS, OLD_WHOLE, Step, WHOLE};

/// What the directory has for a command.
pub enum Existing {
    /// No log that is to be used.
    Nothing,
    Current,
    Stale(Change),
}

/// The status, if it is a shell's for a command that it cannot find or run.
pub fn did_not_run(exit: Option<Exit>) -> Option<u8> {
    match exit {
        Some(Exit::Code(status @ (126 | 127))) => Some(status),
        _ => None,
    }
}

/// Changes nothing, and refuses a directory whose log the command must not replace.
pub fn examine(directory: &Directory, command: &Command) -> Result<Existing, DirectoryError> {
    let log = directory.path(WHOLE);
    let is_finished = |it: &Manifest| it.complete && did_not_run(it.exit).is_none();
    let Some(pinball) = Pinball::open(&log).ok().filter(|it| is_finished(it.manifest())) else {
        return Ok(Existing::Nothing);
    };
    let (header, words) = (pinball.header(), command.words.iter().map(|it| it.to_string_lossy()));
    let is_same = words.eq(header.command.iter().map(String::as_str))
        && header.cpu.level == command.level.name();
    if !is_same && !command.force {
        let (command, cpu) = (header.command.join(" "), header.cpu.level.clone());
        return Err(DirectoryError::OtherLog { log, command, cpu });
    } else if !is_same || command.force && !command.keep_log || !is_intact(&log) {
        return Ok(Existing::Nothing);
    } else if command.keep_log {
        return Ok(Existing::Current);
    }
    let change = match directory.read_json::<Inputs>(INPUTS).filter(|it| it.are_of(&pinball)) {
        Some(inputs) => inputs.first_change(&command.words),
        None => Inputs::first_newer_than(&pinball, &directory.path("")),
    };
    Ok(change.map_or(Existing::Current, Existing::Stale))
}

/// Records the command. On a failure, the directory still has all that it had.
pub fn record(
    directory: &mut Directory,
    command: &Command,
    keeps_old: bool,
    capturer: Capturer,
) -> Result<(), StepError> {
    let whole = directory.path(WHOLE);
    let scratch = Destination::reserve(&whole, true)?.scratch()?;
    let new = scratch.path().join(WHOLE);
    let manifest = match capturer.record(&command.words, command.level, &new) {
        Err(CaptureError::Write(error)) if error.is_disk_full() => Err(StepError::LogFillsDisk),
        other => other.map_err(StepError::from),
    }?;
    if let Some(status) = did_not_run(manifest.exit) {
        return Err(StepError::DidNotRun(status));
    }
    let inputs = Inputs::of(&Pinball::open(&new)?, &command.words, &directory.path(""))?;
    directory.discard(Step::Log)?;
    if keeps_old {
        set_aside(&whole, &directory.path(OLD_WHOLE))?;
    }
    Destination::reserve(&whole, true)?.install(&new, scratch)?;
    Ok(directory.write_json(INPUTS, &inputs)?)
}

fn set_aside(log: &Path, old: &Path) -> Result<(), StepError> {
    let unwritable = |cause| OutputError::unwritable(old, cause);
    if Destination::reserve(old, true)?.holds_pinball() {
        fs::remove_dir_all(old).map_err(unwritable)?;
    }
    Ok(fs::rename(log, old).map_err(unwritable)?)
}
