//! `pinball slice`

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use pinball_analysis::regions::{self, Subject};
use pinball_format::text::escape;
use pinball_format::units::parse_count;
use pinball_format::{Manifest, WriteError, WriteOptions};
use pinball_replayer::slice::{Cutter, Options, SliceError, slice};
use pinball_replayer::{Error, Point, Recording, Session};

use super::replay::open;
use crate::failure::Failure;
use crate::progress;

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
    #[arg(long, value_name = "POINT", required_unless_present = "regions", requires = "length")]
    start: Option<Point>,
    /// Instructions from the start
    #[arg(long, value_name = "COUNT", value_parser = positive_count)]
    length: Option<u64>,
    /// Cut each region of a PinPoints CSV into DIR/ID
    #[arg(long, value_name = "FILE.csv", conflicts_with_all = ["start", "length"])]
    regions: Option<PathBuf>,
    /// Instructions to keep before the start [default: 0, or the file's]
    #[arg(long, value_name = "COUNT", value_parser = parse_count)]
    warmup: Option<u64>,
    /// Keep all pages and debug information, not only what the region touches
    #[arg(long)]
    fat: bool,
    /// The process to cut from [default: the first]
    #[arg(long, value_name = "N")]
    process: Option<u32>,
    /// The directory to make
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace a pinball that is already there
    #[arg(long)]
    force: bool,
}

pub fn positive_count(text: &str) -> Result<u64, String> {
    match parse_count(text).map_err(|error| error.to_string())? {
        0 => Err("it cannot be 0; give at least 1".into()),
        count => Ok(count),
    }
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let recording = open_any(&args.dir)?;
    let process = args.process.unwrap_or(recording.first_process());
    let write = WriteOptions { force: args.force, ..WriteOptions::default() };
    let options = Options { fat: args.fat, write, ..Options::default() };
    if let Some(file) = &args.regions {
        cut_all(Subject { recording: &recording, process }, file, &args, options)?;
    } else if let Some((start, length)) = args.start.as_ref().zip(args.length) {
        refuse_own_source(&args.dir, &args.output)?;
        let range = (start, length, args.warmup.unwrap_or(0));
        warn_if_short(&slice(&recording, process, range, &args.output, options)?, length);
    }
    Ok(ExitCode::SUCCESS)
}

/// The good part of an incomplete pinball makes complete regions.
fn open_any(dir: &Path) -> Result<Arc<Recording>, Failure> {
    if let Err(Error::Damaged(problem)) = Recording::open(dir, false) {
        eprintln!(
            "pinball: warning: cutting from the good part only: {}",
            escape(problem.to_string())
        );
    }
    open(dir, true)
}

fn refuse_own_source(source: &Path, output: &Path) -> Result<(), Failure> {
    if output.canonicalize().is_ok_and(|output| source.canonicalize().is_ok_and(|it| it == output))
    {
        let output = output.display();
        return Err(Failure::usage(format!("{output} is the source; choose another name with -o")));
    }
    Ok(())
}

fn cut_all(subject: Subject, file: &Path, args: &Args, options: Options) -> Result<(), Failure> {
    let listed = regions::read(file).map_err(Failure::usage)?;
    let cuts = regions::cuts(subject, &listed, args.warmup, &args.output)?;
    for cut in &cuts {
        refuse_own_source(&args.dir, &cut.dir)?;
        if cut.dir.exists() && !args.force {
            return Err(Failure::usage(WriteError::Exists { dir: cut.dir.clone() }));
        }
    }
    fs::create_dir_all(&args.output).map_err(|cause| {
        Failure::usage(WriteError::Create { dir: args.output.clone(), cause: cause.to_string() })
    })?;
    let mut session = Session::open(subject.recording, subject.process)?;
    let mut cutter = Cutter::new(options);
    for cut in progress::bar("slice", cuts.len() as u64).wrap_iter(cuts.iter()) {
        cutter.cut(&mut session, cut)?;
    }
    Ok(())
}

pub fn warn_if_short(region: &Manifest, wanted: u64) {
    if let Some(region) = region.header.region.filter(|region| region.length < wanted) {
        let length = region.length;
        eprintln!("pinball: warning: the run ends first, so the region's length is {length}");
    }
}

impl From<SliceError> for Failure {
    fn from(error: SliceError) -> Self {
        match error {
            SliceError::Replay(error) => error.into(),
            SliceError::Write(_) | SliceError::Range(_) => Self::usage(error),
        }
    }
}
