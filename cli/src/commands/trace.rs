//! `pinball trace`

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::trace::{self, Extent, Filter, TraceError};
use pinball_files::Compression;
use pinball_format::units::show_count;
use pinball_replayer::{Point, ProcessChoice};

use crate::arguments::{DramArgs, positive_count};
use crate::failure::Failure;
use crate::open::{open, subject};
use crate::output::warn;
use crate::progress::Seeking;
use crate::{cleanup, progress};

/// Write a trace of instructions or memory accesses, as text or for a simulator
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pinball trace run --format champsim --start 30M --length 100M -o run.champsim.xz
  pinball trace run --format memory --function main -o -")]
pub struct Args {
    /// The pinball
    dir: PathBuf,
    /// What to write
    #[arg(long, ignore_case = true)]
    format: Format,
    /// Begin at a COUNT, or just before SYMBOL[:N] or 0xADDRESS[:N] runs for the Nth time
    #[arg(long, value_name = "POINT")]
    start: Option<Point>,
    /// Stop after this many instructions of the process [default: at its end]
    #[arg(long, value_name = "COUNT", value_parser = positive_count)]
    length: Option<u64>,
    /// Stop at this POINT, whose N counts from the start
    #[arg(long, value_name = "POINT", conflicts_with = "length")]
    end: Option<Point>,
    /// Only this thread [default: all; for champsim and sift, the one that runs first]
    #[arg(long, value_name = "N")]
    thread: Option<u32>,
    /// The process to trace [default: the one with the most instructions]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Only instructions of this file, such as libc.so.6; may be repeated
    #[arg(long, value_name = "NAME")]
    image: Vec<String>,
    /// Only this function's own instructions; may be repeated
    #[arg(long, value_name = "NAME")]
    function: Vec<String>,
    /// Only data (for memory) or instructions from 0xLOW up to, but not at, 0xHIGH
    #[arg(long, value_name = "LOW-HIGH", value_parser = address_range)]
    range: Option<Range<u64>>,
    #[command(flatten)]
    dram: DramArgs,
    /// The file to write, compressed if it ends in .xz, .gz, .bz2 or .zst; - for stdout. For
    /// drmemtrace, a name without such an ending or .trace is a directory with a file for each thread
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// One thread's records for the ChampSim simulator
    Champsim,
    /// For DynamoRIO's drcachesim and for Scarab
    Drmemtrace,
    /// One thread's instructions for the Sniper simulator
    Sift,
    /// The misses of a last-level cache, for Ramulator and DRAMsim3
    Dram,
    /// A line for each read and write
    Memory,
    /// A line for each instruction, disassembled
    Instructions,
}

fn address_range(text: &str) -> Result<Range<u64>, &'static str> {
    let address = |text: &str| match text.parse() {
        Ok(Point::Address { address, nth: 1 }) => Some(address),
        _ => None,
    };
    let range = text.split_once('-').and_then(|(low, high)| Some(address(low)?..address(high)?));
    range.filter(|it| !it.is_empty()).ok_or("not a rising range; write it as 0x401000-0x402000")
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let Args { format, thread, output, .. } = args;
    args.dram.require(format == Format::Dram)?;
    let has_gaps = !args.image.is_empty() || !args.function.is_empty() || args.range.is_some();
    if format == Format::Drmemtrace && has_gaps {
        return Err(Failure::usage(
            "drmemtrace has no gaps in a thread; filter with --start, --length or --thread",
        ));
    }
    cleanup::on_signals();
    let subject = subject(open(&args.dir, false)?, &args.process, thread)?;
    let mut session = subject.open()?;
    if let Some(point) = &args.start {
        point.seek(&mut session, &mut Seeking::begin())?;
    }
    let start = session.count().0;
    let length = args
        .end
        .map(|end| end.length_from(&mut session, &mut Seeking::begin()))
        .transpose()?
        .or(args.length);
    let until = length.map(|length| start.saturating_add(length));
    let format = match format {
        Format::Champsim => trace::Format::Champsim,
        Format::Drmemtrace => trace::Format::Drmemtrace,
        Format::Sift => trace::Format::Sift { zlib: false },
        Format::Dram => trace::Format::Dram(args.dram.settings()),
        Format::Memory => trace::Format::Memory,
        Format::Instructions => trace::Format::Instructions,
    };
    if format == trace::Format::Champsim && Compression::of(&output) == Compression::Zstd {
        warn("ChampSim does not read .zst and takes it for raw records; use .xz");
    }
    let filter =
        Filter { thread, images: args.image, functions: args.function, addresses: args.range };
    let end = until.unwrap_or(u64::MAX).min(subject.process.instructions);
    let bar = progress::bar("trace", end.saturating_sub(start));
    let mut advance = |count: u64| bar.set_position(count.saturating_sub(start));
    let extent = Extent { warmup_end: None, end: until };
    let written = trace::write(&mut session, extent, format, &filter, &output, &mut advance);
    let written = written.map_err(|error| match error {
        TraceError::Replay(error) => Failure::from(error),
        TraceError::Output(error) => error.into(),
    })?;
    drop(bar);
    if written.records == 0 {
        warn(
            "the trace is empty; widen the filters, with the names that `pinball profile --view \
             hotspots` lists",
        );
    } else if written.left_out > 0 && thread.is_none() {
        let left_out = show_count(written.left_out);
        warn(format!(
            "{left_out} instructions of other threads are left out; choose with --thread"
        ));
    }
    Ok(ExitCode::SUCCESS)
}
