//! `pinball simpoint`

use std::path::PathBuf;
use std::process::ExitCode;

use pinball_analysis::simpoint::{self, Clusters, DEFAULT_MAX_K, DEFAULT_SEED, Slices};
use pinball_files::{OutputFile, is_same_file};

use crate::arguments::cluster_count;
use crate::cleanup;
use crate::failure::Failure;
use crate::output::status_line;

/// Pick the slices that stand for a whole run, from its block vectors
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball simpoint run.bb --max-k 30 -o run")]
pub struct Args {
    /// A .bb file from `pinball bbv`, Pin, valgrind, gem5 or QEMU, compressed or not
    file: PathBuf,
    /// Search for the best number of clusters up to this one
    #[arg(long, value_name = "K", default_value_t = DEFAULT_MAX_K, value_parser = cluster_count())]
    max_k: usize,
    /// Use this number of clusters
    #[arg(long, conflicts_with = "max_k", value_parser = cluster_count())]
    k: Option<usize>,
    /// Keep only the heaviest points that cover this share of the run
    #[arg(long, value_name = "SHARE", default_value = "1", value_parser = share)]
    coverage: f64,
    /// The same seed gives the same points
    #[arg(long, value_name = "N", default_value_t = DEFAULT_SEED)]
    seed: u64,
    /// Write PREFIX.simpoints and PREFIX.weights
    #[arg(short, long, value_name = "PREFIX")]
    output: PathBuf,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let share = share.ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("give a share above 0 and up to 1, like 0.9 or 90%")
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    cleanup::on_signals();
    let (simpoints, weights) = (create(&args, "simpoints")?, create(&args, "weights")?);
    let slices = Slices::read(&args.file, args.seed)?;
    let clusters = args.k.map_or(Clusters::AtMost(args.max_k), Clusters::Exactly);
    let mut selection = simpoint::select(&slices, clusters).ok_or_else(|| {
        let file = args.file.display();
        Failure::usage(format!(
            "{file} has no line like T:1:100; give a .bb file of a run of at least one slice"
        ))
    })?;
    let covered = selection.keep_coverage(args.coverage);
    simpoints.fill(|out| selection.write_simpoints(out))?;
    weights.fill(|out| selection.write_weights(out))?;
    let (points, slices) = (selection.points.len(), slices.lengths().len());
    status_line(format!(
        "picked {points} of {slices} slices, for {:.1}% of the run",
        covered * 100.0
    ));
    Ok(ExitCode::SUCCESS)
}

fn create(args: &Args, ending: &str) -> Result<OutputFile, Failure> {
    let mut path = args.output.clone().into_os_string();
    path.push(format!(".{ending}"));
    if is_same_file(path.as_ref(), &args.file) {
        return Err(Failure::usage(format!("{} is the input; choose another -o", path.display())));
    }
    Ok(OutputFile::create(path.as_ref())?)
}
