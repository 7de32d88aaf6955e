//! From a command line to weighted regions, in steps that can be resumed.

mod measure;
mod parallel;
pub mod slurm;
mod state;
mod steps;
mod traces;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinball_format::Process;
use pinball_format::units::show_count;
use pinball_replayer::Recording;

pub use self::parallel::in_parallel;
use self::state::Directory;
pub use self::state::{REPORT, Step};
use crate::pages::report::Report;
use crate::simpoint::{Clusters, Slices};
use crate::summary::{Exit, Phase, Status, Summary};

pub const DEFAULT_WARMUP: u64 = 30_000_000;

/// One line, with the cause and the remedy.
type Why = String;

pub enum Source {
    /// A program with its arguments, and the value of `--cpu`.
    Command(Vec<OsString>, String),
    Pinball(PathBuf),
}

pub struct Settings {
    pub source: Source,
    /// `None` for the one with the most instructions.
    pub process: Option<u32>,
    pub slice_size: u64,
    pub warmup: u64,
    pub clusters: Clusters,
    pub coverage: f64,
    pub seed: u64,
    pub trace: bool,
    pub check: bool,
    /// How many regions are worked on at once.
    pub jobs: usize,
    /// The last step to take.
    pub until: Option<Step>,
    /// Warnings for the report.
    pub notes: Vec<String>,
}

/// What the steps need of their caller.
pub trait Host: Sync {
    /// Records a command into `dir`, over any pinball that is there.
    fn record(&self, command: &[OsString], cpu: &str, dir: &Path) -> Result<(), Why>;
    fn progress(&self, step: Step, done: u64, total: u64);
    fn ended(&self, phase: &Phase);
    fn warn(&self, note: &str);
}

/// Takes the steps that `dir` does not hold yet. A step that fails is in the summary; an error
/// says that `dir` cannot be used.
pub fn run(dir: &Path, settings: &Settings, host: &dyn Host) -> Result<Summary, Why> {
    let directory = Directory::claim(dir, &settings.source)?;
    let mut run = Run { settings, host, directory, subject: None, slices: None, notes: Vec::new() };
    settings.notes.iter().for_each(|note| run.warn(note.clone()));
    let steps = Vec::from_iter(Step::ALL.into_iter().filter(|&step| match step {
        Step::Trace => settings.trace,
        Step::Check => settings.check,
        _ => true,
    }));
    let not_reached = |&step: &Step| phase(step, Status::Skipped, Some("not reached".into()));
    let mut phases = Vec::from_iter(steps.iter().map(not_reached));
    for (index, &step) in steps.iter().enumerate() {
        if settings.until.is_some_and(|until| step > until) {
            break;
        }
        // This is what stays if the job is killed.
        let unfinished = "it did not finish; run the same command again to resume";
        phases[index] = phase(step, Status::Failed, Some(unfinished.into()));
        run.publish(&phases)?;
        phases[index] = match run.take(step) {
            Ok(None) => phase(step, Status::Passed, None),
            Ok(skipped) => phase(step, Status::Skipped, skipped),
            Err(why) => phase(step, Status::Failed, Some(why)),
        };
        host.ended(&phases[index]);
        if phases[index].status == Status::Failed {
            break;
        }
    }
    run.publish(&phases)
}

fn phase(step: Step, status: Status, reason: Option<String>) -> Phase {
    Phase { name: step.name().into(), status, reason }
}

/// The process that regions are cut from.
struct Subject {
    recording: Arc<Recording>,
    process: Process,
}

impl Subject {
    fn instructions(&self) -> u64 {
        self.process.instructions - self.process.first_count
    }
}

struct Run<'a> {
    settings: &'a Settings,
    host: &'a dyn Host,
    directory: Directory,
    /// Known once the pinball is verified.
    subject: Option<Subject>,
    /// What `profile` has just written, which saves reading it.
    slices: Option<Slices>,
    notes: Vec<String>,
}

