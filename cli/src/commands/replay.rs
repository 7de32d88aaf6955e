//! `pinball replay`

use std::collections::BTreeMap;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_format::Exit;
use pinball_format::event::{REGISTER_NAMES, Standard};
use pinball_replayer::gdb::Server;
use pinball_replayer::history::CHECKPOINT_MEMORY;
use pinball_replayer::{
    Error, Goal, Halt, Output, Point, ProcessChoice, Reason, TerminalFilter, default_jobs,
    replay_all, replay_one,
};
use serde::Serialize;

use super::debug;
use crate::failure::Failure;
use crate::open::{chosen, open};
use crate::output::{json_line, warn};
use crate::progress::Seeking;

/// The registers of the report: all 16, `rip` and `rflags`.
const REPORTED_REGISTERS: usize = 18;

/// Run a recorded program again, exactly, from its pinball alone
#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 exact, whatever the program's own status; \
1 diverged, incomplete or damaged;\n2 wrong usage, no pinball there, or this CPU cannot run it.

Example:\n  pinball replay run --stop-at 30M --json")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// Replay only this process, with only its output
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Stop at a COUNT, @end or @output:TEXT, or just before SYMBOL[:N] or 0xADDRESS[:N] runs for the Nth time
    #[arg(long, value_name = "POINT")]
    stop_at: Option<Point>,
    /// Replay an incomplete pinball as far as it is good
    #[arg(long)]
    partial: bool,
    /// Use about this many cores, for processes and for threads that were recorded side by side [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Put [PROCESS COUNT] before each line of output
    #[arg(long, conflicts_with_all = ["json", "gdb"])]
    mark_output: bool,
    /// Print a report of where the replay ended, instead of the program's output
    #[arg(long)]
    json: bool,
    /// Serve one debugger on stdio or, to this user only, on a port of 127.0.0.1, from the start or from --stop-at
    #[arg(long, value_name = "stdio|PORT", value_parser = debug::endpoint, conflicts_with = "json")]
    gdb: Option<debug::Endpoint>,
}

#[derive(Serialize)]
struct Report {
    exact: bool,
    count: u64,
    thread: u32,
    exit: Option<Exit>,
    registers: BTreeMap<&'static str, String>,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let recording = open(&args.dir, args.partial)?;
    let process = chosen(recording.pinball(), &args.process)?.unwrap_or(recording.first_process());
    if let Some(endpoint) = args.gdb {
        let server = Server::open(
            &recording,
            process,
            args.stop_at.as_ref(),
            CHECKPOINT_MEMORY,
            &mut Seeking::begin(),
        )?;
        return debug::serve(server, endpoint);
    }
    recording.pinball().manifest().missing_output().into_iter().for_each(warn);
    let mut streams = Streams::new(args.mark_output);
    let mut sink =
        |output, bytes: &[u8]| if args.json { Ok(()) } else { streams.write(output, bytes) };
    let jobs = args.jobs.map_or_else(default_jobs, usize::from);
    let ended = match (&args.process, &args.stop_at) {
        (None, None) => replay_all(&recording, jobs, &mut sink),
        (_, stop_at) => {
            replay_one(&recording, process, &mut sink, |session, listener| match stop_at {
                Some(point) if args.json => point.seek(session, &mut Seeking::begin()),
                Some(point) => point.reach(session, listener),
                None => {
                    session.use_cores(jobs).and_then(|()| session.run(Goal::default(), listener))
                }
            })
        }
    };
    streams.out.flush()?;
    let halt = match ended {
        Err(Error::Diverged(divergence)) if args.json => {
            let registers = [("rip", divergence.address.to_string())].into();
            let (count, thread) = (divergence.count.0, divergence.task.thread);
            json_line(
                &mut io::stdout(),
                &Report { exact: false, count, thread, exit: None, registers },
            )?;
            return Err(Error::Diverged(divergence).into());
        }
        other => other?,
    };
    let listed = recording.pinball().manifest().process(process);
    if args.json {
        let has_ended = halt.reason != Reason::OutOfEvents
            && listed.is_some_and(|it| it.instructions == halt.count.0);
        json_line(
            &mut io::stdout(),
            &report(&halt, listed.filter(|_| has_ended).and_then(|it| it.exit())),
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

fn report(halt: &Halt, exit: Option<Exit>) -> Report {
    let named = REGISTER_NAMES.into_iter().zip(halt.registers.0).take(REPORTED_REGISTERS);
    let registers = named.map(|(name, value)| (name, format!("{value:#x}"))).collect();
    Report { exact: true, count: halt.count.0, thread: halt.task.thread, exit, registers }
}

/// Our stdout and stderr, which may be one file, so their order is kept.
struct Streams {
    out: BufWriter<io::Stdout>,
    /// For each of the two that is a terminal.
    filters: [Option<TerminalFilter>; 2],
    /// With `--mark-output`, for each of the two: whether its next byte starts a line.
    line_starts: Option<[bool; 2]>,
}

impl Streams {
    fn new(marks_lines: bool) -> Self {
        let are_terminals = [io::stdout().is_terminal(), io::stderr().is_terminal()];
        let filters = are_terminals.map(|is_terminal| is_terminal.then(TerminalFilter::default));
        Self {
            out: BufWriter::with_capacity(64 << 10, io::stdout()),
            filters,
            line_starts: marks_lines.then_some([true; 2]),
        }
    }

    fn write(&mut self, output: Output, bytes: &[u8]) -> io::Result<()> {
        let Some(line_starts) = &mut self.line_starts else {
            return self.send(output.stream, bytes);
        };
        let (starts_line, mut marked) = (&mut line_starts[output.stream as usize], Vec::new());
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if std::mem::replace(starts_line, line.ends_with(b"\n")) {
                write!(marked, "[{} {}] ", output.process, output.count)?;
            }
            marked.extend(line);
        }
        self.send(output.stream, &marked)
    }

    fn send(&mut self, stream: Standard, bytes: &[u8]) -> io::Result<()> {
        let filter = self.filters[stream as usize].as_mut();
        let is_watched = filter.is_some();
        let bytes = filter.map_or(bytes, |filter| filter.filter(bytes));
        match stream {
            // Someone who watches should see each output when it is made.
            Standard::Out if is_watched => {
                self.out.write_all(bytes).and_then(|()| self.out.flush())
            }
            Standard::Out => self.out.write_all(bytes),
            Standard::Error => self.out.flush().and_then(|()| io::stderr().write_all(bytes)),
        }
    }
}
