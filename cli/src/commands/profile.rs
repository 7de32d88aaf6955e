//! `pinball profile`

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::pages::{flame_graph, tables};
use pinball_analysis::profile::{self, Table, callgrind};
use pinball_files::{OutputError, OutputFile, is_same_file};
use pinball_replayer::ProcessChoice;
use serde::Serialize;

use crate::failure::Failure;
use crate::open::{open, subject};
use crate::output::json_line;
use crate::{cleanup, progress};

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
    /// The process to profile [default: the one with the most instructions]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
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
    file: Option<OutputFile>,
    write: impl FnOnce(&mut OutputFile) -> io::Result<()>,
) -> Result<(), OutputError> {
    file.map_or(Ok(()), |file| file.fill(write))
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
    if let (Some(html), Some(callgrind)) = (&args.html, &args.callgrind)
        && is_same_file(html, callgrind)
    {
        return Err(Failure::usage("--html and --callgrind name the same file; give each its own"));
    }
    cleanup::on_signals();
    let subject = subject(open(&args.dir, false)?, &args.process, None)?;
    // A file that cannot be written is refused before the replay, not after it.
    let [html, graph] =
        [&args.html, &args.callgrind].map(|path| path.as_deref().map(OutputFile::create));
    let (html, graph) = (html.transpose()?, graph.transpose()?);
    let (session, command) = (&mut subject.open()?, subject.process.command.join(" "));
    let bar = progress::bar("profile", subject.instructions());
    let advance =
        &mut |count: u64| bar.set_position(count.saturating_sub(subject.process.first_count));
    match args.view {
        View::Hotspots => {
            let report = profile::hotspots(session, advance)?;
            drop(bar);
            save(html, |out| flame_graph::write(out, &command, &report.tree, &report.graph))?;
            save(graph, |out| callgrind::write(out, &command, &report.graph))?;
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
