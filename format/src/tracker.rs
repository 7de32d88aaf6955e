//! Follows a stream's events to know which task is current, and how far each process has come.

use alloc::collections::BTreeMap;

use crate::event::{Event, Kind, Task};

/// The current task of a stream, and the counts of its processes. It checks nothing.
#[derive(Clone, Debug, Default)]
pub struct Tracker {
    task: Task,
    count: u64,
    /// The counts of the processes that are not current.
    parked: BTreeMap<u32, u64>,
}

impl Tracker {
    /// For a reader that begins where only one process has tasks in the stream.
    pub fn at(task: Task, count: u64) -> Self {
        Self { task, count, parked: BTreeMap::new() }
    }

    /// The task that the next event applies to.
    #[inline]
    pub fn task(&self) -> Task {
        self.task
    }

    /// The count of the current task's process.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The count of a process, if it has been in this stream.
    pub fn count_of(&self, process: u32) -> Option<u64> {
        if process == self.task.process {
            return Some(self.count);
        }
        self.parked.get(&process).copied()
    }

    /// Takes in a whole event: [`Self::run`], then [`Self::apply`].
    #[inline]
    pub fn follow(&mut self, event: &Event) {
        self.run(event.ran);
        self.apply(&event.kind);
    }

    /// The current task has run this many instructions by itself.
    #[inline]
    pub fn run(&mut self, instructions: u64) {
        self.count = self.count.saturating_add(instructions);
    }

    /// Takes in what an event does, once its `ran` is counted.
    #[inline]
    pub fn apply(&mut self, kind: &Kind) {
        match *kind {
            Kind::Start(start) => *self = Self::at(start.task, start.count),
            Kind::Birth { task, count, .. } if task.process != self.task.process => {
                self.parked.entry(task.process).or_insert(count);
            }
            Kind::Switch(task) | Kind::UncheckedSwitch(task) => {
                if task.process != self.task.process {
                    self.parked.insert(self.task.process, self.count);
                    self.count = self.parked.remove(&task.process).unwrap_or(0);
                }
                self.task = task;
            }
            _ => self.run(u64::from(kind.completes_instruction())),
        }
    }
}
