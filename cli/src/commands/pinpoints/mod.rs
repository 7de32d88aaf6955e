//! `pinball pinpoints`

mod host;
mod suite;

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, ValueEnum};
use pinball_analysis::bbv::DEFAULT_SLICE_SIZE;
use pinball_analysis::pinplay::cfg::{self, Config};
use pinball_analysis::pinpoints::{self, DEFAULT_WARMUP, REPORT, Settings, Source, Step};
use pinball_analysis::simpoint::{Clusters, DEFAULT_MAX_K, DEFAULT_SEED};
use pinball_analysis::summary::Summary;
use pinball_format::text::escape;
use pinball_format::units::{parse_count, show_count};
use pinball_format::{OpenError, Pinball};

use super::simpoint::cluster_count;
use super::slice::positive_count;
use crate::failure::{BAD_PINBALL, Failure};
use crate::output::json_line;

/// PinPoints reads this before any other configuration.
const DEFAULTS_FILE: &str = "tracing.cfg";

/// Record a program, and cut the weighted regions that stand for its whole run
#[derive(clap::Args)]
#[command(group = ArgGroup::new("source").required(true))]
#[command(after_help = "Run again, it resumes, and redoes only the phases whose options changed.
Exit status: 0 all phases passed, whatever the program's own status; 1 one failed; 2 wrong usage.

Examples:
  pinball pinpoints -o h264 --trace champsim -- ./h264ref -d foreman.cfg
  pinball pinpoints -o suite --executor slurm --cfg *.cfg")]
pub struct Args {
    /// The directory of the results; with several --cfg files, of a directory for each
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Instructions in each slice [default: 30M]
    #[arg(long, value_name = "COUNT", value_parser = positive_count)]
    slice_size: Option<u64>,
    /// Instructions to keep before each region [default: 30M]
    #[arg(long, value_name = "COUNT", value_parser = parse_count)]
    warmup: Option<u64>,
    /// The most regions to pick [default: 20]
    #[arg(long, value_name = "K", value_parser = cluster_count())]
    max_k: Option<usize>,
    /// The same seed gives the same regions
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Show the program only these CPU features
    #[arg(long, value_name = "LEVEL", conflicts_with = "from")]
    #[arg(value_parser = ["native", "x86-64-v2", "x86-64-v3", "x86-64-v4"], ignore_case = true)]
    cpu: Option<String>,
    /// The process to cut from [default: the one with the most instructions]
    #[arg(long, value_name = "N")]
    process: Option<u32>,
    /// Write a trace of each region with its warm-up
    #[arg(long, value_name = "FORMAT", value_parser = ["champsim"], ignore_case = true)]
    trace: Option<String>,
    /// Measure the regions' error against the whole run, on a cache and a branch predictor
    #[arg(long)]
    check: bool,
    /// Stop after this phase
    #[arg(long, value_name = "PHASE", value_parser = step())]
    until: Option<Step>,
    /// How many workloads, or regions of one, to work on at once [default: one for each core]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Where the phases run
    #[arg(long, value_enum, default_value_t)]
    executor: Executor,
    /// Print the summary as JSON, and send the program's stdout to stderr
    #[arg(long)]
    json: bool,
    /// Start from this pinball
    #[arg(long, value_name = "PINBALL", group = "source")]
    from: Option<PathBuf>,
    /// Take the command and options from PinPoints' configuration files
    #[arg(long, value_name = "FILE", num_args = 1.., group = "source")]
    cfg: Vec<PathBuf>,
    /// The program to record, and its arguments
    #[arg(last = true, value_name = "PROGRAM", group = "source")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Executor {
    #[default]
    Local,
    Slurm,
}

fn step() -> impl TypedValueParser<Value = Step> {
    let find = |name: String| Step::ALL.into_iter().find(|step| step.name() == name);
    PossibleValuesParser::new(Step::ALL.map(Step::name))
        .try_map(move |it| find(it).ok_or("unknown"))
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    if let Some(Err(error @ OpenError::NotAPinball { .. })) =
        args.from.as_deref().map(Pinball::open)
    {
        return Err(error.into());
    }
    let defaults = Some(Path::new(DEFAULTS_FILE)).filter(|file| file.exists());
    let configs = args.cfg.iter().map(|file| cfg::read(file, defaults).map_err(Failure::usage));
    let mut configs: Vec<_> = configs.collect::<Result<_, _>>()?;
    if configs.len() > 1 || args.executor == Executor::Slurm {
        return suite::run(&args, &configs);
    }
    let settings = args.settings(configs.pop());
    let summary = pinpoints::run(&args.output, &settings, &host::Terminal::new(args.json));
    let summary = summary.map_err(Failure::usage)?;
    if args.json {
        json_line(&mut io::stdout(), &summary)?;
    } else {
        show(&args.output, &summary)?;
    }
    Ok(ExitCode::from(if summary.failure().is_some() { BAD_PINBALL } else { 0 }))
}

impl Args {
    /// The command line wins over the file.
    fn settings(&self, config: Option<Config>) -> Settings {
        let cpu = self.cpu.as_deref().unwrap_or("native").to_ascii_lowercase();
        let source = match (&self.from, &config) {
            (Some(path), _) => Source::Pinball(path.clone()),
            (_, Some(config)) => {
                Source::Command(["/bin/sh", "-c", &config.command].map(Into::into).into(), cpu)
            }
            (None, None) => Source::Command(self.command.clone(), cpu),
        };
        let config = config.unwrap_or_default();
        let clusters = self.max_k.map(Clusters::AtMost).or(config.clusters);
        Settings {
            source,
            process: self.process,
            slice_size: self.slice_size.or(config.slice_size).unwrap_or(DEFAULT_SLICE_SIZE),
            warmup: self.warmup.or(config.warmup).unwrap_or(DEFAULT_WARMUP),
            clusters: clusters.unwrap_or(Clusters::AtMost(DEFAULT_MAX_K)),
            coverage: config.coverage.unwrap_or(1.0),
            seed: self.seed.or(config.seed).unwrap_or(DEFAULT_SEED),
            trace: self.trace.is_some(),
            check: self.check,
            jobs: self.jobs(),
            until: self.until,
            notes: config.notes,
        }
    }

    fn jobs(&self) -> usize {
        self.jobs.or(std::thread::available_parallelism().ok()).map_or(1, usize::from)
    }
}

fn show(dir: &Path, summary: &Summary) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if !summary.regions.is_empty() {
        writeln!(out, "{:12}{:>20}{:>16}{:>16}  weight", "region", "start", "length", "warm-up")?;
    }
    for region in &summary.regions {
        let [start, length, warmup] = [region.start, region.length, region.warmup].map(show_count);
        let (path, weight) = (escape(&region.path), region.weight);
        writeln!(out, "{path:12}{start:>20}{length:>16}{warmup:>16}  {weight:.4}")?;
    }
    let figures = summary.check.iter().flat_map(|it| [("cache", it.cache), ("branch", it.branch)]);
    for (name, figure) in figures {
        let percent =
            |share: Option<f64>| share.map_or("-".into(), |it| format!("{:.2}%", it * 100.0));
        let (error, random) = (percent(figure.error), percent(figure.random_error));
        writeln!(out, "{name} misses: the regions are {error} off, and random slices {random}")?;
    }
    writeln!(out, "report: {}", escape(dir.join(REPORT).display().to_string()))
}
