//! Takes the steps in order, skips those that are done, and keeps the summary up to date.

use std::path::{Path, PathBuf};
use std::time::Instant;

use pinball_capture::Capturer;
use pinball_files::OutputError;
use pinball_format::Pinball;
use pinball_replayer::Recording;

use super::context::Context;
use super::directory::{Directory, Key};
use super::error::{DirectoryError, StepError};
use super::log::{self, Existing};
use super::settings::{Method, Observer, Settings, Source};
use super::step::{self, Step};
use super::{check, sampling, slicing, traces};
use crate::estimate::Estimate;
use crate::pages::report::Report;
use crate::regions::markers::Ledger;
use crate::simpoint::Slices;
use crate::subject::Subject;
use crate::summary::{self, Phase, Status, Summary};

const FEWEST_SLICES: u64 = 10;

/// Takes the steps that `dir` does not hold yet. A step that fails is in the summary.
pub fn run(
    dir: &Path,
    settings: &Settings,
    capturer: Capturer,
    observer: &dyn Observer,
) -> Result<Summary, DirectoryError> {
    let directory = Directory::claim(dir, &settings.source)?;
    let existing = match &settings.source {
        Source::Command(command) => log::examine(&directory, command)?,
        Source::Pinball(_) => Existing::Nothing,
    };
    let (subject, slices, ledger, warnings) = Default::default();
    let mut pipeline = Pipeline {
        settings,
        capturer,
        observer,
        directory,
        existing,
        subject,
        slices,
        ledger,
        warnings,
    };
    settings.notes.iter().for_each(|note| pipeline.warn(note.clone()));
    let steps = Vec::from_iter(Step::ALL.into_iter().filter(|&step| match step {
        Step::Trace => settings.trace.is_some(),
        Step::Check => settings.check,
        _ => true,
    }));
    let not_reached = |&step: &Step| phase(step, Status::Skipped, Some("not reached"));
    let mut phases = Vec::from_iter(steps.iter().map(not_reached));
    for (index, &step) in steps.iter().enumerate() {
        if settings.until.is_some_and(|until| step > until) {
            break;
        }
        // This is what stays if the job is killed.
        let unfinished = "it did not finish; run the same command again to resume";
        phases[index] = phase(step, Status::Failed, Some(unfinished));
        phases[index] = match pipeline.take(step, &phases) {
            Ok(taken) => Phase { seconds: pipeline.directory.seconds(step), ..taken },
            Err(error) => {
                let failed = phase(step, Status::Failed, Some(&error.to_string()));
                Phase { disk_full: error.is_disk_full(), ..failed }
            }
        };
        observer.ended(&phases[index]);
        if phases[index].status == Status::Failed {
            break;
        }
    }
    Ok(pipeline.publish(&phases)?)
}

fn phase(step: Step, status: Status, reason: Option<&str>) -> Phase {
    let (name, reason) = (step.name().into(), reason.map(Into::into));
    Phase { name, status, reason, seconds: None, disk_full: false }
}

struct Pipeline<'a> {
    settings: &'a Settings,
    capturer: Capturer<'a>,
    observer: &'a dyn Observer,
    directory: Directory,
    /// The log that the directory had at the start.
    existing: Existing,
    /// Known once the whole pinball is verified.
    subject: Option<Subject>,
    /// What `profile` has just written, which saves reading it.
    slices: Option<Slices>,
    /// What `profile` has just counted, which saves a replay from the start.
    ledger: Ledger,
    warnings: Vec<String>,
}

