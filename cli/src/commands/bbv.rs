//! `pinball bbv`

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::bbv::{self, DEFAULT_SLICE_SIZE, Slicing};
use pinball_analysis::trace::{Compression, Sink};
use pinball_replayer::Error;

use super::slice::positive_count;
use crate::failure::Failure;
use crate::progress;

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
    /// The process to count [default: the first]
    #[arg(long, value_name = "N")]
    process: Option<u32>,
    /// The file to write; gzipped if it ends in .gz
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let Args { dir, slice_size, thread, process, output } = args;
    let recording = super::replay::open(&dir, false)?;
    let process = process.unwrap_or(recording.first_process());
    let listed = recording.pinball().manifest().process(process);
    let listed = listed.ok_or(Error::NoSuchProcess(process))?;
    if let Some(thread) = thread
        && !bbv::has_thread(&recording, process, thread)?
    {
        return Err(Failure::usage(format!(
            "no thread {thread} runs in process {process}; `pinball profile --view threads` lists them"
        )));
    }
    let unwritable = |error: io::Error| {
        Failure::usage(format!(
            "cannot write {}: {error}; choose another with -o",
            output.display()
        ))
    };
    let sink = File::create(&output).and_then(|file| Sink::new(file, Compression::of(&output)));
    let mut out = io::BufWriter::new(sink.map_err(unwritable)?);
    let bar = progress::bar("bbv", listed.instructions - listed.first_count);
    let advance = |count: u64| bar.set_position(count.saturating_sub(listed.first_count));
    match bbv::write(&recording, Slicing { process, thread, slice_size }, &mut out, advance) {
        Err(Error::Output(error)) => return Err(unwritable(error)),
        other => other?,
    };
    out.into_inner()
        .map_err(io::IntoInnerError::into_error)
        .and_then(Sink::finish)
        .map_err(unwritable)?;
    Ok(ExitCode::SUCCESS)
}
