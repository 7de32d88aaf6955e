//! A process of a pinball, as users name it: by its number, its program, or as the one that failed.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use pinball_format::event::Ending;
use pinball_format::{Manifest, Process};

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

/// The first process that crashed; else the youngest that a timeout killed; else the first of the worst
/// failures, where one that reached the first process comes before one that a parent got over.
fn failed(manifest: &Manifest) -> Option<u32> {
    let has_crashed = manifest.processes.iter().any(|it| severity(it) == CRASH);
    if let (false, Some([.., youngest])) = (has_crashed, manifest.timed_out()) {
        return Some(*youngest);
    }
    // Parents are listed before their children.
    let mut passed_on = HashSet::new();
    for process in manifest.processes.iter().filter(|it| severity(it) > 0) {
        if process.parent.is_none_or(|parent| passed_on.contains(&parent)) {
            passed_on.insert(process.index);
        }
    }
    let rank = |it: &Process| (severity(it) == CRASH, passed_on.contains(&it.index), severity(it));
    let worst = manifest.processes.iter().filter(|it| severity(it) > 0).map(rank).max()?;
    let all = || manifest.processes.iter().filter(move |it| rank(it) == worst);
    // A parent that ends as its child did has only passed the failure on.
    let parents = HashSet::<u32>::from_iter(all().filter_map(|it| it.parent));
    all().map(|it| it.index).find(|index| !parents.contains(index))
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
