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
use pinball_recorder::{Level, Options, Recorded};
use pinball_replayer::Point;

use crate::arguments::{self, positive_count};
use crate::failure::{Failure, RECORDING_FAILED};
use crate::output::{say, warn};
use crate::{cleanup, notices};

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
    /// Keep only what comes before this POINT, whose N counts from the start
    #[arg(long, value_name = "POINT", conflicts_with_all = ["until_failure", "length"])]
    end: Option<Point>,
    /// Store large programs and libraries whole, not only what is used of them and their symbols
    #[arg(long)]
    whole_files: bool,
    /// Record a process that is already running until Ctrl-C, and then let it go on
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..),
        conflicts_with_all = ["command", "cpu", "until_failure", "start", "length", "end"])]
    attach: Option<i32>,
    /// With --attach: let it go after this time
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, requires = "attach", conflicts_with = "command")]
    duration: Option<Duration>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present_any = ["attach", "duration"])]
    command: Vec<OsString>,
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
        write: WriteOptions { compression, max_size, force: args.force, atomic: false },
        level: args.cpu,
        chaos: args.chaos,
        whole_files: args.whole_files,
        stands_in: true,
        ..Options::default()
    };
    if let Some(pid) = args.attach {
        let (path, manifest) =
            pinball_recorder::attach(pid, args.duration, &dir, &options, &notices::show)?;
        let exit = manifest.as_ref().ok().and_then(|manifest| manifest.exit);
        conclude(&path, exit, &manifest)?;
        return Ok(exit.map_or(0, Exit::status).into());
    } else if args.start.is_some() || args.length.is_some() || args.end.is_some() {
        let range = Range {
            start: args.start.unwrap_or(Point::Count(0)),
            length: args.length,
            end: args.end,
        };
        return record_range(&args.command, &range, &dir, options);
    }
    let recorded = match args.until_failure {
        None => pinball_recorder::record(
            &args.command,
            &dir,
            &options,
            &notices::show_and_release_streams,
        )?,
        Some(runs) => match until_failure(&args.command, &dir, options, runs)? {
            Some(recorded) => recorded,
            None => return Ok(ExitCode::SUCCESS),
        },
    };
    conclude(&recorded.path, Some(recorded.exit), &recorded.manifest)?;
    Ok(recorded.exit.status().into())
}

fn record_range(
    command: &[OsString],
    range: &Range,
    dir: &Path,
    options: Options,
) -> Result<ExitCode, Failure> {
    cleanup::on_signals();
    let notify = &notices::show_and_release_streams;
    let (exit, region) = match pinball_capture::record_range(command, range, dir, options, notify) {
        Err(RangeError::Record(error)) => return Err(error.into()),
        other => other.map_err(|error| Failure::new(RECORDING_FAILED, error))?,
    };
    if let Some(problem) = region.shortcomings().first() {
        return Err(Failure::new(RECORDING_FAILED, problem));
    }
    notices::warn_if_short(&region, range.length.unwrap_or(0));
    Ok(exit.status().into())
}

fn until_failure(
    command: &[OsString],
    dir: &Path,
    options: Options,
    runs: u64,
) -> Result<Option<Recorded>, Failure> {
    cleanup::on_signals();
    let last = pinball_capture::until_failure(command, dir, options, runs, &notices::show)?;
    say(match &last {
        Some(LastRun {
            number,
            seed,
            recorded: Recorded { exit, was_interrupted: false, path, manifest, .. },
        }) if *exit != Exit::Code(0) => {
            let path = path.display();
            let kept =
                if manifest.is_ok() { format!("; its pinball is {path}") } else { "".into() };
            format!("run {number} of {runs} failed, with --chaos {seed}: the program {exit}{kept}")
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
                // The C library asks for it in every program, and does as well without.
                Topic::Denied if note.text.starts_with("rseq ") => {}
                Topic::Denied => say(format!("denied: {}", note.text)),
                Topic::Native if note.text.contains(RAN_NATIVELY) => {}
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
