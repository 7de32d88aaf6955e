//! `pinball export`

use std::path::PathBuf;
use std::process::ExitCode;

use pinball_export::{ExportError, Options, Tally, export};
use pinball_files::OutputFile;
use pinball_format::units::show_count;
use pinball_replayer::{Count, ProcessChoice};

use crate::failure::Failure;
use crate::open::{open, subject};
use crate::output::{say, warn};
use crate::{cleanup, progress};

/// Turn a region into a static executable that runs it without pinball
#[derive(clap::Args)]
#[command(after_help = "Example:
  pinball export study/regions/1 --format elf -o region1
  perf stat ./region1")]
pub struct Args {
    /// The pinball: a region, or a whole run
    dir: PathBuf,
    /// What to write
    #[arg(long, ignore_case = true)]
    format: Format,
    /// The process to export [default: the one with the most instructions]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Reset gem5's statistics when the warm-up ends; the executable then runs only in gem5
    #[arg(long)]
    gem5: bool,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A static executable for x86-64 Linux
    Elf,
}

pub fn run(
    Args { dir, format: Format::Elf, process, gem5, output }: Args,
) -> Result<ExitCode, Failure> {
    cleanup::on_signals();
    let subject = subject(open(&dir, false)?, &process, None)?;
    let file = OutputFile::create(&output)?;
    let region = subject.recording.pinball().manifest().header.region;
    let region = region.filter(|_| subject.index() == subject.recording.first_process());
    let options = Options { warmup_end: Count(region.map_or(0, |it| it.start)), gem5 };
    let bar = progress::bar("export", subject.instructions());
    let mut advance = |count: Count| bar.set_position(count.0 - subject.process.first_count);
    let exported = export(&subject.recording, &subject.process, options, &mut advance);
    drop(bar);
    let (executable, Tally { run, skipped, added, stops }) =
        exported.map_err(|error| match error {
            ExportError::Replay(error) => Failure::from(error),
            ExportError::AddressTaken(_) => Failure::usage(error),
        })?;
    file.make_executable()?;
    file.fill(|out| executable.write(out))?;
    let [run_text, skipped_text, added_text, stops] = [run, skipped, added, stops].map(show_count);
    say(format!(
        "it runs {run_text} of the program's instructions, gives {skipped_text} their recorded \
         results, and adds about {added_text} for {stops} stops"
    ));
    if (skipped + added) * 20 > run {
        warn(
            "that is over 5% more than the program's own, so its timing will differ; choose a \
             region with fewer system calls or more than one short loop, or use `pinball trace`",
        );
    }
    Ok(ExitCode::SUCCESS)
}
