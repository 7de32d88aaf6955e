//! `pinball bbv`

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::bb::write_slice;
use pinball_analysis::bbv::{self, DEFAULT_SLICE_SIZE, Slicing};
use pinball_files::OutputFile;
use pinball_replayer::Error;
use pinball_replayer::ProcessChoice;

use crate::arguments::positive_count;
use crate::failure::Failure;
use crate::open::{open, subject};
use crate::{cleanup, progress};

/// Write a run's basic block vectors, in SimPoint's .bb format
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball bbv run --slice-size 30M -o run.bb")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// Instructions in each slice
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT_SLICE_SIZE, value_parser = positive_count)]
    slice_size: u64,
    /// Count only this thread [default: all, in recorded order]
    #[arg(long, value_name = "N")]
    thread: Option<u32>,
    /// The process to count [default: the one with the most instructions]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// How many parts of the run are replayed at once, each with the program's memory [default: the cores]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// The file to write, compressed if it ends in .xz, .gz, .bz2 or .zst; - for stdout
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let Args { dir, slice_size, thread, process, jobs, output } = args;
    cleanup::on_signals();
    let subject = subject(open(&dir, false)?, &process, thread)?;
    let mut out = OutputFile::create(&output)?;
    let bar = progress::bar("bbv", subject.instructions());
    let advance = |count: u64| bar.set_position(count.saturating_sub(subject.process.first_count));
    let jobs = jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let write = |blocks: &[_]| write_slice(&mut out, blocks);
    match bbv::for_each_slice(&subject, Slicing { thread, slice_size, jobs }, write, advance) {
        Err(Error::Output(cause)) => return Err(out.error(cause).into()),
        other => other?,
    };
    out.commit()?;
    Ok(ExitCode::SUCCESS)
}
