//! Many workloads at once, here or on Slurm.
//!
//! Each *member* is a `pinball pinpoints` process with a directory of its own, so that one that
//! fails, is killed or fills the disk takes no other with it. The suite's summary also keeps the
//! members of earlier runs, so one can be tried again alone.

mod error;
mod local;
mod member;
mod slurm;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use pinball_files::{Limits, create_private_dir, read_text, write_file};

pub use self::error::SuiteError;
use self::member::Fault;
pub use self::member::{Member, Progress};
use crate::pages;
use crate::pinpoints::{RESUME, Step};
use crate::summary::{MemberSummary, REPORT};

pub const FILE_NAME: &str = "suite.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executor {
    /// With so many members at a time.
    Local(usize),
    /// With at most so many at a time, if there is a limit.
    Slurm(Option<usize>),
}

/// Whether `dir` is the directory of a suite that has, or could get, a member of this name.
pub fn is_suite_for(dir: &Path, name: &str) -> bool {
    dir.join(FILE_NAME).exists() || dir.join(name).join(RESUME).exists()
}

/// Runs the members up to the step `until`, and returns their summaries in the same order. `dir`
/// gets the suite's summary and page; it is `None` for a single workload that is run on Slurm.
pub fn run(
    dir: Option<&Path>,
    members: &[Member],
    executor: Executor,
    until: Step,
    notify: &(dyn Fn(&Member, Progress) + Sync),
) -> Result<Vec<MemberSummary>, SuiteError> {
    if let Some(dir) = dir {
        claim(dir)?;
    }
    members.iter().try_for_each(Member::prepare)?;
    if let Some(dir) = dir {
        // This is what stays if the suite is killed.
        publish(dir, members.iter().map(|member| member.summary(Some(&Fault::Unfinished))))?;
    }
    let faults = match executor {
        Executor::Local(jobs) => local::run(members, until, jobs, notify)?,
        Executor::Slurm(at_once) => slurm::run(members, until, at_once, notify)?,
    };
    let summaries = members.iter().zip(faults).map(|(it, fault)| it.summary(fault.as_ref()));
    let summaries = Vec::from_iter(summaries);
    if let Some(dir) = dir {
        publish(dir, summaries.iter().cloned())?;
    }
    Ok(summaries)
}

fn claim(dir: &Path) -> Result<(), SuiteError> {
    create_private_dir(dir)?;
    if dir.join(RESUME).exists() {
        return Err(SuiteError::HoldsOneWorkload(dir.into()));
    } else if dir.join(REPORT).exists() && !dir.join(FILE_NAME).exists() {
        return Err(SuiteError::ForeignFile(dir.join(REPORT)));
    }
    Ok(())
}

fn publish(dir: &Path, latest: impl Iterator<Item = MemberSummary>) -> Result<(), SuiteError> {
    let file = dir.join(FILE_NAME);
    let earlier: Vec<MemberSummary> = match file.exists() {
        true => serde_json::from_str(&read_text(&file, Limits::SMALL)?)
            .map_err(|_| SuiteError::ForeignFile(file.clone()))?,
        false => Vec::new(),
    };
    let earlier = earlier.into_iter().filter(|member| dir.join(&member.path).exists());
    let by_name = BTreeMap::from_iter(earlier.chain(latest).map(|it| (it.path.clone(), it)));
    let all = Vec::from_iter(by_name.into_values());
    write_file(&file, |out| {
        serde_json::to_writer_pretty(&mut *out, &all)?;
        writeln!(out)
    })?;
    Ok(write_file(&dir.join(REPORT), |out| pages::suite::write(out, &all))?)
}
