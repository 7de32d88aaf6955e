//! `pinball combine`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::combine::combine;
use pinball_analysis::summary::Summary;
use pinball_format::text::escape;

use crate::failure::Failure;
use crate::output::json_line;

/// Weight a simulator's results for each region into one figure for the run
#[derive(clap::Args)]
#[command(after_help = "Example:
  printf 'region,ipc\\n1,1.92\\n2,0.47\\n' > results.csv
  pinball combine h264 results.csv")]
pub struct Args {
    /// The directory that `pinball pinpoints` wrote
    dir: PathBuf,
    /// A row for each region, with the columns region and cpi, ipc, or cycles and instructions
    #[arg(value_name = "RESULTS.csv")]
    results: PathBuf,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let summary = Summary::read(&args.dir).map_err(Failure::usage)?;
    let combined = combine(&summary.regions, &args.results).map_err(Failure::usage)?;
    for name in &combined.ignored {
        eprintln!("pinball: the column '{}' holds no number and is left out", escape(name));
    }
    let mut out = io::stdout().lock();
    if args.json {
        json_line(&mut out, &combined)?;
        return Ok(ExitCode::SUCCESS);
    }
    if let Some((cpi, ipc)) = combined.cpi.zip(combined.ipc) {
        writeln!(out, "CPI {cpi:.6}\nIPC {ipc:.6}")?;
    }
    for mean in &combined.means {
        writeln!(out, "{} {:.6}", escape(&mean.name), mean.value)?;
    }
    Ok(ExitCode::SUCCESS)
}
