//! `pinball verify`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use pinball_format::text::escape;
use pinball_format::units::show_count;
use pinball_format::{Code, Exit, FileName, OpenError, Problem, Report};
use pinball_import::pinplay::{self, Survey};
use pinball_replayer::{Error, default_jobs, replay_all};
use serde::Serialize;

use crate::failure::{BAD_PINBALL, Failure, USAGE};
use crate::open::open;
use crate::output::json_line;

const UNEXPECTED_EXIT: u8 = 3;

/// Check that pinballs are complete and undamaged, and say how their programs ended
#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 complete, whatever the program's own status; \
1 incomplete or damaged;\n2 no pinball there; 3 complete, but not the status in --expect-exit.

Example:\n  pinball verify runs/* --expect-exit 0")]
pub struct Args {
    /// Pinballs, or basenames of PinPlay's
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// Also replay each, and check that it does not diverge
    #[arg(long)]
    replay: bool,
    /// Exit 3 unless each program ended with this status (128 + N for signal N)
    #[arg(long, value_name = "CODE")]
    expect_exit: Option<u8>,
    /// Print one line of JSON for each pinball
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    path: &'a str,
    complete: bool,
    exit: Option<Exit>,
    problems: &'a [Problem],
    missing_output: &'a [String],
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let mut statuses = Vec::new();
    for dir in &args.dirs {
        let mut examined = examine(dir);
        if let (true, Ok(report @ Report { complete: true, .. })) = (args.replay, &mut examined) {
            report.problems.extend(replay_problem(dir)?);
            report.complete = report.problems.is_empty();
        }
        let (report, status) = match examined {
            Ok(report) if !report.complete => (report, BAD_PINBALL),
            Ok(report) if args.is_unexpected(report.exit) => (report, UNEXPECTED_EXIT),
            Ok(report) => (report, 0),
            Err(error) => {
                Failure::from(error).report();
                let what = "is missing, like all other files of a pinball";
                let problem = Problem::new(Code::NoManifest, FileName::Manifest, what);
                let problem = Problem { remedy: "check the path", ..problem };
                (Report { problems: vec![problem], ..Report::default() }, USAGE)
            }
        };
        let path = &dir.to_string_lossy();
        if args.json {
            let Report { complete, exit, ref problems, ref missing_output, .. } = report;
            json_line(&mut io::stdout(), &Line { path, complete, exit, problems, missing_output })?;
        } else if status != USAGE {
            print(path, &report, args.expect_exit.filter(|_| status == UNEXPECTED_EXIT))?;
        }
        statuses.push(status);
    }
    let gravest =
        [USAGE, BAD_PINBALL, UNEXPECTED_EXIT].into_iter().find(|it| statuses.contains(it));
    Ok(gravest.unwrap_or(0).into())
}

impl Args {
    fn is_unexpected(&self, exit: Option<Exit>) -> bool {
        self.expect_exit.is_some() && self.expect_exit != exit.map(Exit::status)
    }
}

fn examine(path: &Path) -> Result<Report, OpenError> {
    let Some(basename) = pinplay::basename(path) else { return pinball_format::verify(path) };
    let Survey { manifest, problems, .. } = Survey::of(&basename);
    let instructions = manifest.instructions();
    Ok(Report { complete: manifest.complete, instructions, problems, ..Report::default() })
}

fn replay_problem(dir: &Path) -> Result<Option<Problem>, Failure> {
    match replay_all(&open(dir, false)?, default_jobs(), &mut |_, _| Ok(())) {
        Ok(_) => Ok(None),
        Err(Error::Damaged(problem)) => Ok(Some(problem)),
        Err(Error::Diverged(divergence)) => {
            let file = FileName::Events(divergence.task.process);
            Ok(Some(Problem::new(Code::Diverged, file, format!("does not hold: {divergence}"))))
        }
        Err(error) => Err(error.into()),
    }
}

fn print(path: &str, report: &Report, expected: Option<u8>) -> io::Result<()> {
    let state = match report.complete {
        true => format!("complete, {} instructions", show_count(report.instructions)),
        false => "incomplete or damaged".into(),
    };
    let exit = report.exit.map_or("has no recorded exit status".into(), |exit| exit.to_string());
    let expected = expected.map(|code| format!(", but {code} was expected")).unwrap_or_default();
    let mut out = io::stdout().lock();
    writeln!(out, "{}: {state}; the program {exit}{expected}", escape(path))?;
    report
        .missing_output
        .iter()
        .try_for_each(|line| writeln!(out, "  warning: {}", escape(line)))?;
    for problem in &report.problems {
        writeln!(out, "  {}: {}", problem.code.name_and_remedy().0, escape(problem.to_string()))?;
    }
    Ok(())
}
