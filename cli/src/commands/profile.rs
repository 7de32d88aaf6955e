//! `pinball profile`

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::pages;
use pinball_analysis::profile::formats::{callgrind, folded, perfetto, pprof};
use pinball_analysis::profile::{self, Report, Scope};
use pinball_files::{Compression, OutputError, OutputFile, is_same_file};
use pinball_replayer::{Point, ProcessChoice};
use serde::Serialize;

use crate::arguments::positive_count;
use crate::failure::Failure;
use crate::open::{open, subject};
use crate::output::json_line;
use crate::progress::Seeking;
use crate::{cleanup, progress};

/// The lines of a row on a terminal.
const MOST_LINES: usize = 11;

/// Find where a run spent its time, its memory or its waiting
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pinball profile run --view hotspots --html flames.html
  pinball profile run --view memory --start main --pprof heap.pb.gz")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// What to look at
    #[arg(long, ignore_case = true)]
    view: View,
    /// The process to profile [default: the one with the most instructions]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Begin at a COUNT, or just before SYMBOL[:N], FILE:LINE[:N] or 0xADDRESS[:N] runs for the Nth time
    #[arg(long, value_name = "POINT")]
    start: Option<Point>,
    /// Stop after this many instructions of the process [default: at its end]
    #[arg(long, value_name = "COUNT", value_parser = positive_count)]
    length: Option<u64>,
    /// Stop at this POINT, whose N counts from the start
    #[arg(long, value_name = "POINT", conflicts_with = "length")]
    end: Option<Point>,
    /// Only this thread
    #[arg(long, value_name = "N")]
    thread: Option<u32>,
    /// For hotspots: sample no time, and rank by instructions, which are the same on every run
    #[arg(long)]
    no_time: bool,
    /// The rows of each table
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    /// Print everything as JSON, instead of tables
    #[arg(long)]
    json: bool,
    /// Also write a page, with flame graphs and a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the call stacks for pprof
    #[arg(long, value_name = "FILE")]
    pprof: Option<PathBuf>,
    /// Also write folded stacks, for flamegraph.pl and speedscope
    #[arg(long, value_name = "FILE")]
    folded: Option<PathBuf>,
    /// Also write a timeline for Perfetto
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
    /// Also write the hotspots for KCachegrind and callgrind_annotate
    #[arg(long, value_name = "FILE")]
    callgrind: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum View {
    /// Time, instructions and calls, by function and source line
    Hotspots,
    /// The locks that made threads wait, and when each thread ran
    Threads,
    /// Allocations, peak and leaks, by call stack
    Memory,
}

/// The files to write. They are made first, so that a bad one is refused before the replay.
struct Files {
    html: Option<OutputFile>,
    pprof: Option<OutputFile>,
    folded: Option<OutputFile>,
    perfetto: Option<OutputFile>,
    callgrind: Option<OutputFile>,
}

impl Files {
    fn create(args: &Args) -> Result<Self, Failure> {
        let paths = [&args.html, &args.pprof, &args.folded, &args.perfetto, &args.callgrind];
        let given = Vec::from_iter(paths.into_iter().flatten());
        for (index, path) in given.iter().enumerate() {
            if given[..index].iter().any(|other| is_same_file(path, other)) {
                let path = path.display();
                return Err(Failure::usage(format!(
                    "two options name the same file, {path}; give each its own"
                )));
            }
        }
        let [html, pprof, folded, perfetto, callgrind] =
            paths.map(|path| path.as_deref().map(OutputFile::create).transpose());
        Ok(Self {
            html: html?,
            pprof: pprof?,
            folded: folded?,
            perfetto: perfetto?,
            callgrind: callgrind?,
        })
    }
}

fn save(
    file: Option<OutputFile>,
    write: impl FnOnce(&mut OutputFile) -> io::Result<()>,
) -> Result<(), OutputError> {
    file.map_or(Ok(()), |file| file.fill(write))
}

fn deliver(
    report: &(impl Report + Serialize),
    args: &Args,
    files: Files,
    command: &str,
) -> Result<(), Failure> {
    let graphs = std::cell::LazyCell::new(|| report.graphs());
    let tables = std::cell::LazyCell::new(|| report.tables());
    let compresses =
        args.pprof.as_deref().is_some_and(|it| Compression::of(it) != Compression::None);
    save(files.html, |out| {
        pages::profile::write(out, command, &report.timeline(), &graphs, &tables)
    })?;
    save(files.pprof, |out| pprof::write(out, compresses, &graphs))?;
    save(files.folded, |out| folded::write(out, &graphs[0]))?;
    save(files.perfetto, |out| perfetto::write(out, command, &report.timeline()))?;
    let mut out = BufWriter::new(io::stdout());
    if args.json {
        json_line(&mut out, report)?;
    } else {
        for (index, table) in tables.iter().enumerate() {
            out.write_all(if index == 0 { b"" } else { b"\n" })?;
            table.write(&mut out, args.top, MOST_LINES)?;
        }
    }
    Ok(out.flush()?)
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    if args.callgrind.is_some() && args.view != View::Hotspots {
        return Err(Failure::usage("--callgrind holds only hotspots; use --view hotspots"));
    }
    cleanup::on_signals();
    let subject = subject(open(&args.dir, false)?, &args.process, args.thread)?;
    let mut files = Files::create(&args)?;
    let (session, command) = (&mut subject.open()?, subject.process.command.join(" "));
    if let Some(point) = &args.start {
        point.seek(session, &mut Seeking::begin())?;
    }
    let start = session.count().0;
    let length = args
        .end
        .as_ref()
        .map(|end| end.length_from(session, &mut Seeking::begin()))
        .transpose()?
        .or(args.length);
    let end = start.saturating_add(length.unwrap_or(u64::MAX)).min(subject.process.instructions);
    let scope = Scope { start, end, thread: args.thread };
    let bar = progress::bar("profile", end.saturating_sub(start));
    let advance = &mut |count: u64| bar.set_position(count.saturating_sub(start));
    match args.view {
        View::Hotspots => {
            let report =
                profile::hotspots(session, scope, (!args.no_time).then_some(&subject), advance)?;
            drop(bar);
            save(files.callgrind.take(), |out| {
                callgrind::write(out, &command, report.call_graph())
            })?;
            deliver(&report, &args, files, &command)?;
        }
        View::Threads => {
            let report = profile::threads(session, scope, advance)?;
            drop(bar);
            deliver(&report, &args, files, &command)?;
        }
        View::Memory => {
            let report = profile::memory(session, scope, advance)?;
            drop(bar);
            deliver(&report, &args, files, &command)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
