//! `pinball simpoint`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use clap::builder::RangedU64ValueParser;
use pinball_analysis::simpoint::{self, Clusters, DEFAULT_MAX_K, DEFAULT_SEED, K_LIMIT, Slices};

use crate::failure::Failure;

/// Pick the slices that stand for a whole run, from its block vectors
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinball simpoint run.bb --max-k 30 -o run")]
pub struct Args {
    /// A .bb file from `pinball bbv`, Pin, valgrind, gem5 or QEMU, gzipped or not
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

pub fn cluster_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=K_LIMIT as u64)
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let share = share.ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("give a share above 0 and up to 1, like 0.9 or 90%")
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let slices = Slices::read(&args.file, args.seed).map_err(Failure::usage)?;
    let clusters = args.k.map_or(Clusters::AtMost(args.max_k), Clusters::Exactly);
    let mut selection = simpoint::select(&slices, clusters).ok_or_else(|| {
        let file = args.file.display();
        Failure::usage(format!(
            "{file} has no line like T:1:100; give a .bb file of a run of at least one slice"
        ))
    })?;
    let covered = selection.keep_coverage(args.coverage);
    save(&args.output, "simpoints", |out| selection.write_simpoints(out))?;
    save(&args.output, "weights", |out| selection.write_weights(out))?;
    let (points, slices) = (selection.points.len(), slices.lengths().len());
    eprintln!("picked {points} of {slices} slices, for {:.1}% of the run", covered * 100.0);
    Ok(ExitCode::SUCCESS)
}

fn save(
    prefix: &Path,
    ending: &str,
    write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
) -> Result<(), Failure> {
    let mut file = prefix.as_os_str().to_owned();
    file.push(format!(".{ending}"));
    let mut bytes = Vec::new();
    write(&mut bytes).and_then(|()| fs::write(&file, bytes)).map_err(|error| {
        Failure::usage(format!("cannot write {}: {error}; choose another with -o", file.display()))
    })
}
