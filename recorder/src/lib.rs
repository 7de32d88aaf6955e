//! Records a program. Internal to `pinball`.
//!
//! The program runs in the image of `inside/`. This crate is its *supervisor*: it empties each
//! process's ring, and a second thread compresses and writes.
#![deny(missing_docs)]

mod attach;
mod caching;
mod checkpoints;
mod elf;
mod error;
mod group;
mod inherited;
mod launch;
mod locate;
mod packing;
mod pipes;
mod shared;
mod signals;
mod slow_path;
mod source;
mod supervisor;
mod tree;
mod writing;

use std::ffi::OsString;
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use nix::unistd::Pid;
use pinball_engine::cpuid;
pub use pinball_engine::cpuid::Level;
use pinball_format::{
    Cpu, Cutoff, Exit, Header, Manifest, Region, WriteError, WriteOptions, Writer,
};
use pinball_link::Checkpointing;
pub use pinball_link::{Logged, Threading};

use self::attach::Attachment;
use self::caching::{Caching, Keeper};
pub use self::error::Error;
use self::launch::Launch;
use self::packing::Packing;
use self::signals::{Blocked, Signals};
use self::supervisor::{Outcome, Subject, Supervisor};

/// The most threads of one process that run at once.
pub const MOST_LANES: usize = pinball_engine::Lanes::MOST;

/// How to record.
#[derive(Clone, Default)]
pub struct Options {
    /// How the pinball is written.
    pub write: WriteOptions,
    /// The CPU features that the program is shown.
    pub level: Level,
    /// Varies the schedule of threads by this seed.
    pub chaos: Option<u64>,
    /// How threads run if the schedule is not chaotic.
    pub threading: Threading,
    /// How many threads of a process may run at once, up to [`MOST_LANES`]; by default one for each core.
    pub lanes: Option<usize>,
    /// Stores large programs and libraries whole, not only the parts that are used.
    pub whole_files: bool,
    /// Leaves checkpoints, from which a replay can start. There are none in a range or under a size limit.
    pub checkpoints: bool,
    /// Leaves them often enough to replay even a short run in parts.
    pub dense_checkpoints: bool,
    /// How much of the run is logged.
    pub logged: Logged,
    /// The symbol of [`Logged::From`], if that has no address.
    pub symbol: String,
    /// The calling process stands in for the program, as `pinball record` does: it passes on the
    /// signals that it is sent, and stops when the program is stopped from a terminal.
    pub stands_in: bool,
    /// The caller has no further use for its stdin, its stdout and the pipes that it has inherited.
    pub releases_pipes: bool,
    /// Kills every process after this time.
    pub timeout: Option<Duration>,
    /// The recording ends with the first process, and the others run on.
    pub ends_with_first: bool,
}

impl Options {
    fn checkpointing(&self) -> Checkpointing {
        let is_whole = self.logged == Logged::All && self.write.max_size.is_none();
        match self.write.last {
            // The window is then up to half as long again as it has to be.
            Some(length) => {
                Checkpointing::Periodic((length / 2).as_millis().try_into().unwrap_or(u64::MAX))
            }
            None if !(self.checkpoints && is_whole) => Checkpointing::Off,
            None if self.dense_checkpoints => Checkpointing::Dense,
            None => Checkpointing::Incremental,
        }
    }
}

