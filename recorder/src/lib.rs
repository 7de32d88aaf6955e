//! Records a program. Internal to `pinball`.
//!
//! The program runs in the image of `inside/`. This crate is its *supervisor*: it empties each
//! process's ring, and a second thread compresses and writes.
#![deny(missing_docs)]

mod attach;
mod elf;
mod error;
mod group;
mod inherited;
mod launch;
mod locate;
mod shared;
mod signals;
mod supervisor;
mod writing;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use nix::unistd::Pid;
use pinball_engine::cpuid;
pub use pinball_engine::cpuid::Level;
use pinball_format::{Cpu, Exit, Header, Manifest, Region, WriteError, WriteOptions, Writer};
pub use pinball_link::Logged;

use self::attach::Attachment;
pub use self::error::Error;
use self::launch::Launch;
use self::signals::Signals;
use self::supervisor::Supervisor;

/// How to record.
#[derive(Clone, Default)]
pub struct Options {
    /// How the pinball is written.
    pub write: WriteOptions,
    /// The CPU features that the program is shown.
    pub level: Level,
    /// Varies the schedule of threads by this seed.
    pub chaos: Option<u64>,
    /// Stores large programs and libraries whole, not only the parts that are used.
    pub whole_files: bool,
    /// How much of the run is logged.
    pub logged: Logged,
    /// The symbol of [`Logged::From`], if that has no address.
    pub symbol: String,
    /// The calling process stands in for the program, as `pinball record` does: it passes on the
    /// signals that it is sent, and stops when the program is stopped from a terminal.
    pub stands_in: bool,
}

/// What happens during a recording that its user should hear at once.
#[derive(Debug)]
pub enum Notice<'a> {
    /// The program has started.
    Started,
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
    /// Whether any file had the symbol of [`Logged::From`].
    pub had_symbol: bool,
    /// How often its instruction was reached, up to the time at which the log began.
    pub hits: u64,
}

/// The name of a level, as `--cpu` takes it.
pub fn level_name(level: Level) -> String {
    level.name().into()
}

/// Runs a command with the caller's environment and descriptors, and records it until its last
/// process has ended. `%p` in the last part of `dir` stands for the program's process id.
pub fn record(
    command: &[OsString],
    dir: &Path,
    options: &Options,
    notify: &(dyn Fn(Notice) + Sync),
) -> Result<Recorded, Error> {
    let missing = cpuid::missing_for(options.level);
    if !missing.is_empty() {
        return Err(Error::MissingFeatures { level: level_name(options.level), missing });
    }
    let words = command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let signals = Signals::catch(options.stands_in)?;
    let launch = Launch::start(command, options, &signals)?;
    let path = with_process_id(dir, launch.pid.as_raw());
    let writer =
        launch.begin(|| Ok(Writer::create(&path, header(words, options), options.write)?))?;
    notify(Notice::Started);
    let (writer, exit, was_interrupted) = supervise(&launch, None, signals, writer, notify)?;
    let exit = exit.expect("the supervisor waits for its child");
    let (had_symbol, hits) =
        (launch.control.has_places.load(Relaxed), launch.control.hits.load(Relaxed));
    let manifest = writer.finish(Some(exit));
    Ok(Recorded { path, exit, manifest, was_interrupted, had_symbol, hits })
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
    let (mut signals, path) = (Signals::catch(options.stands_in)?, with_process_id(dir, pid));
    let (launch, mut attachment) = Attachment::start(Pid::from_raw(pid), duration, options)?;
    let region = Region { start: 0, warmup: 0, length: 0, weight: None };
    let header = Header { region: Some(region), ..header(attachment.command(), options) };
    let create = || Ok(Writer::create(&path, header, options.write)?);
    let writer = attachment.begin(&launch, &mut signals, notify, create)?;
    let (mut writer, ..) = supervise(&launch, Some(&mut attachment), signals, writer, notify)?;
    // `finish` reports a failure.
    let _ = writer.flush();
    writer.set_region(Region { length: writer.reached(), ..region });
    Ok((path, writer.finish(None)))
}

fn header(command: Vec<String>, options: &Options) -> Header {
    let features = cpuid::shown_features(options.level).into_iter().map(String::from).collect();
    let cpu = Cpu { vendor: cpuid::vendor(), level: level_name(options.level), features };
    Header { command, cpu, region: None, chaos_seed: options.chaos, origin: "record".into() }
}

/// Writes all that is logged. Returns the writer, and what [`Supervisor::run`] does.
fn supervise(
    launch: &Launch,
    attachment: Option<&mut Attachment>,
    signals: Signals,
    writer: Writer,
    notify: &(dyn Fn(Notice) + Sync),
) -> Result<(Writer, Option<Exit>, bool), Error> {
    let (jobs, queue) = crossbeam::channel::bounded(writing::QUEUE_LENGTH);
    thread::scope(|scope| {
        let control = &launch.control;
        let writing = scope.spawn(move || writing::run(writer, &queue, control, notify));
        let supervised = Supervisor::new(launch, signals, jobs, notify).run(attachment);
        let writer = writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match supervised {
            Ok((exit, was_interrupted)) => Ok((writer, exit, was_interrupted)),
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

/// Lets go of the caller's stdin and stdout, so that the other ends of their pipes learn when the
/// program closes them.
pub fn release_standard_streams() {
    // Without `/dev/null` they learn it when the recording ends.
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        let _ = nix::unistd::dup2_stdin(&null);
        let _ = nix::unistd::dup2_stdout(&null);
    }
}
