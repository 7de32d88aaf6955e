//! `pinball pinpoints`

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, ValueEnum};
use indicatif::ProgressBar;
use pinball_analysis::bbv::DEFAULT_SLICE_SIZE;
use pinball_analysis::pinplay::cfg::{self, Config};
use pinball_analysis::pinpoints::{self, Command, Observer, Settings, Source, Step, WHOLE};
use pinball_analysis::simpoint::{Clusters, DEFAULT_MAX_K, DEFAULT_SEED};
use pinball_analysis::subject::busy_processes;
use pinball_analysis::suite::{self, Member, Progress};
use pinball_analysis::summary::{MemberSummary, Phase, REPORT, Summary};
use pinball_analysis::trace::Format;
use pinball_capture::Level;
use pinball_format::text::escape;
use pinball_format::units::{parse_count, show_count};
use pinball_format::{OpenError, Pinball};
use pinball_replayer::ProcessChoice;

use crate::arguments::{self, DramArgs, cluster_count, positive_count};
use crate::failure::{BAD_PINBALL, Failure};
use crate::output::{json_line, say, status_line, warn};
use crate::{cleanup, notices, progress};

/// With `--all-processes`, the directory that holds the one recording.
const LOG: &str = "log";

/// Record a program, and cut the weighted regions that stand for its whole run
#[derive(clap::Args)]
#[command(group = ArgGroup::new("source").required(true), args_override_self = true)]
#[command(
    after_help = "Run again, it resumes, and redoes only the phases whose options or inputs changed.
Exit status: 0 all phases passed; 1 one failed; 2 wrong usage. The program's own status matters only if
it is 126 or 127.