/// What happens during a recording that its user should hear at once.
#[derive(Debug)]
pub enum Notice<'a> {
    /// The running process is stopped, and will be recorded when it is continued.
    Stopped,
    /// Its state has been logged, and it runs again.
    Attached,
    /// It has been stopped since, so the recorder can leave it only when it is continued.
    LeftStopped,
    /// The disk will be full in about this many seconds.
    SpaceRunningOut(u64),
    /// Nothing more can be written. The program runs on.
    WritingFailed(&'a WriteError),
    /// The first process has ended, and the recording waits for the processes with these ids.
    WaitingFor(&'a [i32]),
}

/// A recording that has ended.
pub struct Recorded {
    /// The pinball.
    pub path: PathBuf,
    /// How the first process ended.
    pub exit: Exit,
    /// The manifest, or why the pinball could not be written to its end.
    pub manifest: Result<Manifest, WriteError>,
    /// The user or a scheduler has asked for an end.
    pub was_interrupted: bool,
    /// The timeout has ended it.
    pub timed_out: bool,
    /// Whether any file had the symbol of [`Logged::From`].
    pub had_symbol: bool,
    /// How often its instruction was reached, up to the time at which the log began.
    pub hits: u64,
}

/// Runs a command with the caller's environment and descriptors, and records it until its last
/// process has ended. `%p` in the last part of `dir` stands for the program's process id.
pub fn record(
    command: &[OsString],
    dir: &Path,
    options: &Options,
    notify: &(dyn Fn(Notice) + Sync),
) -> Result<Recorded, Error> {
    let recorder = Recorder::new(options)?;
    recorder.run(command, dir, options, &[], notify).map(Run::keep)
}

/// Runs programs, one after another or side by side in threads that are started after it was made.
/// It must be dropped in the thread that made it, which has its signals blocked until then.
pub struct Recorder {
    blocked: Blocked,
    is_cancelled: AtomicBool,
}

/// A run that has ended, and whose pinball is still to be kept or discarded.
#[must_use]
pub struct Run {
    writer: Writer,
    path: PathBuf,
    exit: Exit,
    outcome: Outcome,
    had_symbol: bool,
    hits: u64,
}

impl Recorder {
    /// Every run must have the same [`Options::stands_in`] and [`Options::level`] as `options`.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let missing = cpuid::missing_for(options.level);
        if !missing.is_empty() {
            return Err(Error::MissingFeatures { level: options.level.name().into(), missing });
        }
        Ok(Self { blocked: Blocked::new(options.stands_in)?, is_cancelled: AtomicBool::new(false) })
    }

    /// As [`record`]. The program finds each of `inputs` at its number, in place of our own descriptor.
    pub fn run(
        &self,
        command: &[OsString],
        dir: &Path,
        options: &Options,
        inputs: &[(RawFd, OwnedFd)],
        notify: &(dyn Fn(Notice) + Sync),
    ) -> Result<Run, Error> {
        let words = command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let signals = self.blocked.signals()?;
        let launch = Launch::start(command, options, self.blocked.inherited, inputs)?;
        let path = with_process_id(dir, launch.pid.as_raw());
        // Under `--chaos`, no other run has its code at the same addresses.
        let caching = match options.chaos {
            None => Caching::of_all(&launch, options.level),
            Some(_) => Caching::of_pieces(),
        };
        let writer =
            launch.begin(|| Ok(Writer::create(&path, header(words, options), options.write)?))?;
        let subject = Subject::Children(options, &self.is_cancelled);
        let (writer, mut outcome) = supervise(&launch, subject, signals, writer, &caching, notify)?;
        let exit = outcome.exit.expect("the supervisor waits for its child");
        let (had_symbol, hits) =
            (launch.control.has_places.load(Relaxed), launch.control.hits.load(Relaxed));
        drop((launch, caching));
        outcome.keeper.iter_mut().for_each(Keeper::release);
        Ok(Run { writer, path, exit, outcome, had_symbol, hits })
    }

    /// Kills the programs that are running, and any that is started later. Returns false if that
    /// had been asked for before.
    pub fn cancel(&self) -> bool {
        !self.is_cancelled.swap(true, Relaxed)
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }
}

impl Run {
    /// Whether the program exited with 0, in time, and nobody has asked for an end.
    pub fn has_passed(&self) -> bool {
        self.exit == Exit::Code(0) && !self.timed_out() && !self.outcome.was_interrupted
    }

    fn timed_out(&self) -> bool {
        matches!(self.outcome.cutoff, Some(Cutoff::Timeout { .. }))
    }

