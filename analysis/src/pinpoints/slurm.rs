//! Runs the steps of many workloads as Slurm jobs, each waiting for the one before it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use super::{Step, Why};

/// The last step of each of a workload's jobs.
const STAGES: [Step; 3] = [Step::Verify, Step::Cluster, Step::Check];
/// Slurm forgets a job five minutes after its end.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
const MOST_FAILED_POLLS: u32 = 10;
const ENDED: [&str; 9] = [
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
];

/// One workload of a suite.
pub struct Workload {
    pub name: String,
    /// The `pinball pinpoints` that does it, and the last words, which say what to start from.
    pub command: Vec<OsString>,
    pub source: Vec<OsString>,
    /// Where its messages and its program's output go.
    pub log: PathBuf,
}

impl Workload {
    pub fn words(&self, until: Step) -> Vec<OsString> {
        [&self.command[..], &[format!("--until={}", until.name()).into()], &self.source].concat()
    }
}

#[derive(Clone, Copy)]
pub struct Job {
    pub id: u64,
    pub until: Step,
}

/// The jobs of each workload, of which at most `at_once` run together.
pub fn submit(
    workloads: &[Workload],
    until: Step,
    at_once: Option<usize>,
) -> Result<Vec<Vec<Job>>, Why> {
    let mut all: Vec<Vec<Job>> = Vec::new();
    for (index, workload) in workloads.iter().enumerate() {
        let ahead = at_once.and_then(|at_once| all[index.checked_sub(at_once)?].last());
        let mut dependency = ahead.map(|job| format!("afterany:{}", job.id));
        all.push(Vec::new());
        for until in STAGES.into_iter().filter(|&stage| stage < until).chain([until]) {
            // Half a suite would run on with nobody waiting for it.
            let id = sbatch(workload, until, dependency).inspect_err(|_| cancel(&all))?;
            all[index].push(Job { id, until });
            dependency = Some(format!("afterok:{id}"));
        }
    }
    Ok(all)
}

fn cancel(jobs: &[Vec<Job>]) {
    for job in jobs.iter().flatten() {
        let _ = call(Command::new("scancel").arg(job.id.to_string()), b"");
    }
}

fn sbatch(workload: &Workload, until: Step, dependency: Option<String>) -> Result<u64, Why> {
    let mut script = b"#!/bin/sh\nexec".to_vec();
    for word in &workload.words(until) {
        script.push(b' ');
        script.extend(quoted(word)?);
    }
    // Slurm's own --output would expand a % in the name.
    script.extend(b" >>");
    script.extend(quoted(workload.log.as_os_str())?);
    script.extend(b" 2>&1\n");
    let mut command = Command::new("sbatch");
    command.args(["--parsable", "--kill-on-invalid-dep=yes", "--output=/dev/null"]);
    command.arg(format!("--job-name={}:{}", workload.name, until.name()));
    command.args(dependency.map(|dependency| format!("--dependency={dependency}")));
    let answer = call(&mut command, &script)?;
    let id = answer.trim().split(';').next().and_then(|id| id.parse().ok());
    id.ok_or_else(|| format!("sbatch answered '{answer:.80}', not a job id; use --executor local"))
}

fn quoted(word: &OsStr) -> Result<Vec<u8>, Why> {
    let quoted = shlex::bytes::try_quote(word.as_encoded_bytes());
    Ok(quoted.map_err(|error| format!("{}: {error}; rename it", word.display()))?.into())
}

fn call(command: &mut Command, input: &[u8]) -> Result<String, Why> {
    let name = command.get_program().display().to_string();
    let started =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let output = started.and_then(|mut child| {
        // If it does not read, its status says why.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
        child.wait_with_output()
    });
    let remedy = "run this where Slurm's commands work, or use --executor local";
    let output = output.map_err(|error| format!("cannot run {name}: {error}; {remedy}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{name} failed: {}; {remedy}", said.trim().replace('\n', " ")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Waits for all jobs. For each workload, says which job did not complete, if any.
pub fn wait(jobs: &[Vec<Job>]) -> Result<Vec<Option<Why>>, Why> {
    let mut ended = BTreeMap::new();
    let (mut pause, mut failed_polls) = (Duration::from_millis(500), 0);
    loop {
        let open = jobs.iter().flatten().map(|job| job.id).filter(|id| !ended.contains_key(id));
        let open = Vec::from_iter(open);
        if open.is_empty() {
            break;
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause.mul_f32(1.1));
        match ends_of(&open) {
            Ok(ends) => (_, failed_polls) = (ended.extend(ends), 0),
            Err(_) if failed_polls < MOST_FAILED_POLLS => failed_polls += 1,
            Err(why) => return Err(why),
        }
    }
    let fault = |job: &Job| {
        let (id, state, until) = (job.id, &ended[&job.id], job.until.name());
        (state != ENDED[0]).then(|| format!("Slurm job {id}, up to {until}, ended as {state}"))
    };
    Ok(jobs.iter().map(|own| own.iter().find_map(fault)).collect())
}

fn ends_of(ids: &[u64]) -> Result<Vec<(u64, String)>, Why> {
    let listing = call(
        Command::new("squeue").args(["--me", "--noheader", "--states=all", "--format=%A %T"]),
        b"",
    )?;
    let states =
        BTreeMap::from_iter(listing.lines().filter_map(|line| line.trim().split_once(' ')));
    let end = |&id: &u64| match states.get(id.to_string().as_str()) {
        Some(&state) => ENDED.contains(&state).then(|| (id, state.into())),
        None => Some((id, "one that Slurm has forgotten".into())),
    };
    Ok(ids.iter().filter_map(end).collect())
}
