//! The process that an analysis works on.

use std::sync::Arc;

use pinball_format::event::Task;
use pinball_format::units::show_count;
use pinball_format::{Manifest, Process};
use pinball_replayer::{Error, Recording, Session, ThreadClock};

/// One process of a pinball.
#[derive(Clone)]
pub struct Subject {
    pub recording: Arc<Recording>,
    pub process: Process,
}

impl Subject {
    /// The process with this number, or else the one with the most instructions: under a shell or
    /// a launcher, the first process is rarely the one that the user means.
    pub fn choose(recording: Arc<Recording>, wanted: Option<u32>) -> Result<Self, Error> {
        let manifest = recording.pinball().manifest();
        let process = match wanted {
            Some(index) => manifest.process(index),
            // Of equals, this takes the oldest.
            None => manifest.processes.iter().rev().max_by_key(|it| instructions(it)),
        };
        let process = process.cloned().ok_or(Error::NoSuchProcess(wanted.unwrap_or(0)))?;
        Ok(Self { recording, process })
    }

    /// What to tell a user who did not name a process. `None` if there is only one.
    pub fn explain_default(&self) -> Option<String> {
        let processes = self.recording.pinball().manifest().processes.len();
        (processes > 1).then(|| {
            format!(
                "of {processes} processes, process {} ({:.80}) is taken, since it has the most \
                 instructions, {}; choose another with --process",
                self.index(),
                self.process.command.join(" "),
                show_count(self.instructions())
            )
        })
    }

    pub fn index(&self) -> u32 {
        self.process.index
    }

    /// Those that the pinball holds of it.
    pub fn instructions(&self) -> u64 {
        instructions(&self.process)
    }

    /// A replay that stands at its first count.
    pub fn open(&self) -> Result<Session, Error> {
        Session::open(&self.recording, self.index())
    }

    pub fn clock(&self, thread: u32) -> Result<ThreadClock, Error> {
        ThreadClock::new(&self.recording, Task { process: self.index(), thread })
    }

    /// Whether a thread runs any instruction. A region keeps its source's numbers, so some are missing.
    pub fn has_thread(&self, thread: u32) -> Result<bool, Error> {
        Ok(self.clock(thread)?.count_at(1)?.is_some())
    }
}

/// The processes that do a job's work: those with a hundredth of the busiest one's instructions,
/// and at least `fewest` unless it is the busiest.
pub fn busy_processes(manifest: &Manifest, fewest: u64) -> Vec<u32> {
    let most = manifest.processes.iter().map(instructions).max().unwrap_or(0);
    let least = (most / 100).max(fewest).min(most);
    manifest.processes.iter().filter(|it| instructions(it) >= least).map(|it| it.index).collect()
}

fn instructions(process: &Process) -> u64 {
    process.instructions.saturating_sub(process.first_count)
}