    /// Finishes the pinball.
    pub fn keep(self) -> Recorded {
        let timed_out = self.timed_out();
        let Self { mut writer, path, exit, outcome, had_symbol, hits } = self;
        outcome.cutoff.into_iter().for_each(|cutoff| writer.set_cutoff(cutoff));
        let (manifest, was_interrupted) = (writer.finish(Some(exit)), outcome.was_interrupted);
        outcome.keeper.into_iter().for_each(Keeper::finish);
        Recorded { path, exit, manifest, was_interrupted, timed_out, had_symbol, hits }
    }

    /// Removes the pinball. One that it was to replace stays.
    pub fn discard(self) {
        self.writer.abandon();
    }
}

/// Records a running process for a time, or until we are asked to end or it ends, and lets it go on.
/// Returns the pinball, and its manifest or why it could not be written to its end. The caller must
/// have no other thread.
pub fn attach(
    pid: i32,
    duration: Option<Duration>,
    dir: &Path,
    options: &Options,
    notify: &(dyn Fn(Notice) + Sync),
) -> Result<(PathBuf, Result<Manifest, WriteError>), Error> {
    let blocked = Blocked::new(options.stands_in)?;
    let (mut signals, path) = (blocked.signals()?, with_process_id(dir, pid));
    let (launch, mut attachment) = Attachment::start(Pid::from_raw(pid), duration, options)?;
    let region = Region { start: 0, warmup: 0, length: 0, weight: None };
    let header = Header { region: Some(region), ..header(attachment.command(), options) };
    let create = || Ok(Writer::create(&path, header, options.write)?);
    let writer = attachment.begin(&launch, &mut signals, notify, create)?;
    let (subject, caching) = (Subject::Attached(&mut attachment), Caching::of_pieces());
    let (mut writer, _) = supervise(&launch, subject, signals, writer, &caching, notify)?;
    // `finish` reports a failure.
    let _ = writer.flush();
    writer.set_region(Region { length: writer.reached(), ..region });
    Ok((path, writer.finish(None)))
}

fn header(command: Vec<String>, options: &Options) -> Header {
    let features = cpuid::shown_features(options.level).into_iter().map(String::from).collect();
    let cpu = Cpu {
        vendor: cpuid::vendor(),
        level: options.level.name().into(),
        features,
        logs_transcendentals: true,
        ..Cpu::default()
    };
    Header { command, cpu, region: None, chaos_seed: options.chaos, origin: "record".into() }
}

/// Writes all that is logged.
fn supervise(
    launch: &Launch,
    subject: Subject,
    signals: Signals,
    writer: Writer,
    caching: &Caching,
    notify: &(dyn Fn(Notice) + Sync),
) -> Result<(Writer, Outcome), Error> {
    let (jobs, queue) = crossbeam::channel::bounded(writing::QUEUE_LENGTH);
    let control = &launch.control;
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let writing = scope.spawn(move || {
            let backlog = queue.clone();
            let is_program_idle = move || is_over.load(Relaxed) || backlog.is_full();
            let packing = Packing::new(scope, caching, writer.piece_compression(), is_program_idle);
            writing::run(writer, &queue, control, packing, notify)
        });
        let supervised = Supervisor::new(launch, signals, jobs, caching, notify).run(subject);
        is_over.store(true, Relaxed);
        let writer = writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match supervised {
            Ok(outcome) => Ok((writer, outcome)),
            Err(error @ Error::Refused { .. }) => {
                writer.abandon();
                Err(error)
            }
            Err(error) => Err(error),
        }
    })
}

fn with_process_id(dir: &Path, pid: i32) -> PathBuf {
    match dir.file_name().and_then(|name| name.to_str()) {
        Some(name) if name.contains("%p") => {
            dir.with_file_name(name.replace("%p", &pid.to_string()))
        }
        _ => dir.into(),
    }
}
