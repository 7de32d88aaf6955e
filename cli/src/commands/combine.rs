//! `pinball combine`

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::combine::combine;
use pinball_analysis::pinpoints::RESULTS;
use pinball_analysis::summary::Summary;
use pinball_format::text::escape;

use crate::failure::Failure;
use crate::output::{json_line, say};

/// Weight a simulator's results for each region into one figure for the run
#[derive(clap::Args)]
#[command(after_help = "Examples:
  h264/simulate.sh ChampSim/bin/champsim && pinball combine h264
  printf 'region,ipc\\n1,1.92\\n2,0.47\\n' > results.csv
  pinball combine h264 results.csv")]
pub struct Args {
    /// The directory that `pinball pinpoints` wrote
    dir: PathBuf,
    /// A table with the columns region and cpi, ipc, or cycles and instructions; or a directory
    /// with ChampSim's ID.txt or gem5's ID/stats.txt for each region [default: DIR/results]
    #[arg(value_name = "RESULTS")]
    results: Option<PathBuf>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let summary = Summary::read(&args.dir)?;
    let results = args.results.clone().unwrap_or_else(|| args.dir.join(RESULTS));
    if args.results.is_none() && !results.exists() {
        return Err(Failure::usage(format!(
            "there is no {}; run simulate.sh beside it, or name a table of results",
            results.display()
        )));
    }
    let combined = combine(&summary.regions, &results)?;
    if let [first, others @ ..] = &combined.ignored[..] {
        let others =
            if others.is_empty() { "".into() } else { format!(", like {} more", others.len()) };
        say(format!("the column '{first:.60}' holds no number and is left out{others}"));
    }
    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        json_line(&mut out, &combined)?;
    } else {
        if let Some((cpi, ipc)) = combined.cpi.zip(combined.ipc) {
            writeln!(out, "CPI {cpi:.6}\nIPC {ipc:.6}")?;
        }
        for mean in &combined.means {
            writeln!(out, "{} {:.6}", escape(&mean.name), mean.value)?;
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
