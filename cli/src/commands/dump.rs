//! `pinball dump`

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_format::describe::Description;
use pinball_format::{Pinball, Tracker};
use pinball_replayer::ProcessChoice;

use crate::failure::Failure;
use crate::open::chosen;
use crate::output::json_line;

/// List a pinball's events: system calls, signals, thread switches and changes to memory
#[derive(clap::Args)]
#[command(after_help = "Each line starts with PROCESS.THREAD and the count after the event.

Example:\n  pinball dump run | grep openat")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// Only this process's events [default: every process's]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Print one line of JSON for each event
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let pinball = Pinball::open(&args.dir)?;
    let process = chosen(&pinball, &args.process)?;
    let streams = match process {
        None => pinball.streams().to_vec(),
        Some(index) => {
            pinball.manifest().process(index).map(|it| it.streams()).ok_or_else(|| {
                Failure::usage(format!("there is no process {index}; `pinball info` lists them"))
            })?
        }
    };
    let mut out = BufWriter::new(io::stdout().lock());
    for stream in streams {
        let (mut events, mut tracker) = (pinball.events(stream)?, Tracker::default());
        while let Some(event) = events.next_event()? {
            let line = Description::next(&mut tracker, &event);
            match process {
                Some(process) if process != line.task.process => {}
                _ if args.json => json_line(&mut out, &line)?,
                _ => writeln!(out, "{line}")?,
            }
        }
    }
    out.flush()?;
    let shortcoming = pinball.manifest().shortcomings().into_iter().next();
    shortcoming.map_or(Ok(ExitCode::SUCCESS), |problem| Err(problem.into()))
}
