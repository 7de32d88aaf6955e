//! Records a command again and again, with another schedule each time, until it fails.
//!
//! Every run gets the same input. A pinball that is in the way is replaced only by a run that is kept.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use pinball_format::{Destination, Scratch, WriteError};
use pinball_recorder::{Error, Options, Recorded, Recorder, Threading};

use crate::Notify;
use crate::inputs::Inputs;

/// One run in this many has its threads side by side, which finds other races than chaos does.
const RUNS_PER_PARALLEL: u64 = 4;

/// The run that ended the search: it failed, timed out or was interrupted.
pub struct LastRun {
    /// Its number, from 1.
    pub number: u64,
    /// The value of `--chaos` that it had; `None` if its threads ran side by side.
    pub seed: Option<u64>,
    /// Its pinball.
    pub recorded: Recorded,
}

/// What all runs share.
struct Search<'a> {
    command: &'a [OsString],
    options: &'a Options,
    notify: Notify<'a>,
    recorder: Recorder,
    inputs: Inputs,
    first_seed: u64,
    runs: u64,
    begun: AtomicU64,
}

/// Tries at most `runs` seeds, `jobs` at a time, from that of `options` or a random one. `None` if
/// every run passed. When one fails, the others are killed.
pub fn until_failure(
    command: &[OsString],
    dir: &Path,
    options: &Options,
    (runs, jobs): (u64, u64),
    notify: Notify,
) -> Result<Option<LastRun>, Error> {
    let first_seed = options.chaos.unwrap_or_else(|| RandomState::new().hash_one(()) >> 40);
    let (inputs, recorder) = (Inputs::inherited()?, Recorder::new(options)?);
    let search =
        Search { command, options, notify, recorder, inputs, first_seed, runs, begun: 0.into() };
    if jobs.min(runs) == 1 {
        return search.work(dir, true);
    }
    let scratch = Destination::reserve(dir, options.write.force)?.scratch()?;
    let name = dir.file_name().unwrap_or("run".as_ref());
    let places = (0..jobs.min(runs)).map(|job| scratch.path().join(job.to_string()).join(name));
    let Some(mut last) = search.work_side_by_side(places)? else { return Ok(None) };
    // The recorder has filled in any `%p`.
    let name = last.recorded.path.file_name().filter(|_| dir.file_name().is_some());
    let dir = name.map_or(dir.into(), |name| dir.with_file_name(name));
    let installed = install(&last.recorded, scratch, &dir, options.write.force);
    last.recorded.manifest = installed.and(last.recorded.manifest);
    last.recorded.path = dir;
    Ok(Some(last))
}

impl Search<'_> {
    fn work_side_by_side(
        &self,
        places: impl Iterator<Item = PathBuf>,
    ) -> Result<Option<LastRun>, Error> {
        let work = |dir: PathBuf| {
            let made = dir.parent().map_or(Ok(()), fs::create_dir).map_err(Error::from);
            made.and_then(|()| self.work(&dir, false)).inspect_err(|_| _ = self.recorder.cancel())
        };
        let results = thread::scope(|scope| {
            let start = |dir| thread::Builder::new().spawn_scoped(scope, move || work(dir));
            let workers: Result<Vec<_>, _> = places.map(start).collect();
            let workers = workers.inspect_err(|_| _ = self.recorder.cancel())?;
            let ended = workers.into_iter().map(thread::ScopedJoinHandle::join);
            let results =
                ended.map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            Ok::<_, Error>(Vec::from_iter(results.filter_map(Result::transpose)))
        })?;
        // A failure that was caught counts for more than another job's error.
        results.into_iter().min_by_key(Result::is_err).transpose()
    }

    /// Makes one run after another in `dir`, until there is none left or any job's has failed.
    fn work(&self, dir: &Path, is_alone: bool) -> Result<Option<LastRun>, Error> {
        loop {
            let number = self.begun.fetch_add(1, Relaxed) + 1;
            if number > self.runs || self.recorder.is_cancelled() {
                return Ok(None);
            }
            let is_parallel = match self.options.threading {
                _ if self.options.chaos.is_some() => false,
                Threading::Auto => number.is_multiple_of(RUNS_PER_PARALLEL),
                threading => threading == Threading::Parallel,
            };
            let seed = (!is_parallel).then(|| self.first_seed.wrapping_add(number - 1));
            let options =
                Options { chaos: seed, threading: Threading::Parallel, ..self.options.clone() };
            let run = self.inputs.with_same_input(is_alone, |inputs| {
                self.recorder.run(self.command, dir, &options, inputs, self.notify)
            })??;
            // Ctrl-C is also how a deadlock is caught, so an interrupted run counts as a failure.
            if !run.has_passed() && self.recorder.cancel() {
                return Ok(Some(LastRun { number, seed, recorded: run.keep() }));
            }
            run.discard();
        }
    }
}

fn install(run: &Recorded, scratch: Scratch, dir: &Path, force: bool) -> Result<(), WriteError> {
    match (Destination::reserve(dir, force), &run.manifest) {
        (Ok(destination), Err(error)) if destination.holds_pinball() => {
            Err(destination.decline(&run.path, scratch, error.to_string()))
        }
        (Ok(destination), _) => destination.install(&run.path, scratch),
        (Err(error), _) => {
            scratch.keep();
            let (dir, kept, cause) = (dir.into(), run.path.clone(), error.to_string());
            Err(WriteError::NotInstalled { dir, kept, cause })
        }
    }
}
