//! `pinball record`

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use pinball_format::event::Topic;
use pinball_format::text::escape;
use pinball_format::units::{parse_size, show_count};
use pinball_format::{Compression, Exit, Manifest, WriteError, WriteOptions};
use pinball_recorder::{Error, Level, Logged, Notice, Options, Recorded};
use pinball_replayer::slice::{self, scratch_beside};
use pinball_replayer::{Point, Recording};

use super::slice::{positive_count, warn_if_short};
use crate::failure::{Failure, RECORDING_FAILED};

/// Run a program, or attach to a running one, and log all that it does into a pinball
#[derive(clap::Args)]
#[command(
    after_help = "Exit status: the program's own (128 + N for signal N); 125 the recording failed;\n\
126 the program cannot be run; 127 it is not found.

Examples:\n  pinball record -o run -- python3 script.py\n  pinball record -o busy --attach 4242 --duration 2"
)]
pub struct Args {
    /// Where the pinball goes; %p stands for the program's process id [default: PROGRAM.pinball, or PID.pinball]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Replace a pinball that is already there
    #[arg(long)]
    force: bool,
    /// zstd, bzip2 or none
    #[arg(long, value_name = "METHOD", default_value = "zstd")]
    compress: Compression,
    /// Show the program only the features of native, x86-64-v2, x86-64-v3 or x86-64-v4
    #[arg(long, value_name = "LEVEL", default_value = "native", value_parser = parse_level)]
    cpu: Level,
    /// Stop logging at this size, and let the program finish
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// Vary the schedule of threads by this seed, to bring out races
    #[arg(long, value_name = "SEED")]
    chaos: Option<u64>,
    /// Record with one new chaos seed after another, at most RUNS times, and keep the first run that fails
    #[arg(long, value_name = "RUNS", value_parser = clap::value_parser!(u64).range(1..))]
    until_failure: Option<u64>,
    /// Keep only the range of the first process from a COUNT, SYMBOL[:N] or 0xADDRESS[:N] on
    #[arg(long, value_name = "POINT", conflicts_with = "until_failure")]
    start: Option<Point>,
    /// Keep only this many instructions
    #[arg(long, value_name = "COUNT", value_parser = positive_count, conflicts_with = "until_failure")]
    length: Option<u64>,
    /// Store large programs and libraries whole, not only what is used of them and their symbols
    #[arg(long)]
    whole_files: bool,
    /// Record a process that is already running until Ctrl-C, and then let it go on
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..),
        conflicts_with_all = ["command", "cpu", "until_failure", "start", "length"])]
    attach: Option<i32>,
    /// With --attach: let it go after this time
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, requires = "attach", conflicts_with = "command")]
    duration: Option<Duration>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["attach", "duration"])]
    command: Vec<OsString>,
}

pub fn parse_level(text: &str) -> Result<Level, &'static str> {
    let is_named = |level: &Level| pinball_recorder::level_name(*level).eq_ignore_ascii_case(text);
    let levels = [Level::Native, Level::V2, Level::V3, Level::V4];
    levels.into_iter().find(is_named).ok_or("give native, x86-64-v2, x86-64-v3 or x86-64-v4")
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|it| !it.is_zero()).ok_or("give a number of seconds above 0, such as 10 or 0.5")
}

fn say(line: impl AsRef<str>) {
    // With stderr gone there is nobody to tell, and the recording must go on.
    let _ = writeln!(io::stderr(), "pinball: {}", escape(line.as_ref()));
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let program = args.command.first().map_or("%p".as_ref(), OsString::as_os_str);
    let named_after_program = || {
        Path::new(Path::new(program).file_name().unwrap_or(program)).with_added_extension("pinball")
    };
    let dir = args.output.clone().unwrap_or_else(named_after_program);
    let write =
        WriteOptions { compression: args.compress, max_size: args.max_size, force: args.force };
    let options = Options {
        write,
        level: args.cpu,
        chaos: args.chaos,
        whole_files: args.whole_files,
        logged: logged(&args),
        symbol: match &args.start {
            Some(Point::Symbol { name, .. }) => name.clone(),
            _ => String::new(),
        },
        stands_in: true,
    };
    if let Some(pid) = args.attach {
        let (path, manifest) =
            pinball_recorder::attach(pid, args.duration, &dir, &options, &|notice| {
                hear(&notice, false)
            })?;
        let exit = manifest.as_ref().ok().and_then(|manifest| manifest.exit);
        conclude(&path, exit, &manifest)?;
        return Ok(exit.map_or(0, Exit::status).into());
    } else if args.start.is_some() || args.length.is_some() {
        return record_range(&args, &dir, &options);
    }
    let recorded = match args.until_failure {
        None => {
            pinball_recorder::record(&args.command, &dir, &options, &|notice| hear(&notice, true))?
        }
        Some(runs) => match hunt(&args.command, &dir, options, runs)? {
            Some(recorded) => recorded,
            None => return Ok(ExitCode::SUCCESS),
        },
    };
    conclude(&recorded.path, Some(recorded.exit), &recorded.manifest)?;
    Ok(recorded.exit.status().into())
}