impl Run<'_> {
    /// Returns why there was nothing to do, if so.
    fn take(&mut self, step: Step) -> Result<Option<String>, Why> {
        if let (Step::Log, Source::Pinball(_)) = (step, &self.settings.source) {
            return Ok(Some("the pinball is given".into()));
        }
        let options = self.options_of(step);
        let is_done = self.directory.holds(step, &options);
        if !is_done {
            self.directory.discard(step)?;
            self.perform(step)?;
        }
        if step == Step::Verify {
            self.choose_process()?;
        }
        self.directory.commit(step, options)?;
        Ok(is_done.then(|| "done before, with the same options".into()))
    }

    /// All that a step's results depend on, besides those of the steps before it.
    fn options_of(&self, step: Step) -> String {
        let Settings { slice_size, warmup, clusters, coverage, seed, .. } = self.settings;
        let process = self.subject.as_ref().map(|subject| subject.process.index);
        match (step, &self.settings.source) {
            (Step::Log, Source::Command(command, cpu)) => format!("{command:?} {cpu}"),
            (Step::Verify, _) => pinball_format::Pinball::open(&self.whole())
                .map_or(String::new(), |pinball| pinball.manifest().id.clone()),
            (Step::Profile, _) => format!("{process:?} {slice_size}"),
            (Step::Cluster, _) => format!("{clusters:?} {coverage} {seed}"),
            (Step::Slice, _) => warmup.to_string(),
            _ => String::new(),
        }
    }

    fn whole(&self) -> PathBuf {
        match &self.settings.source {
            Source::Command(..) => self.directory.path(state::WHOLE),
            Source::Pinball(path) => path.clone(),
        }
    }

    fn subject(&self) -> &Subject {
        self.subject.as_ref().expect("the steps that use it come after `verify`")
    }

    fn warn(&mut self, note: String) {
        self.host.warn(&note);
        self.notes.push(note);
    }

    fn choose_process(&mut self) -> Result<(), Why> {
        let recording = Recording::open(&self.whole(), false).map_err(|it| it.to_string())?;
        let manifest = recording.pinball().manifest();
        let busiest = manifest.processes.iter().max_by_key(|it| it.instructions - it.first_count);
        let index = self.settings.process.or(busiest.map(|it| it.index)).unwrap_or(0);
        let missing = || pinball_replayer::Error::NoSuchProcess(index).to_string();
        let process = manifest.process(index).ok_or_else(missing)?.clone();
        recording.vendor_warning().into_iter().for_each(|note| self.warn(note));
        if let Some(exit) = manifest.exit.filter(|exit| exit.status() != 0) {
            self.warn(format!("the program {exit}; the regions stand for that run"));
        }
        if manifest.processes.len() > 1 && self.settings.process.is_none() {
            self.warn(format!(
                "of {} processes, process {index} ({:.80}) is taken, since it has the most \
                 instructions, {}; choose another with --process",
                manifest.processes.len(),
                process.command.join(" "),
                show_count(process.instructions - process.first_count)
            ));
        }
        if process.threads > 1 {
            self.warn(format!(
                "the {} threads ran one at a time, and a serial schedule cannot represent \
                 contention for caches and locks, spinning, or how their phases overlap on \
                 several cores; a trace holds the busiest thread of its region",
                process.threads
            ));
        }
        self.subject = Some(Subject { recording, process });
        Ok(())
    }

    /// Writes the summary and the report as things stand.
    fn publish(&self, phases: &[Phase]) -> Result<Summary, Why> {
        let (state, subject) = (&self.directory.state, self.subject.as_ref());
        let manifest = subject.map(|subject| subject.recording.pinball().manifest());
        let summary = Summary {
            exit: manifest.and_then(|manifest| manifest.exit).map(|exit| match exit {
                pinball_format::Exit::Code(code) => Exit::Code(code.into()),
                pinball_format::Exit::Signal(signal) => Exit::Signal(signal.into()),
            }),
            process: subject.map(|subject| subject.process.index),
            instructions: subject.map_or(0, Subject::instructions),
            phases: phases.to_vec(),
            regions: state.regions.clone(),
            check: state.check,
            warnings: self.notes.clone(),
        };
        let command = match &self.settings.source {
            Source::Command(command, _) => command.join(" ".as_ref()).display().to_string(),
            Source::Pinball(path) => path.display().to_string(),
        };
        let simulate = self.directory.read(state::SIMULATE);
        let report = Report {
            command: &manifest.map_or(command, |manifest| manifest.header.command.join(" ")),
            summary: &summary,
            first_count: subject.map_or(0, |subject| subject.process.first_count),
            slice_size: self.settings.slice_size,
            labels: state.selection.as_ref().map_or(&[], |selection| &selection.labels),
            simulator_command: simulate.as_deref(),
        };
        self.directory.write(REPORT, |out| report.write(out))?;
        self.directory.write_json(crate::summary::FILE_NAME, &summary)?;
        Ok(summary)
    }
}
