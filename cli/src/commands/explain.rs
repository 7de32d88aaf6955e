//! `pinball explain`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use pinball_analysis::explain::{Explanation, explain};
use pinball_analysis::subject::Subject;
use pinball_replayer::{ChoiceError, Error, ProcessChoice};

use crate::failure::Failure;
use crate::open::{chosen, open};
use crate::output::{json_line, say, status_line, warn};
use crate::progress::Seeking;

/// Say why a recorded program crashed, hung or failed
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball explain failed")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// The process to explain [default: failed]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Explain an incomplete pinball as far as it is good
    #[arg(long)]
    partial: bool,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let (explanation, mut out) = (examine(&args)?, io::stdout().lock());
    if args.json {
        json_line(&mut out, &explanation)?;
    } else {
        writeln!(out, "{}", explanation.lines().join("\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// For `record --explain`. Stdout is the program's, and so is the exit status.
pub fn report(dir: &Path) {
    match examine(&Args { dir: dir.into(), process: None, partial: false, json: false }) {
        Ok(explanation) => {
            say(format!("the failed run is in {}", dir.display()));
            explanation.lines().into_iter().for_each(status_line);
        }
        Err(failure) => {
            warn(format!("{} cannot be explained", dir.display()));
            failure.report();
        }
    }
}

fn examine(args: &Args) -> Result<Explanation, Failure> {
    let recording = open(&args.dir, args.partial)?;
    let manifest = recording.pinball().manifest();
    let process = match chosen(recording.pinball(), &args.process)? {
        Some(process) => process,
        None => match ProcessChoice::Failed.resolve(manifest) {
            // It may be stuck: `--attach --duration` records a hang without ending it.
            Err(ChoiceError::NoneFailed) if manifest.exit.is_none() => recording.first_process(),
            other => other.map_err(Error::from)?,
        },
    };
    let subject = Subject::choose(recording, Some(process))?;
    let path = args.dir.to_string_lossy();
    let path = shlex::try_quote(&path).unwrap_or_default();
    let partial = if args.partial { " --partial" } else { "" };
    let debug = format!("pinball debug {path}{partial} --process {process}");
    Ok(explain(&subject, debug, &mut Seeking::begin())?)
}
