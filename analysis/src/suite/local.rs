//! Runs a suite's members as processes of this machine.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use rayon::prelude::*;

use super::error::SuiteError;
use super::member::{Fault, Member, Progress};
use crate::pinpoints::Step;
use crate::summary::{Status, Summary};

/// How much of its messages a member keeps when the disk is full.
const KEPT_LOG_BYTES: u64 = 64 << 10;
/// The status of a `pinball pinpoints` that could not even write its summary.
const UNUSABLE_DIRECTORY: i32 = 2;

/// Returns each member's fault, if it has one.
pub fn run(
    members: &[Member],
    until: Step,
    jobs: usize,
    notify: &(dyn Fn(&Member, Progress) + Sync),
) -> Result<Vec<Option<Fault>>, SuiteError> {
    let run = |member: &Member, keeps_log| {
        notify(member, Progress::Started);
        let fault = run_one(member, until, keeps_log);
        if may_lack_room(member, fault.as_ref()) {
            // The program's own output may be what has filled the disk. If not, nothing is lost.
            let _ = shorten_log(member);
        }
        notify(member, Progress::Ended);
        fault
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(jobs.min(members.len())).build()?;
    let mut faults: Vec<_> =
        pool.install(|| members.par_iter().with_max_len(1).map(|it| run(it, false)).collect());
    // The member that filled the disk has freed it again, but others may have failed meanwhile.
    for (member, fault) in members.iter().zip(&mut faults) {
        if pool.current_num_threads() > 1 && may_lack_room(member, fault.as_ref()) {
            notify(member, Progress::Retried);
            let phases = Summary::read(&member.dir).unwrap_or_default().phases;
            *fault = run(member, phases.first().is_some_and(|log| log.status == Status::Passed));
        }
    }
    Ok(faults)
}

fn run_one(member: &Member, until: Step, keeps_log: bool) -> Option<Fault> {
    let words = member.words(until, keeps_log);
    let status = member.open_log().and_then(|log| {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()
    });
    match status {
        Ok(status) => (!status.success()).then_some(Fault::Status(status)),
        Err(error) => Some(Fault::CannotStart(error)),
    }
}

fn may_lack_room(member: &Member, fault: Option<&Fault>) -> bool {
    let says_so =
        || Summary::read(&member.dir).is_ok_and(|it| it.failure().is_some_and(|it| it.disk_full));
    matches!(fault, Some(Fault::Status(status)) if status.code() == Some(UNUSABLE_DIRECTORY) || says_so())
}

fn shorten_log(member: &Member) -> io::Result<()> {
    let mut log = member.open_log()?;
    let Some(start) = log.metadata()?.len().checked_sub(KEPT_LOG_BYTES) else { return Ok(()) };
    let mut end = vec![0; KEPT_LOG_BYTES as usize];
    log.read_exact_at(&mut end, start)?;
    log.set_len(0)?;
    log.write_all(&end)
}