fn logged(args: &Args) -> Logged {
    let length = args.length.unwrap_or(u64::MAX);
    match args.start {
        None if args.length.is_none() => Logged::All,
        None => Logged::Range { start: 0, end: length },
        Some(Point::Count(start)) => Logged::Range { start, end: start.saturating_add(length) },
        Some(Point::Symbol { nth, .. }) => Logged::From { address: None, nth, length },
        Some(Point::Address { address, nth }) => {
            Logged::From { address: Some(address), nth, length }
        }
    }
}

/// The count at which the range starts, or why the log has no such count.
fn first_count(start: &Point, recorded: &Recorded) -> Result<u64, String> {
    let manifest = recorded.manifest.as_ref().map_err(ToString::to_string);
    let process = manifest.as_ref().ok().and_then(|manifest| manifest.process(0));
    // One that was killed before the range has logged nothing.
    let process = process.filter(|process| process.instructions != 0);
    let lost = manifest.iter().flat_map(|it| &it.notes).find(|note| note.topic == Topic::Lost);
    match (start, process, lost) {
        (.., Some(note)) => Err(note.text.clone()),
        (&(Point::Symbol { nth, .. } | Point::Address { nth, .. }), ..) if recorded.hits < nth => {
            manifest.and_then(|_| Err(start.explain_miss(0, recorded.had_symbol, recorded.hits)))
        }
        (&Point::Count(start), Some(process), _) if process.instructions <= start => {
            let ran = show_count(process.instructions);
            Err(format!("its log ends at count {ran}; start before that"))
        }
        (&Point::Count(start), Some(_), _) => Ok(start),
        (_, Some(process), _) => Ok(process.first_count),
        (_, None, _) => manifest.and(Err("it never came to the range; start earlier".into())),
    }
}

/// Records a little more than the range beside `dir`, and cuts the range from that.
fn record_range(args: &Args, dir: &Path, options: &Options) -> Result<ExitCode, Failure> {
    let failed = |why: &dyn std::fmt::Display| Failure::new(RECORDING_FAILED, why);
    if dir.exists() && !args.force {
        return Err(failed(&WriteError::Exists { dir: dir.into() }));
    }
    let scratch = scratch_beside(dir).map_err(|error| failed(&error))?;
    let whole = scratch.path().join(dir.file_name().unwrap_or("whole".as_ref()));
    let recorded =
        pinball_recorder::record(&args.command, &whole, options, &|notice| hear(&notice, true))?;
    let Recorded { path, exit, .. } = &recorded;
    let no_region = |why: &dyn std::fmt::Display| {
        failed(&format!("the program {exit}, but there is no region: {why}"))
    };
    let start = first_count(args.start.as_ref().unwrap_or(&Point::Count(0)), &recorded)
        .map_err(|why| no_region(&why))?;
    // The recorder has filled in any `%p`.
    let dir = path.file_name().map_or(dir.into(), |name| dir.with_file_name(name));
    let range = (&Point::Count(start), args.length.unwrap_or(u64::MAX), 0);
    let options = slice::Options { origin: "record", fat: false, write: options.write };
    let region = Recording::open(path, true)
        .map_err(Into::into)
        .and_then(|whole| slice::slice(&whole, 0, range, &dir, options))
        .map_err(|why| no_region(&why))?;
    if let Some(problem) = region.shortcomings().first() {
        return Err(failed(problem));
    }
    warn_if_short(&region, args.length.unwrap_or(0));
    Ok(exit.status().into())
}

