//! Records a command again and again, with another schedule each time, until it fails.
//!
//! Every run gets the same input. A pinball that is in the way is replaced only by a run that is kept.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use pinball_format::{Destination, Exit, Scratch, WriteError};
use pinball_recorder::{Error, Options, Recorded};

use crate::Notify;
use crate::inputs::Inputs;

/// The run that ended the search: it failed, was interrupted, or could not be written.
pub struct LastRun {
    /// Its number, from 1.
    pub number: u64,
    /// The value of `--chaos` that it had.
    pub seed: u64,
    /// Its pinball.
    pub recorded: Recorded,
}

/// Tries at most `runs` seeds, from that of `options` or a random one. `None` if every run passed.
pub fn until_failure(
    command: &[OsString],
    dir: &Path,
    mut options: Options,
    runs: u64,
    notify: Notify,
) -> Result<Option<LastRun>, Error> {
    let destination = Destination::reserve(dir, options.write.force)?;
    let replacing = match destination.holds_pinball() {
        true => Some((destination.scratch()?, destination)),
        false => {
            drop(destination);
            None
        }
    };
    let each = replacing.as_ref().map_or(dir.into(), |(scratch, _)| scratch.path().join("run"));
    let mut inputs = Inputs::inherited()?;
    let first_seed = options.chaos.unwrap_or_else(|| RandomState::new().hash_one(()) >> 40);
    for number in 1..=runs {
        let seed = first_seed.wrapping_add(number - 1);
        options.chaos = Some(seed);
        let record = || pinball_recorder::record(command, &each, &options, notify);
        let mut recorded = inputs.with_same_input(record)??;
        if recorded.exit == Exit::Code(0) && !recorded.was_interrupted && recorded.manifest.is_ok()
        {
            std::fs::remove_dir_all(&recorded.path)?;
            continue;
        }
        if let Some((scratch, destination)) = replacing {
            recorded.manifest = install(&recorded, scratch, destination).and(recorded.manifest);
            recorded.path = dir.into();
        }
        return Ok(Some(LastRun { number, seed, recorded }));
    }
    Ok(None)
}

fn install(run: &Recorded, scratch: Scratch, destination: Destination) -> Result<(), WriteError> {
    match &run.manifest {
        Err(error) => Err(destination.decline(&run.path, scratch, error.to_string())),
        // Ctrl-C is also how a deadlock is caught, so an interrupted run counts as a failure.
        Ok(_) => destination.install(&run.path, scratch),
    }
}
