//! `pinball record`

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use pinball_capture::{LastRun, Range, RangeError};
use pinball_format::event::{RAN_NATIVELY, Topic};
use pinball_format::units::{parse_size, show_count};
use pinball_format::{Compression, Exit, Manifest, WriteError, WriteOptions};
use pinball_recorder::{Level, MOST_LANES, Options, Recorded, Recorder, Threading};
use pinball_replayer::Point;

use crate::arguments::{self, positive_count};
use crate::failure::{Failure, RECORDING_FAILED};
use crate::output::{say, warn};
use crate::{cleanup, notices};

const TIMED_OUT: u8 = 124;
const MOST_JOBS: u64 = 1024;

/// Run a program, or attach to a running one, and log all that it does into a pinball
#[derive(clap::Args)]
#[command(
    after_help = "Exit status: the program's own (128 + N for signal N); 124 --timeout ended it;\n\
125 the recording failed; 126 the program cannot be run; 127 it is not found.

Examples:\n  pinball record -o run -- python3 script.py\n  pinball record -o failed --keep failure --timeout 600 -- make check\n  pinball record -o crash --last 30 -- ./server\n  pinball record -o busy --attach 4242 --duration 2"
)]
pub struct Args {
    /// Where the pinball goes; %p stands for the program's process id [default: PROGRAM.pinball, or PID.pinball]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Replace a pinball that is already there, once the new one is finished
    #[arg(long)]
    force: bool,
    /// zstd, bzip2 or none
    #[arg(long, value_name = "METHOD", default_value = "zstd")]
    compress: Compression,
    /// Show the program only the features of x86-64-v2, x86-64-v3, x86-64-v4, or a chip such as haswell
    #[arg(long, value_name = "LEVEL", default_value = "native", value_parser = arguments::level)]
    cpu: Level,
    /// Stop logging at this size, and let the program finish
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// Run a process's threads side by side, one at a time, or whichever is faster
    #[arg(long, value_name = "HOW", default_value = "auto", ignore_case = true)]
    threads: Threads,
    /// Run at most this many threads of a process at once [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MOST_LANES as u64))]
    lanes: Option<u64>,
    /// Have threads take turns in an order that this seed varies, to bring out races
    #[arg(long, value_name = "SEED")]
    chaos: Option<u64>,
    /// Record with one new schedule after another, at most RUNS times, and keep the first run that fails
    #[arg(long, value_name = "RUNS", value_parser = clap::value_parser!(u64).range(1..))]
    until_failure: Option<u64>,
    /// With --until-failure: make this many runs at a time [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MOST_JOBS), requires = "until_failure")]
    jobs: Option<u64>,
    /// Kill all recorded processes after this time, keep the pinball, and exit 124
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// End the recording with the last process, or with the first and let the others run on
    #[arg(long, value_name = "WHOM", default_value = "all", ignore_case = true)]
    wait: Wait,
    /// Keep the pinball always, or only if the program fails or times out
    #[arg(long, value_name = "WHEN", default_value = "always", ignore_case = true)]
    keep: Keep,
    /// If the program fails or times out, print to stderr what `pinball explain` finds
    #[arg(long, conflicts_with_all = ["attach", "start", "length", "end"])]
    explain: bool,
    /// Keep only the end of the run, at least this long; disk and memory then stay level
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds,
        conflicts_with_all = ["start", "length", "end", "max_size", "no_checkpoints"])]
    last: Option<Duration>,
    /// Keep only the range of the first process from a COUNT, SYMBOL[:N] or 0xADDRESS[:N] on
    #[arg(long, value_name = "POINT", conflicts_with = "until_failure")]
    start: Option<Point>,
    /// Keep only this many instructions
    #[arg(long, value_name = "COUNT", value_parser = positive_count, conflicts_with = "until_failure")]
    length: Option<u64>,
    /// Keep only what comes before this POINT, whose N counts from the start
    #[arg(long, value_name = "POINT", conflicts_with_all = ["until_failure", "length"])]
    end: Option<Point>,
    /// Store large programs and libraries whole, not only what is used of them and their symbols
    #[arg(long)]
    whole_files: bool,
    /// Leave no checkpoints: the pinball is smaller, and going to a late moment takes a whole replay
    #[arg(long)]
    no_checkpoints: bool,
    /// Record a process that is already running until Ctrl-C, and then let it go on
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..),
        conflicts_with_all = ["command", "cpu", "until_failure", "start", "length", "end", "timeout", "wait", "keep"])]
    attach: Option<i32>,
    /// With --attach: let it go after this time
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, requires = "attach", conflicts_with = "command")]
    duration: Option<Duration>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["attach", "duration"])]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Threads {
    Auto,
    Turns,
    Parallel,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Wait {
    All,
    First,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Keep {
    Always,
    Failure,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|it| !it.is_zero()).ok_or("give a number of seconds above 0, such as 10 or 0.5")
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let program = args.command.first().map_or("%p".as_ref(), OsString::as_os_str);
    let named_after_program = || {
        Path::new(Path::new(program).file_name().unwrap_or(program)).with_added_extension("pinball")
    };
    let dir = args.output.clone().unwrap_or_else(named_after_program);
    let (compression, max_size) = (args.compress, args.max_size);
    let options = Options {
        write: WriteOptions {
            compression,
            max_size,
            force: args.force,
            atomic: false,
            last: args.last,
        },
        level: args.cpu,
        chaos: args.chaos,
        threading: match args.threads {
            Threads::Auto => Threading::Auto,
            Threads::Turns => Threading::Turns,
            Threads::Parallel => Threading::Parallel,
        },
        lanes: args.lanes.map(|lanes| lanes as usize),
        whole_files: args.whole_files,
        checkpoints: !args.no_checkpoints,
        dense_checkpoints: false,
        stands_in: true,
        // Later runs need the pipes.
        releases_pipes: args.until_failure.is_none(),
        timeout: args.timeout,
        ends_with_first: args.wait == Wait::First,
        ..Options::default()
    };
    if let Some(pid) = args.attach {
        let (path, manifest) =
            pinball_recorder::attach(pid, args.duration, &dir, &options, &notices::show)?;
        let exit = manifest.as_ref().ok().and_then(|manifest| manifest.exit);
        conclude(&path, exit, &manifest)?;
        return Ok(exit.map_or(0, Exit::status).into());
    }
    let keeps_passed = args.keep == Keep::Always;
    let recorded = if args.start.is_some() || args.length.is_some() || args.end.is_some() {
        let start = args.start.unwrap_or(Point::Count(0));
        let range = Range { start, length: args.length, end: args.end };
        record_range(&args.command, &range, &dir, options, keeps_passed)?
    } else if let Some(runs) = args.until_failure {
        until_failure(&args.command, &dir, &options, (runs, args.jobs.unwrap_or(1)))?
    } else {
        record_once(&args.command, &dir, &options, keeps_passed)?
    };
    let Some(Recorded { path, exit, manifest, timed_out, .. }) = recorded else {
        return Ok(ExitCode::SUCCESS);
    };
    conclude(&path, Some(exit), &manifest)?;
    if args.explain && (timed_out || exit.status() != 0) {
        super::explain::report(&path);
    }
    if let Some(timeout) = args.timeout.filter(|_| timed_out) {
        let (seconds, path) = (timeout.as_secs_f64(), path.display());
        say(format!(
            "timed out after {seconds} s, and killed what still ran; `pinball explain {path}` shows where it was"
        ));
        return Ok(TIMED_OUT.into());
    }
    Ok(exit.status().into())
}

fn record_once(
    command: &[OsString],
    dir: &Path,
    options: &Options,
    keeps_passed: bool,
) -> Result<Option<Recorded>, Failure> {
    // While it lives, no signal can end us before the pinball is finished.
    let recorder = Recorder::new(options)?;
    let run = recorder.run(command, dir, options, &[], &notices::show)?;
    if run.has_passed() && !keeps_passed {
        run.discard();
        return Ok(None);
    }
    Ok(Some(run.keep()))
}

fn record_range(
    command: &[OsString],
    range: &Range,
    dir: &Path,
    options: Options,
    keeps_passed: bool,
) -> Result<Option<Recorded>, Failure> {
    cleanup::on_signals();
    let recorded = match pinball_capture::record_range(
        command,
        range,
        dir,
        options,
        keeps_passed,
        &notices::show,
    ) {
        Err(RangeError::Record(error)) => return Err(error.into()),
        other => other.map_err(|error| Failure::new(RECORDING_FAILED, error))?,
    };
    if let Some(Recorded { manifest: Ok(region), .. }) = &recorded {
        notices::warn_if_short(region, range.length.unwrap_or(0));
    }
    Ok(recorded)
}

fn until_failure(
    command: &[OsString],
    dir: &Path,
    options: &Options,
    (runs, jobs): (u64, u64),
) -> Result<Option<Recorded>, Failure> {
    let last = pinball_capture::until_failure(command, dir, options, (runs, jobs), &notices::show)?;
    say(match &last {
        Some(LastRun { number, seed, recorded }) if !recorded.was_interrupted => {
            let Recorded { exit, timed_out, path, manifest, .. } = recorded;
            let how = if *timed_out { "timed out".into() } else { exit.to_string() };
            let kept = if manifest.is_ok() {
                format!("; its pinball is {}", path.display())
            } else {
                "".into()
            };
            let option = seed.map_or("--threads parallel".into(), |seed| format!("--chaos {seed}"));
            format!("run {number} of {runs} failed, with {option}: the program {how}{kept}")
        }
        Some(LastRun { number, .. }) => format!("stopped in run {number} of {runs}"),
        None => format!("no failure in {runs} runs, so no pinball is kept; try more runs"),
    });
    Ok(last.map(|last| last.recorded))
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
    let manifest = manifest.as_ref().map_err(|error| match error {
        WriteError::NotInstalled { .. } => {
            Failure::new(RECORDING_FAILED, format!("the program {exit}, but {error}"))
        }
        _ => incomplete(error),
    })?;
    if let Some(problem) = manifest.shortcomings().first() {
        return Err(incomplete(problem));
    }
    manifest.missing_output().into_iter().for_each(warn);
    if io::stderr().is_terminal() {
        for note in &manifest.notes {
            match note.topic {
                Topic::Denied => say(format!("denied: {}", note.text)),
                Topic::Native if note.text.contains(RAN_NATIVELY) => {}
                Topic::Native | Topic::Slow => say(&note.text),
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