/// Records for another command, over any pinball in `dir`. With `keeps_stdout`, the program's stdout
/// goes to stderr.
pub fn for_tool(
    command: &[OsString],
    level: Level,
    dir: &Path,
    keeps_stdout: bool,
) -> Result<(), String> {
    let write = WriteOptions { force: true, ..WriteOptions::default() };
    let options = Options { write, level, stands_in: true, ..Options::default() };
    let kept = keeps_stdout.then(|| io::stdout().as_fd().try_clone_to_owned().ok()).flatten();
    let redirect = |to: std::os::fd::BorrowedFd| {
        nix::unistd::dup2_stdout(to).map_err(|error| format!("cannot redirect stdout: {error}"))
    };
    kept.iter().try_for_each(|_| redirect(io::stderr().as_fd()))?;
    let recorded = pinball_recorder::record(command, dir, &options, &|notice| hear(&notice, false));
    kept.iter().try_for_each(|stdout| redirect(stdout.as_fd()))?;
    let Recorded { manifest, was_interrupted, .. } = recorded.map_err(|error| error.to_string())?;
    if was_interrupted {
        return Err("it was interrupted; run the same command again".into());
    }
    let problem = manifest.map_err(|error| error.to_string())?.shortcomings().into_iter().next();
    problem.map_or(Ok(()), |problem| Err(problem.to_string()))
}

fn hunt(
    command: &[OsString],
    dir: &Path,
    options: Options,
    runs: u64,
) -> Result<Option<Recorded>, Failure> {
    let found = pinball_recorder::until_failure(command, dir, options, runs, &|notice| {
        hear(&notice, false)
    })?;
    match &found {
        Some((run, seed, Recorded { exit, was_interrupted: false, path, .. }))
            if *exit != Exit::Code(0) =>
        {
            say(format!(
                "run {run} of {runs} failed, with --chaos {seed}: the program {exit}; its pinball is {}",
                path.display()
            ));
        }
        Some((run, ..)) => say(format!("stopped in run {run} of {runs}")),
        None => say(format!("no failure in {runs} runs, so no pinball is kept; try more runs")),
    }
    Ok(found.map(|(.., recorded)| recorded))
}

fn hear(notice: &Notice, is_only_run: bool) {
    match notice {
        Notice::Started if is_only_run => pinball_recorder::release_standard_streams(),
        Notice::Attached if io::stderr().is_terminal() => {
            say("recording; Ctrl-C ends that, and the process goes on")
        }
        Notice::Started | Notice::Attached => {}
        Notice::Stopped => say("the process is stopped; the recording starts when it is continued"),
        Notice::LeftStopped => {
            say("the process is stopped; the recorder leaves it when it is continued")
        }
        Notice::SpaceRunningOut(seconds) => say(format!(
            "warning: at this rate the disk is full in {seconds} s; free some space, or record elsewhere"
        )),
        Notice::WritingFailed(error) => say(format!("{error}. The program runs on, unrecorded")),
        Notice::WaitingFor(pids) if io::stderr().is_terminal() => {
            say(format!("the program has ended; waiting for the processes that it left: {pids:?}"))
        }
        Notice::WaitingFor(_) => {}
    }
}

/// `exit` is `None` for a process that goes on.
fn conclude(
    path: &Path,
    exit: Option<Exit>,
    manifest: &Result<Manifest, WriteError>,
) -> Result<(), Failure> {
    let exit = exit.map_or("goes on unrecorded".into(), |exit| exit.to_string());
    let incomplete = |why: &dyn std::fmt::Display| {
        Failure::new(
            RECORDING_FAILED,
            format!("{} is incomplete (the program {exit}): {why}", path.display()),
        )
    };
    let manifest = manifest.as_ref().map_err(|error| incomplete(error))?;
    if let Some(problem) = manifest.shortcomings().first() {
        return Err(incomplete(problem));
    }
    if io::stderr().is_terminal() {
        for note in &manifest.notes {
            match note.topic {
                // The C library asks for it in every program, and does as well without.
                Topic::Denied if note.text.starts_with("rseq ") => {}
                Topic::Denied => say(format!("denied: {}", note.text)),
                Topic::Native => say(&note.text),
                Topic::VendorSpecific | Topic::Lost => {}
            }
        }
        say(format!(
            "recorded {} instructions in {}; the program {exit}",
            show_count(manifest.instructions()),
            path.display()
        ));
    }
    Ok(())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.status(), error)
    }
}