impl Pipeline<'_> {
    /// `meanwhile` is what the summary says while the step runs.
    fn take(&mut self, step: Step, meanwhile: &[Phase]) -> Result<Phase, StepError> {
        if let (Step::Log, Source::Pinball(_)) = (step, &self.settings.source) {
            return Ok(phase(step, Status::Skipped, Some("the pinball is given")));
        }
        let key = self.key(step)?;
        let is_done = match step {
            Step::Log => matches!(self.existing, Existing::Current),
            _ => self.directory.holds(step, &key),
        };
        if !is_done {
            let start = Instant::now();
            if step != Step::Log {
                self.directory.discard(step)?;
            }
            self.publish(meanwhile)?;
            // Half of a step's files are of no use, and may be what has filled the disk.
            self.perform(step).inspect_err(|_| {
                if step != Step::Log {
                    let _ = self.directory.discard(step);
                }
            })?;
            self.directory.commit(step, key, start.elapsed().as_secs_f64())?;
        }
        match step {
            Step::Verify => self.choose_process()?,
            Step::Check => self.directory.state.check.iter().try_for_each(Estimate::judge)?,
            _ => {}
        }
        Ok(match is_done {
            true => phase(step, Status::Skipped, Some("done before, with the same options")),
            false => phase(step, Status::Passed, None),
        })
    }

    fn key(&self, step: Step) -> Result<Key, StepError> {
        let &Settings { slice_size, method, warmup, clusters, coverage, seed, .. } = self.settings;
        Ok(match step {
            Step::Verify => Key::Pinball(Pinball::open(&self.whole())?.manifest().id.clone()),
            Step::Profile => {
                Key::Slicing { process: self.context().subject.index(), slice_size, method }
            }
            Step::Cluster => Key::Clustering { clusters, coverage, seed },
            Step::Slice => Key::Warmup(warmup),
            Step::Trace => self.settings.trace.map_or(Key::Nothing, Key::Trace),
            Step::Log | Step::VerifyRegions | Step::Check => Key::Nothing,
        })
    }

    fn perform(&mut self, step: Step) -> Result<(), StepError> {
        match step {
            Step::Log => self.record()?,
            Step::Verify => slicing::verify(&self.whole())?,
            Step::Profile => {
                let sampling::Profile { slices, bounds, ledger } =
                    sampling::profile(self.context())?;
                self.ledger = ledger;
                (self.slices, self.directory.state.uneven_bounds) = (Some(slices), bounds);
            }
            Step::Cluster => {
                let slices = self.slices.take();
                self.directory.state.selection = Some(sampling::cluster(self.context(), slices)?);
            }
            Step::Slice => {
                let selection = self.directory.state.selection.as_ref();
                let selection = selection.expect("`cluster` is done, so its selection is there");
                self.directory.state.regions =
                    slicing::slice(self.context(), selection, &self.ledger)?;
            }
            Step::VerifyRegions => slicing::verify_regions(self.context())?,
            Step::Trace => {
                let format = self.settings.trace.expect("the step is taken only with a format");
                let traces = traces::trace(self.context(), format)?;
                let regions = self.directory.state.regions.iter_mut();
                regions.zip(traces).for_each(|(region, traces)| region.set_traces(traces));
            }
            Step::Check => self.directory.state.check = check::check(self.context())?,
        }
        Ok(())
    }

    fn record(&mut self) -> Result<(), StepError> {
        let Source::Command(command) = &self.settings.source else { return Ok(()) };
        if let Existing::Stale(change) = &self.existing {
            self.warn(format!(
                "{change} since the log was made, so the program is recorded again and the old \
                 log becomes {}; --keep-log resumes from a log as it is",
                step::OLD_WHOLE
            ));
        }
        let keeps_old = matches!(self.existing, Existing::Stale(_));
        log::record(&mut self.directory, command, keeps_old, self.capturer)
    }

    fn whole(&self) -> PathBuf {
        match &self.settings.source {
            Source::Command(_) => self.directory.path(step::WHOLE),
            Source::Pinball(path) => path.clone(),
        }
    }

    fn context(&self) -> Context<'_> {
        let subject = self.subject.as_ref().expect("the steps that use it come after `verify`");
        let (settings, observer) = (self.settings, self.observer);
        Context { settings, observer, directory: &self.directory, subject }
    }

    fn warn(&mut self, note: String) {
        self.observer.warn(&note);
        self.warnings.push(note);
    }

    fn choose_process(&mut self) -> Result<(), StepError> {
        let recording = Recording::open(&self.whole(), false)?;
        let chosen =
            self.settings.process.as_ref().map(|it| it.resolve(recording.pinball().manifest()));
        let subject =
            Subject::choose(recording, chosen.transpose().map_err(pinball_replayer::Error::from)?)?;
        if let Some(status) = log::did_not_run(subject.recording.pinball().manifest().exit) {
            return Err(StepError::DidNotRun(status));
        }
        caveats(&subject, self.settings).into_iter().for_each(|note| self.warn(note));
        self.subject = Some(subject);
        Ok(())
    }

    /// Writes the summary and the report as things stand.
    fn publish(&self, phases: &[Phase]) -> Result<Summary, OutputError> {
        let subject = self.subject.as_ref();
        let manifest = subject.map(|subject| subject.recording.pinball().manifest());
        // Until the pinball is verified, the directory's results may be those of another one.
        let state = subject.map(|_| &self.directory.state);
        let summary = Summary {
            exit: manifest.and_then(|manifest| manifest.exit),
            process: subject.map(Subject::index),
            instructions: subject.map_or(0, Subject::instructions),
            phases: phases.to_vec(),
            regions: state.map_or(Vec::new(), |state| state.regions.clone()),
            check: state.and_then(|state| state.check),
            warnings: self.warnings.clone(),
        };
        let command = match &self.settings.source {
            Source::Command(command) => command.words.join(" ".as_ref()).display().to_string(),
            Source::Pinball(path) => path.display().to_string(),
        };
        let selection = state.and_then(|it| it.selection.as_ref());
        let report = Report {
            command: &manifest.map_or(command, |manifest| manifest.header.command.join(" ")),
            summary: &summary,
            bounds: &selection.map_or(Vec::new(), |_| self.context().slice_bounds()),
            slice_size: self.settings.slice_size,
            labels: selection.map_or(&[], |it| &it.labels),
            has_traces: state.is_some() && self.directory.path(step::SIMULATE).exists(),
        };
        self.directory.write(summary::REPORT, |out| report.write(out))?;
        self.directory.write_json(summary::FILE_NAME, &summary)?;
        Ok(summary)
    }
}

/// What the user should know before trusting regions of this process.
fn caveats(subject: &Subject, settings: &Settings) -> Vec<String> {
    let manifest = subject.recording.pinball().manifest();
    let mut notes = Vec::from_iter(subject.recording.vendor_warning());
    if let Some(exit) = manifest.exit.filter(|exit| exit.status() != 0) {
        notes.push(format!("the program {exit}; the regions stand for that run"));
    }
    let mut processes = manifest.processes.iter();
    if let Some(process) = processes.find(|it| log::did_not_run(it.exit()).is_some()) {
        notes.push(format!(
            "process {} ended as a shell does that cannot find or run a command; check that the \
             program did its work",
            process.index
        ));
    }
    notes.extend(subject.explain_default().filter(|_| settings.process.is_none()));
    let slices = subject.instructions().div_ceil(settings.slice_size);
    if slices < FEWEST_SLICES {
        notes.push(format!(
            "the run has only {slices} of the {FEWEST_SLICES} slices that it takes to tell its \
             phases apart; lower --slice-size, or simulate it whole"
        ));
    }
    if subject.process.threads > 1 && settings.method == Method::SimPoint {
        notes.push(format!(
            "the {} threads ran one at a time, and a serial schedule cannot represent contention \
             for caches and locks, spinning, or how their phases overlap on several cores; \
             --method looppoint leaves the spinning out",
            subject.process.threads
        ));
    }
    notes
}
