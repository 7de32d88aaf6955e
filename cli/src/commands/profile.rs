//! `pinball profile`

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use pinball_analysis::pages::{flame_graph, tables};
use pinball_analysis::profile::{self, Table, callgrind};
use pinball_replayer::{Error, Session};
use serde::Serialize;

use crate::failure::Failure;
use crate::output::json_line;
use crate::progress;

/// The lines of a stack on a terminal.
const MOST_LINES: usize = 7;

/// Find where a run spent its instructions, its memory or its waiting
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball profile run --view hotspots --html flames.html")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// What to look at
    #[arg(long, ignore_case = true)]
    view: View,
    /// The process to profile [default: the first]
    #[arg(long, value_name = "N")]
    process: Option<u32>,
    /// The rows of each table
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    /// Print everything as JSON, instead of tables
    #[arg(long)]
    json: bool,
    /// Also write a page; for hotspots, a flame graph
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the hotspots for KCachegrind and callgrind_annotate
    #[arg(long, value_name = "FILE")]
    callgrind: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum View {
    /// Instructions and calls, by function and source line
    Hotspots,
    /// When each thread ran, and who waited for whom on which lock
    Threads,
    /// Allocations, peak and leaks, by call stack
    Memory,
}

fn save(
    path: Option<&Path>,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<(), Failure> {
    let Some(path) = path else { return Ok(()) };
    let mut opened = File::create(path).map(BufWriter::new);
    let saved = match &mut opened {
        Ok(out) => write(out).and_then(|()| out.flush()),
        Err(_) => opened.map(drop),
    };
    saved.map_err(|error| {
        Failure::usage(format!("cannot write {}: {error}; choose another file", path.display()))
    })
}

fn print(args: &Args, report: &impl Serialize, tables: &[Table]) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout());
    if args.json {
        json_line(&mut out, report)?;
    }
    for (index, table) in tables.iter().enumerate().filter(|_| !args.json) {
        out.write_all(if index == 0 { b"" } else { b"\n" })?;
        table.write(&mut out, args.top, MOST_LINES)?;
    }
    out.flush()
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    if args.callgrind.is_some() && args.view != View::Hotspots {
        return Err(Failure::usage("--callgrind holds only hotspots; use --view hotspots"));
    }
    let recording = super::replay::open(&args.dir, false)?;
    let process = args.process.unwrap_or(recording.first_process());
    let listed = recording.pinball().manifest().process(process);
    let listed = listed.ok_or(Error::NoSuchProcess(process))?;
    let (session, command) = (&mut Session::open(&recording, process)?, listed.command.join(" "));
    let bar = progress::bar("profile", listed.instructions.saturating_sub(listed.first_count));
    let advance = &mut |count: u64| bar.set_position(count.saturating_sub(listed.first_count));
    let html = args.html.as_deref();
    match args.view {
        View::Hotspots => {
            let report = profile::hotspots(session, advance)?;
            drop(bar);
            save(html, |out| flame_graph::write(out, &command, &report.tree, &report.graph))?;
            save(args.callgrind.as_deref(), |out| callgrind::write(out, &command, &report.graph))?;
            print(&args, &report, &report.tables())?;
        }
        View::Threads => {
            let report = profile::threads(session, advance)?;
            drop(bar);
            save(html, |out| tables::write(out, &command, &report.tables()))?;
            print(&args, &report, &report.tables())?;
        }
        View::Memory => {
            let report = profile::memory(session, advance)?;
            drop(bar);
            save(html, |out| tables::write(out, &command, &report.tables()))?;
            print(&args, &report, &report.tables())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
