//! Many workloads, or Slurm: each runs as a `pinball pinpoints` of its own.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use pinball_analysis::pinplay::cfg::Config;
use pinball_analysis::pinpoints::slurm::{self, Workload};
use pinball_analysis::pinpoints::{Step, in_parallel};
use pinball_analysis::summary::Summary;
use pinball_format::text::escape;
use serde::Serialize;

use super::{Args, Executor};
use crate::failure::{BAD_PINBALL, Failure};
use crate::output::json_line;

#[derive(Serialize)]
struct Line<'a> {
    /// Relative to the suite's directory.
    path: &'a str,
    failure: Option<&'a str>,
    #[serde(flatten)]
    summary: &'a Summary,
}

pub fn run(args: &Args, configs: &[Config]) -> Result<ExitCode, Failure> {
    let workloads = plan(args, configs)?;
    for note in configs.iter().flat_map(|config| &config.notes) {
        eprintln!("pinball: warning: {}", escape(note));
    }
    let faults = match args.executor {
        Executor::Local => in_parallel(&workloads, args.jobs(), |it| run_here(it, args.until)),
        Executor::Slurm => run_on_slurm(args, &workloads).map_err(Failure::usage)?,
    };
    for (workload, fault) in workloads.iter().zip(&faults) {
        report(args, workload, fault.as_deref())?;
    }
    Ok(ExitCode::from(if faults.iter().any(Option::is_some) { BAD_PINBALL } else { 0 }))
}

fn directory(args: &Args, name: &str) -> PathBuf {
    if args.cfg.len() > 1 { args.output.join(name) } else { args.output.clone() }
}

fn plan(args: &Args, configs: &[Config]) -> Result<Vec<Workload>, Failure> {
    let mut sources: Vec<(&str, Vec<OsString>)> = Vec::new();
    let mut names = BTreeSet::new();
    for (file, Config { name, .. }) in args.cfg.iter().zip(configs) {
        if !names.insert(name) {
            let file = file.display();
            return Err(Failure::usage(format!(
                "{file} is the second file for {name}; change its program_name or input_name"
            )));
        }
        sources.push((name, vec![joined("--cfg", file)]));
    }
    match &args.from {
        Some(from) => sources.push(("pinpoints", vec![joined("--from", from)])),
        None if configs.is_empty() => {
            sources.push(("pinpoints", [&["--".into()], &args.command[..]].concat()));
        }
        None => {}
    }
    let unusable = |path: &Path, error| {
        Failure::usage(format!("cannot use {}: {error}; choose another with -o", path.display()))
    };
    let program =
        std::env::current_exe().map_err(|error| unusable("/proc/self/exe".as_ref(), error))?;
    let workload = |(name, source): (&str, Vec<OsString>)| {
        let dir = directory(args, name);
        fs::create_dir_all(&dir).map_err(|error| unusable(&dir, error))?;
        let mut command =
            vec![program.clone().into(), "pinpoints".into(), joined("--output", &dir)];
        command.extend(shared_options(args));
        Ok(Workload { name: name.into(), command, source, log: dir.join("pinpoints.log") })
    };
    sources.into_iter().map(workload).collect()
}

/// With `=`, a value may begin with a dash.
fn joined(flag: &str, value: &Path) -> OsString {
    [flag.as_ref(), value.as_os_str()].join("=".as_ref())
}

fn shared_options(args: &Args) -> impl Iterator<Item = OsString> {
    let options = [
        args.slice_size.map(|it| format!("--slice-size={it}")),
        args.warmup.map(|it| format!("--warmup={it}")),
        args.max_k.map(|it| format!("--max-k={it}")),
        args.seed.map(|it| format!("--seed={it}")),
        args.cpu.as_ref().map(|it| format!("--cpu={it}")),
        args.process.map(|it| format!("--process={it}")),
        args.trace.as_ref().map(|it| format!("--trace={it}")),
        args.check.then(|| "--check".into()),
        Some("--jobs=1".into()),
    ];
    options.into_iter().flatten().map(Into::into)
}

fn run_here(workload: &Workload, until: Option<Step>) -> Option<String> {
    eprintln!("{}: started", escape(&workload.name));
    let words = workload.words(until.unwrap_or(Step::Check));
    let status = File::options().create(true).append(true).open(&workload.log).and_then(|log| {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()
    });
    eprintln!("{}: ended", escape(&workload.name));
    match status {
        Ok(status) => (!status.success()).then(|| format!("it ended with {status}")),
        Err(error) => Some(format!("it could not start: {error}")),
    }
}

fn run_on_slurm(args: &Args, workloads: &[Workload]) -> Result<Vec<Option<String>>, String> {
    let until = args.until.unwrap_or(Step::Check);
    let jobs = slurm::submit(workloads, until, args.jobs.map(usize::from))?;
    for (workload, own) in workloads.iter().zip(&jobs) {
        let ids = Vec::from_iter(own.iter().map(|job| job.id.to_string()));
        eprintln!("{}: Slurm jobs {}", escape(&workload.name), ids.join(" "));
    }
    slurm::wait(&jobs)
}

fn report(args: &Args, workload: &Workload, fault: Option<&str>) -> io::Result<()> {
    let summary = Summary::read(&directory(args, &workload.name)).unwrap_or_default();
    let name = escape(&workload.name);
    if let Some(fault) = fault {
        let phase = summary.failure().map(|phase| {
            format!(" in the phase {}: {}", phase.name, phase.reason.as_deref().unwrap_or(""))
        });
        let phase = phase.unwrap_or("; run the same command again to resume".into());
        let line = format!("{fault}{phase} (its messages are in {})", workload.log.display());
        eprintln!("pinball: {name}: {}", escape(line));
    }
    if args.json {
        let path = if args.cfg.len() > 1 { &workload.name } else { "." };
        json_line(&mut io::stdout(), &Line { path, failure: fault, summary: &summary })
    } else if fault.is_some() {
        writeln!(io::stdout(), "{name}: failed")
    } else {
        writeln!(io::stdout(), "{name}: passed, regions: {}", summary.regions.len())
    }
}