Examples:
  pinball pinpoints -o h264 --trace champsim -- ./h264ref -d foreman.cfg
  pinball pinpoints -o suite --executor slurm --cfg *.cfg"
)]
pub struct Args {
    /// The directory of the results; with several --cfg files, of a directory for each
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Instructions in each slice [default: 30M]
    #[arg(long, value_name = "COUNT", value_parser = positive_count)]
    slice_size: Option<u64>,
    /// Instructions to keep before each region [default: what it is measured to need]
    #[arg(long, value_name = "COUNT", value_parser = parse_count)]
    warmup: Option<u64>,
    /// The most regions to pick [default: 20]
    #[arg(long, value_name = "K", value_parser = cluster_count())]
    max_k: Option<usize>,
    /// The same seed gives the same regions
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Show the program only the features of x86-64-v2, x86-64-v3, x86-64-v4, or a chip such as haswell
    #[arg(long, value_name = "LEVEL", conflicts_with = "from", value_parser = arguments::level)]
    cpu: Option<Level>,
    /// Record again, and replace a finished log, even that of another command
    #[arg(long)]
    force: bool,
    /// Resume from the finished log, even if the program or its input has changed since
    #[arg(long)]
    keep_log: bool,
    /// The process to cut from [default: the one with the most instructions]
    #[arg(long, value_name = "N|NAME|failed")]
    process: Option<ProcessChoice>,
    /// Give each busy process, such as each rank of an MPI job, its own regions in DIR/process-N
    #[arg(long, conflicts_with_all = ["process", "cfg"])]
    all_processes: bool,
    /// How the run is divided into slices
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    method: Method,
    /// Write a trace of each region with its warm-up
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    trace: Option<TraceFormat>,
    #[command(flatten)]
    dram: DramArgs,
    /// Measure the regions' error against the whole run, on a cache and a branch predictor, and fail if it is over 10%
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

#[derive(Clone, Copy, Default, ValueEnum)]
enum Method {
    /// By instructions
    #[default]
    Simpoint,
    /// For threads: by work without spinning, at loop entries
    Looppoint,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TraceFormat {
    Champsim,
    Drmemtrace,
    Sift,
    Dram,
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
    args.dram.require(args.trace == Some(TraceFormat::Dram))?;
    let mut configs = cfg::read_all(&args.cfg)?;
    cleanup::on_signals();
    if args.all_processes {
        return run_all_processes(args);
    }
    let is_suite = match &configs[..] {
        [] => false,
        [only] => suite::is_suite_for(&args.output, &only.name),
        _ => true,
    };
    if is_suite || args.executor == Executor::Slurm {
        configs.iter().flat_map(|config| &config.notes).for_each(warn);
        return run_suite(&args, &args.members(&configs, is_suite)?, is_suite);
    }
    let (settings, capturer) = (args.settings(configs.pop()), notices::capturer(args.json));
    let summary = pinpoints::run(&args.output, &settings, capturer, &Terminal::default());
    let summary = summary.map_err(Failure::usage)?;
    if args.json {
        json_line(&mut io::stdout(), &summary)?;
    } else {
        show(&args.output, &summary)?;
    }
    Ok(ExitCode::from(if summary.failure().is_some() { BAD_PINBALL } else { 0 }))
}

/// Records once, and then runs a suite with a member for each process.
fn run_all_processes(mut args: Args) -> Result<ExitCode, Failure> {
    let whole = args.from.clone().unwrap_or(args.output.join(LOG).join(WHOLE));
    if args.from.is_none() {
        let settings = Settings { until: Some(Step::Log), ..args.settings(None) };
        let (dir, capturer) = (args.output.join(LOG), notices::capturer(args.json));
        let summary = pinpoints::run(&dir, &settings, capturer, &Terminal::default());
        if summary.map_err(Failure::usage)?.failure().is_some() {
            return Ok(ExitCode::from(BAD_PINBALL));
        }
    }
    let slice_size = args.slice_size.unwrap_or(DEFAULT_SLICE_SIZE);
    let processes = busy_processes(Pinball::open(&whole)?.manifest(), slice_size);
    (args.from, args.cpu, args.force, args.keep_log) = (Some(whole), None, false, false);
    let member = |process| {
        args.process = Some(ProcessChoice::Number(process));
        let name = format!("process-{process}");
        Ok(Member { dir: args.output.join(&name), name, ..args.members(&[], true)?.remove(0) })
    };
    let members: Result<Vec<_>, Failure> = processes.into_iter().map(member).collect();
    run_suite(&args, &members?, true)
}

/// Without `is_suite`, there is one workload, whose results go in the directory itself.
fn run_suite(args: &Args, members: &[Member], is_suite: bool) -> Result<ExitCode, Failure> {
    let executor = match args.executor {
        Executor::Local => suite::Executor::Local(args.jobs()),
        Executor::Slurm => suite::Executor::Slurm(args.jobs.map(usize::from)),
    };
    let (dir, until) = (is_suite.then_some(&*args.output), args.until.unwrap_or(Step::Check));
    let summaries = suite::run(dir, members, executor, until, &show_progress);
    let (summaries, mut out) = (summaries.map_err(Failure::usage)?, io::stdout());
    for (member, summary) in members.iter().zip(&summaries) {
        if let Some(failure) = &summary.failure {
            say(format!(
                "{}: {failure} (its messages are in {})",
                member.name,
                member.log().display()
            ));
        }
        match (args.json, is_suite) {
            (true, true) => json_line(&mut out, summary)?,
            (true, false) => {
                json_line(&mut out, &MemberSummary { path: ".".into(), ..summary.clone() })?
            }
            (false, _) => writeln!(out, "{}", escape(describe(summary)))?,
        }
    }
    if !args.json {
        show_report(&mut out, &args.output)?;
    }
    Ok(ExitCode::from(if summaries.iter().any(|it| it.failure.is_some()) {
        BAD_PINBALL
    } else {
        0
    }))
}

impl Args {
    /// The command line wins over the file.
    fn settings(&self, config: Option<Config>) -> Settings {
        let (level, force, keep_log) = (self.cpu.unwrap_or_default(), self.force, self.keep_log);
        let words = config.as_ref().map_or_else(|| self.command.clone(), Config::words);
        let command = Source::Command(Command { words, level, force, keep_log });
        let source = self.from.clone().map_or(command, Source::Pinball);
        let config = config.unwrap_or_default();
        let clusters = self.max_k.map(Clusters::AtMost).or(config.clusters);
        Settings {
            source,
            process: self.process.clone(),
            method: match self.method {
                Method::Simpoint => pinpoints::Method::SimPoint,
                Method::Looppoint => pinpoints::Method::LoopPoint,
            },
            slice_size: self.slice_size.or(config.slice_size).unwrap_or(DEFAULT_SLICE_SIZE),
            warmup: self.warmup.or(config.warmup),
            clusters: clusters.unwrap_or(Clusters::AtMost(DEFAULT_MAX_K)),
            coverage: config.coverage.unwrap_or(1.0),
            seed: self.seed.or(config.seed).unwrap_or(DEFAULT_SEED),
            trace: self.trace.map(|format| match format {
                TraceFormat::Champsim => Format::Champsim,
                TraceFormat::Drmemtrace => Format::Drmemtrace,
                TraceFormat::Sift => Format::Sift { zlib: true },
                TraceFormat::Dram => Format::Dram(self.dram.settings()),
            }),
            check: self.check,
            jobs: self.jobs(),
            until: self.until,
            notes: config.notes,
        }
    }

