//! `pinball slice`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use pinball_analysis::regions::{self, CutsError};
use pinball_analysis::subject::Subject;
use pinball_files::{create_private_dir, is_same_file};
use pinball_format::units::parse_count;
use pinball_format::{Destination, WriteOptions};
use pinball_replayer::slice::{Cutter, Options, between, slice};
use pinball_replayer::{Error, Point, ProcessChoice, Recording};

use crate::arguments::positive_count;
use crate::failure::Failure;
use crate::notices::warn_if_short;
use crate::open::{open, subject};
use crate::output::warn;
use crate::progress::Seeking;
use crate::{cleanup, progress};

/// Cut a range of a run into a region pinball that stands alone
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pinball slice run --start 2G --length 30M --warmup 10M -o region
  pinball slice run --start compress:100 --length 1M -o region
  pinball slice run --regions run.pinpoints.csv -o regions")]
pub struct Args {
    /// The pinball: a whole run or a region
    dir: PathBuf,
    /// A COUNT, or just before SYMBOL[:N] or 0xADDRESS[:N] runs for the Nth time
    #[arg(long, value_name = "POINT", required_unless_present = "regions", requires = "extent")]
    start: Option<Point>,
    /// Instructions from the start
    #[arg(long, value_name = "COUNT", value_parser = positive_count, group = "extent")]
    length: Option<u64>,
    /// End at this POINT, whose N counts from the start
    #[arg(long, value_name = "POINT", group = "extent")]
    end: Option<Point>,
    /// Cut each region of a PinPoints CSV into DIR/ID
    #[arg(long, value_name = "FILE.csv", conflicts_with_all = ["start", "length", "end"])]
    regions: Option<PathBuf>,
    /// Instructions to keep before the start [default: 0, or the file's]
    #[arg(long, value_name = "COUNT", value_parser = parse_count)]
    warmup: Option<u64>,
    /// Keep all pages and whole files, not only what the region touches
    #[arg(long)]
    fat: bool,
    /// The process to cut from [default: the one with the most instructions]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// The directory to make
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace a pinball that is already there
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    cleanup::on_signals();
    let subject = subject(open_any(&args.dir)?, &args.process, None)?;
    let write = WriteOptions::derived(args.force);
    let options = Options { fat: args.fat, write, ..Options::default() };
    if let Some(file) = &args.regions {
        cut_all(&subject, file, &args, options)?;
    } else if let Some(start) = &args.start {
        check_output(&args, &args.output)?;
        let mut seeking = Seeking::begin();
        let (start, length) = match &args.end {
            Some(end) => between(&subject.recording, subject.index(), start, end, &mut seeking)?,
            None => (start.clone(), args.length.unwrap_or(u64::MAX)),
        };
        let range = (&start, length, args.warmup.unwrap_or(0));
        let region =
            slice(&subject.recording, subject.index(), range, &args.output, options, &mut seeking)?;
        drop(seeking);
        warn_if_short(&region, length);
    }
    Ok(ExitCode::SUCCESS)
}

/// The good part of an incomplete pinball makes complete regions.
fn open_any(dir: &Path) -> Result<Arc<Recording>, Failure> {
    if let Err(Error::Damaged(problem)) = Recording::open(dir, false) {
        warn(format!("cutting from the good part only: {problem}"));
    }
    open(dir, true)
}

/// Refuses a place for a region before any replay is spent on it.
fn check_output(args: &Args, output: &Path) -> Result<(), Failure> {
    if is_same_file(&args.dir, output) {
        let output = output.display();
        return Err(Failure::usage(format!("{output} is the source; choose another name with -o")));
    }
    Destination::reserve(output, args.force).map(drop).map_err(Failure::usage)
}

fn cut_all(subject: &Subject, file: &Path, args: &Args, options: Options) -> Result<(), Failure> {
    let cuts = match regions::cuts(subject, &regions::read(file)?, args.warmup, &args.output) {
        Err(CutsError::Replay(error)) => return Err(error.into()),
        other => other.map_err(Failure::usage)?,
    };
    cuts.iter().try_for_each(|cut| check_output(args, &cut.dir))?;
    create_private_dir(&args.output)?;
    let (mut session, mut cutter) = (subject.open()?, Cutter::new(options));
    for cut in progress::bar("slice", cuts.len() as u64).wrap_iter(cuts.iter()) {
        cutter.cut(&mut session, cut, &mut ())?;
    }
    Ok(())
}
