//! Reads all the files of a pinball of PinPlay's, and lists what is wrong with them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use pinball_format::event::Ending;
use pinball_format::{Code, Header, Manifest, Problem, Process, Region, parent_of};

use super::global::Global;
use super::lines::{find, name_of, problem};
use super::log::Log;
use super::step::{Action, MAX_STEPS};
use super::thread::{self, Thread, Totals};
use super::{memory, schedule};

/// The files that all threads share.
const SHARED: [&str; 3] = [".global.log", ".address", ".text"];

/// The pinball's basename. `path` is either that, or one of its files, such as `NAME.address`.
pub fn basename(path: &Path) -> Option<PathBuf> {
    let stems = SHARED.iter().filter_map(|suffix| path.to_str()?.strip_suffix(suffix));
    let mut candidates = [path].into_iter().chain(stems.map(Path::new));
    let has_files = |it: &&Path| SHARED.iter().any(|suffix| find(it, suffix).is_some());
    candidates.find(has_files).filter(|_| !path.is_dir()).map(Path::to_owned)
}

/// What a set of files holds, however damaged.
#[derive(Default)]
pub struct Survey {
    /// PinPlay's version of its format.
    pub version: Option<(u32, u32)>,
    /// What is known, in the terms of our own pinballs.
    pub manifest: Manifest,
    /// The size of its files.
    pub bytes: u64,
    /// All that is wrong with it.
    pub problems: Vec<Problem>,
    /// Present if there is no problem.
    pub log: Option<Log>,
}

impl Survey {
    /// Reads every file, and notes the first fault of each.
    pub fn of(basename: &Path) -> Self {
        let mut survey = Self { bytes: size_of_files(basename), ..Self::default() };
        survey.manifest.header.origin = "PinPlay".into();
        survey.log = survey.read(basename);
        survey.manifest.complete = survey.log.is_some();
        survey
    }

    fn keep<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.problems.push(problem)).ok()
    }

    fn read(&mut self, basename: &Path) -> Option<Log> {
        let global = self.keep(Global::read(basename));
        let ranges = self.keep(memory::read_ranges(basename));
        let global = global?;
        let read_totals = |thread| self.keep(thread::read_totals(basename, &global, thread));
        let totals: Vec<_> = (0..global.threads).map(read_totals).collect();
        self.describe(basename, &global, &totals);
        self.keep(global.refusal().map_or(Ok(()), Err))?;

        let last_copies = self.keep(memory::find_last_copies(basename));
        if let (Some(ranges), Some(pages)) = (&ranges, &last_copies) {
            self.keep(memory::compare(basename, ranges, pages));
        }
        let (mut threads, mut room) = (Vec::new(), MAX_STEPS);
        for numbered in totals.into_iter().enumerate() {
            let thread = thread::read(basename, &global, numbered, room, &mut self.problems);
            room = room.saturating_sub(thread.as_ref().map_or(0, |thread| thread.steps.len()));
            threads.extend(thread);
        }
        let (ranges, last_copies) = ranges.zip(last_copies).filter(|_| self.problems.is_empty())?;
        let file =
            |thread, kind| name_of(basename, &thread::suffix(basename, &global, thread, kind));
        for (index, thread) in threads.iter().enumerate() {
            self.keep(check_injections(&file(index, "sel"), thread, &ranges));
        }
        let turns =
            self.keep(schedule::schedule(&threads, global.first_threads).map_err(|stuck| {
                let what = "is of a thread that is never made, or waits for what never happens";
                problem(Code::BadEvents, file(stuck, "race"), what)
            }))?;
        let header = Header { origin: "import".into(), ..self.manifest.header.clone() };
        let (basename, first_threads) = (basename.into(), global.first_threads);
        let log = Log { basename, header, ranges, last_copies, threads, first_threads, turns };
        self.problems.is_empty().then_some(log)
    }

    fn describe(&mut self, basename: &Path, global: &Global, totals: &[Option<Totals>]) {
        let sum =
            |of: fn(&Totals) -> u64| totals.iter().flatten().map(of).fold(0, u64::saturating_add);
        let instructions = sum(|totals| totals.instructions);
        if instructions == u64::MAX {
            let what = "and the other threads count more instructions than fit in 64 bits";
            self.problems.push(problem(Code::OverLimit, name_of(basename, ".0.result"), what));
        }
        self.version = Some(global.version);
        self.manifest.header.command = global.command.clone();
        self.manifest.header.region = Some(Region { length: instructions, ..Region::default() });
        self.manifest.processes.push(Process {
            command: global.command.clone(),
            instructions,
            threads: global.threads as u64,
            syscalls: sum(|totals| totals.syscalls),
            ending: Some(Ending::Unrecorded),
            ..Process::default()
        });
    }
}

/// Reads a pinball that has no problem, or returns its first.
pub fn read(basename: &Path) -> Result<Log, Problem> {
    let mut survey = Survey::of(basename);
    survey.log.ok_or_else(|| survey.problems.swap_remove(0))
}

fn check_injections(file: &str, thread: &Thread, ranges: &[Range<u64>]) -> Result<(), Problem> {
    let is_logged = |byte| memory::range_of(ranges, byte).is_some();
    thread.steps.iter().try_for_each(|step| match step.action {
        Action::Inject { address, size, .. }
            if !(is_logged(address) && is_logged(address + u64::from(size) - 1)) =>
        {
            let what = format!("writes to {address:#x}, which .address does not list");
            Err(problem(Code::PagesMismatch, file, what))
        }
        _ => Ok(()),
    })
}

fn size_of_files(basename: &Path) -> u64 {
    let prefix = name_of(basename, ".");
    let entries = parent_of(basename).read_dir().into_iter().flatten().flatten();
    let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    ours.flat_map(|entry| entry.metadata()).map(|file| file.len()).fold(0, u64::saturating_add)
}
