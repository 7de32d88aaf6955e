//! A process of a pinball, as users name it: by its number, its program, or as the one that failed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::iter::successors;
use std::str::FromStr;

use pinball_format::event::Ending;
use pinball_format::{Exit, Manifest, Process};

/// The signals that a program's own fault raises: those that dump core.
const CRASHES: [u8; 7] = [4, 5, 6, 7, 8, 11, 31];
const SIGPIPE: u8 = 13;
/// The highest [`severity`].
const CRASH: u8 = 4;
const MOST_LISTED: usize = 10;

/// The value of `--process`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProcessChoice {
    /// As `pinball info` lists it.
    Number(u32),
    /// `failed`: the process at which a failure began.
    Failed,
    /// The name or the path of its last program.
    Name(String),
}

/// Why a [`ProcessChoice`] gives no process.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChoiceError {
    /// Every process succeeded.
    #[error("no process of this pinball failed; `pinball info` lists them")]
    NoneFailed,
    /// No process has the name.
    #[error("no process of this pinball runs {0}; `pinball info` lists them")]
    NoneNamed(String),
    /// Several processes fit.
    #[error("{count} processes fit, among them {first:?}; give --process one of their numbers")]
    Several {
        /// How many.
        count: usize,
        /// The first of them.
        first: Vec<u32>,
    },
}

impl FromStr for ProcessChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.trim() {
            "failed" => Self::Failed,
            other => other.parse().map_or_else(|_| Self::Name(other.into()), Self::Number),
        })
    }
}

impl fmt::Display for ProcessChoice {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(out),
            Self::Failed => "failed".fmt(out),
            Self::Name(name) => name.fmt(out),
        }
    }
}

impl ProcessChoice {
    /// The process's number. One that was given as a number is not checked here.
    pub fn resolve(&self, manifest: &Manifest) -> Result<u32, ChoiceError> {
        let (fitting, none) = match self {
            Self::Number(number) => return Ok(*number),
            Self::Failed => (Vec::from_iter(failed(manifest)), ChoiceError::NoneFailed),
            Self::Name(name) => (named(manifest, name), ChoiceError::NoneNamed(name.clone())),
        };
        match fitting[..] {
            [] => Err(none),
            [only] => Ok(only),
            _ => {
                let first = fitting.iter().copied().take(MOST_LISTED).collect();
                Err(ChoiceError::Several { count: fitting.len(), first })
            }
        }
    }
}

/// A crash says more than another signal, and that more than a status. A broken pipe is routine.
fn severity(process: &Process) -> u8 {
    match process.ending {
        Some(Ending::Signal(number)) if CRASHES.contains(&number) => CRASH,
        Some(Ending::Signal(SIGPIPE)) => 1,
        Some(Ending::Signal(_)) => 3,
        Some(Ending::Code(1..)) => 2,
        _ => 0,
    }
}

/// The first process that crashed; else the youngest that a timeout killed; else the origin of the first
/// process's failure; else the first of the worst failures.
fn failed(manifest: &Manifest) -> Option<u32> {
    let worst = manifest.processes.iter().map(severity).max().unwrap_or(0);
    if let (..CRASH, Some([.., youngest])) = (worst, manifest.timed_out()) {
        return Some(*youngest);
    }
    let failures = || manifest.processes.iter().filter(|it| severity(it) > 0);
    let mut children = HashMap::<_, Vec<_>>::new();
    failures().for_each(|it| children.entry(it.parent).or_default().push(it));
    let first = children.get(&None).filter(|_| worst < CRASH).map(|roots| roots[0]);
    let start = first.or_else(|| failures().find(|it| severity(it) == worst))?;
    // Taking each list out ends the walk even if a damaged manifest has a circle.
    let causes = successors(Some(start), |it| cause(it, &children.remove(&Some(it.index))?));
    causes.last().map(|it| it.index)
}

/// Which of its failed children a process has failed for, if any. A shell ends with the status of its
/// last command, and got over the earlier failures. `make` has a status of its own.
fn cause<'a>(parent: &Process, children: &[&'a Process]) -> Option<&'a Process> {
    let status = |it: &Process| it.exit().map(Exit::status);
    let serious = || children.iter().copied().filter(|it| severity(it) >= severity(parent));
    let last_alike = serious().rfind(|it| status(it) == status(parent));
    last_alike.or_else(|| serious().min_by_key(|it| Reverse(severity(it))))
}

/// The processes that run `name`, without their forked copies.
fn named(manifest: &Manifest, name: &str) -> Vec<u32> {
    let runs_it = |it: &&Process| {
        it.command.first().is_some_and(|path| path == name || path.rsplit('/').next() == Some(name))
    };
    let parent_of = |it: &Process| manifest.process(it.parent?);
    let is_copy = |it: &Process| parent_of(it).is_some_and(|parent| parent.command == it.command);
    manifest.processes.iter().filter(runs_it).filter(|it| !is_copy(it)).map(|it| it.index).collect()
}
