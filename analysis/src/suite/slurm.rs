//! Runs a suite's members as chains of Slurm jobs, each job waiting for the one before it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use super::error::SuiteError;
use super::member::{Fault, Member, Progress};
use crate::pinpoints::Step;

/// The last step of each of a member's jobs.
const STAGES: [Step; 3] = [Step::Verify, Step::Cluster, Step::Check];
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
const MOST_FAILED_POLLS: u32 = 10;
/// Slurm forgets a job some minutes after its end, and we may have been stopped for longer.
const FORGOTTEN: &str = "one that failed, and that Slurm has forgotten";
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

#[derive(Clone, Copy)]
struct Job {
    id: u64,
    until: Step,
}

/// Returns each member's fault, if it has one. At most `at_once` members run together.
pub fn run(
    members: &[Member],
    until: Step,
    at_once: Option<usize>,
    notify: &dyn Fn(&Member, Progress),
) -> Result<Vec<Option<Fault>>, SuiteError> {
    let jobs = submit(members, until, at_once)?;
    for (member, own) in members.iter().zip(&jobs) {
        notify(member, Progress::Submitted(own.iter().map(|job| job.id).collect()));
    }
    wait(members, &jobs)
}

fn submit(
    members: &[Member],
    until: Step,
    at_once: Option<usize>,
) -> Result<Vec<Vec<Job>>, SuiteError> {
    let mut all: Vec<Vec<Job>> = Vec::new();
    for (index, member) in members.iter().enumerate() {
        let ahead = at_once.and_then(|at_once| all[index.checked_sub(at_once)?].last());
        let mut dependency = ahead.map(|job| format!("afterany:{}", job.id));
        all.push(Vec::new());
        for until in STAGES.into_iter().filter(|&stage| stage < until).chain([until]) {
            // Without the cancelling, half a suite would run on with nobody waiting for it.
            let id = sbatch(member, until, dependency).inspect_err(|_| cancel(&all))?;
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

fn sbatch(member: &Member, until: Step, dependency: Option<String>) -> Result<u64, SuiteError> {
    let mut script = b"#!/bin/sh\n".to_vec();
    // A later job may run on another node, whose system files would make the log seem stale.
    for word in &member.words(until, until > STAGES[0]) {
        script.push(b' ');
        script.extend(quoted(word)?);
    }
    // Slurm's own --output would expand a % in the name.
    script.extend(b" >>");
    script.extend(quoted(member.log().as_os_str())?);
    let mark = member.success_mark(until);
    // There is none unless an earlier suite was interrupted.
    let _ = fs::remove_file(&mark);
    script.extend(b" 2>&1 && : >");
    script.extend(quoted(mark.as_os_str())?);
    script.push(b'\n');
    let mut command = Command::new("sbatch");
    command.args(["--parsable", "--kill-on-invalid-dep=yes", "--output=/dev/null"]);
    command.arg(format!("--job-name={}:{}", member.name, until.name()));
    command.args(dependency.map(|dependency| format!("--dependency={dependency}")));
    let answer = call(&mut command, &script)?;
    let id = answer.trim().split(';').next().and_then(|id| id.parse().ok());
    id.ok_or(SuiteError::NoJobId(answer))
}

fn quoted(word: &OsStr) -> Result<Vec<u8>, SuiteError> {
    let quoted = shlex::bytes::try_quote(word.as_encoded_bytes());
    Ok(quoted.map_err(|_| SuiteError::Unquotable(word.into()))?.into())
}

fn call(command: &mut Command, input: &[u8]) -> Result<String, SuiteError> {
    let name = command.get_program().display().to_string();
    let started =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let output = started.and_then(|mut child| {
        // If it does not read, its status says why.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
        child.wait_with_output()
    });
    let output = output.map_err(|error| SuiteError::CannotRun(name.clone(), error))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ");
        return Err(SuiteError::Refused { program: name, said });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Waits for all jobs. For each member, says which job did not complete, if any.
fn wait(members: &[Member], jobs: &[Vec<Job>]) -> Result<Vec<Option<Fault>>, SuiteError> {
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
    let fault = |member: &Member, &Job { id, until }: &Job| {
        let (state, was_marked): (&String, _) =
            (&ended[&id], fs::remove_file(member.success_mark(until)).is_ok());
        let has_passed = state == ENDED[0] || state == FORGOTTEN && was_marked;
        (!has_passed).then(|| Fault::Job { id, until, state: state.clone() })
    };
    let first_fault =
        |(member, own): (&Member, &Vec<Job>)| own.iter().find_map(|job| fault(member, job));
    Ok(members.iter().zip(jobs).map(first_fault).collect())
}

fn ends_of(ids: &[u64]) -> Result<Vec<(u64, String)>, SuiteError> {
    // Without `--all`, a job in a hidden partition is left out. The variables would leave out more.
    let mut squeue = Command::new("squeue");
    squeue.args(["--me", "--all", "--noheader", "--states=all", "--format=%A %T"]);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_"))
    {
        squeue.env_remove(name);
    }
    let listing = call(&mut squeue, b"")?;
    let states =
        BTreeMap::from_iter(listing.lines().filter_map(|line| line.trim().split_once(' ')));
    let end = |&id: &u64| match states.get(id.to_string().as_str()) {
        Some(&state) => ENDED.contains(&state).then(|| (id, state.into())),
        None => Some((id, FORGOTTEN.into())),
    };
    Ok(ids.iter().filter_map(end).collect())
}