    /// Each is this command again, for one workload and with one job.
    fn members(&self, configs: &[Config], is_suite: bool) -> Result<Vec<Member>, Failure> {
        let program = std::env::current_exe().map_err(|error| {
            Failure::usage(format!("cannot find pinball's own file: {error}; mount /proc"))
        })?;
        let options = [
            self.slice_size.map(|it| format!("--slice-size={it}")),
            self.warmup.map(|it| format!("--warmup={it}")),
            self.max_k.map(|it| format!("--max-k={it}")),
            self.seed.map(|it| format!("--seed={it}")),
            self.cpu.map(|it| format!("--cpu={}", it.name())),
            self.process.as_ref().map(|it| format!("--process={it}")),
            self.trace.map(|it| format!("--trace={}", arguments::name_of(it))),
            self.check.then(|| "--check".into()),
            self.force.then(|| "--force".into()),
            self.keep_log.then(|| "--keep-log".into()),
            Some(format!("--method={}", arguments::name_of(self.method))),
            Some("--jobs=1".into()),
        ];
        let mut command = vec![program.into(), "pinpoints".into()];
        command.extend(options.into_iter().flatten().chain(self.dram.words()).map(OsString::from));
        let member = |name: &str, source| {
            let dir = if is_suite { self.output.join(name) } else { self.output.clone() };
            Member { name: name.into(), dir, command: command.clone(), source }
        };
        // With `=`, a path may begin with a dash.
        let joined = |flag: &str, path: &Path| [flag.as_ref(), path.as_os_str()].join("=".as_ref());
        let of_config =
            |it: &Config| member(&it.name, it.files.iter().map(|it| joined("--cfg", it)).collect());
        Ok(match &self.from {
            Some(from) => vec![member("pinpoints", vec![joined("--from", from)])],
            None if configs.is_empty() => {
                vec![member("pinpoints", [&["--".into()], &self.command[..]].concat())]
            }
            None => configs.iter().map(of_config).collect(),
        })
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
    if let Some(exit) = summary.exit.filter(|exit| exit.status() != 0) {
        writeln!(out, "the program {exit}")?;
    }
    show_report(&mut out, dir)
}

fn show_report(out: &mut impl Write, dir: &Path) -> io::Result<()> {
    writeln!(out, "report: {}", escape(dir.join(REPORT).display().to_string()))
}

fn describe(MemberSummary { path, failure, summary }: &MemberSummary) -> String {
    if failure.is_some() {
        return format!("{path}: failed");
    }
    let (regions, instructions) = (summary.regions.len(), show_count(summary.instructions));
    let exit = summary.exit.filter(|exit| exit.status() != 0);
    let exit = exit.map(|exit| format!(", but the program {exit}")).unwrap_or_default();
    format!("{path}: passed, regions: {regions}, instructions: {instructions}{exit}")
}

fn show_progress(Member { name, .. }: &Member, progress: Progress) {
    status_line(match progress {
        Progress::Started => format!("{name}: started"),
        Progress::Ended => format!("{name}: ended"),
        Progress::Retried => {
            format!("{name}: the disk may have been full, so it is tried again alone")
        }
        Progress::Submitted(ids) => {
            format!(
                "{name}: Slurm jobs {}",
                Vec::from_iter(ids.iter().map(u64::to_string)).join(" ")
            )
        }
    });
}

/// Shows the phases on stderr.
#[derive(Default)]
struct Terminal(Mutex<Option<ProgressBar>>);

impl Terminal {
    fn bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Observer for Terminal {
    fn progress(&self, step: Step, done: u64, total: u64) {
        let mut bar = self.bar();
        let bar = bar.get_or_insert_with(|| progress::bar(step.name(), total));
        bar.set_length(total);
        bar.set_position(done);
    }

    fn ended(&self, Phase { name, status, reason, .. }: &Phase) {
        *self.bar() = None;
        let reason = reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
        status_line(format!("{name:15} {}{reason}", status.name()));
    }

    fn warn(&self, note: &str) {
        warn(note);
    }
}
