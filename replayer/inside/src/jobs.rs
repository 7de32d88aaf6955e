//! The stretches of a parallel recording that run ahead of their commits.
//!
//! A stretch conflicts with nothing between its beginning and its commit, so it may run at any time in
//! between. A job does all but the end of it; the rest runs at the commit, as in any replay.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use pinball_engine::{Cpu, SavedVectors};
use pinball_format::event::{Event, Kind, Task};
use pinball_guest::Registers;
use pinball_protocol::Reply;

use crate::channel::Channel;

/// A shorter stretch is not worth a job.
const LEAST_LENGTH: u64 = 1 << 15;
/// A commit is looked for in at most this many bytes of events.
const MOST_READ_AHEAD: usize = 16 << 20;

/// The registers of a thread that is on no CPU.
pub struct Saved(Registers, Box<SavedVectors>);

impl Saved {
    pub fn of(cpu: &mut Cpu) -> Self {
        let mut saved = Self(cpu.registers, Box::new(SavedVectors::EMPTY));
        saved.update(cpu);
        saved
    }

    pub fn update(&mut self, cpu: &mut Cpu) {
        self.0 = cpu.registers;
        cpu.save_vectors(&mut self.1);
    }

    /// It may be another host thread than the last that does this.
    pub fn load(&self, cpu: &mut Cpu) {
        cpu.registers = self.0;
        cpu.restore_vectors(&self.1);
        cpu.change_host_thread();
    }
}

pub struct Job {
    pub thread: Saved,
    pub length: u64,
    pub ran: u64,
    /// The number of its commit among the events.
    due: u64,
}

impl Job {
    /// For the stretch that the CPU's thread has just begun, if that is long enough.
    pub fn new(cpu: &mut Cpu, (due, length): (u64, u64)) -> Option<Self> {
        (length >= LEAST_LENGTH).then(|| Self { thread: Saved::of(cpu), length, ran: 0, due })
    }
}

enum State {
    Ready(Job),
    Running,
    Done(Job),
}

#[derive(Default)]
pub struct Jobs(BTreeMap<Task, State>);

impl Jobs {
    pub fn add(&mut self, task: Task, job: Job) {
        self.0.insert(task, State::Ready(job));
    }

    pub fn has(&self, task: Task) -> bool {
        self.0.contains_key(&task)
    }

    pub fn is_unfinished(&self, task: Task) -> bool {
        matches!(self.0.get(&task), Some(State::Ready(_) | State::Running))
    }

    pub fn is_any_ready(&self) -> bool {
        self.0.values().any(|state| matches!(state, State::Ready(_)))
    }

    pub fn is_any_running(&self) -> bool {
        self.0.values().any(|state| matches!(state, State::Running))
    }

    /// The job whose commit comes first, of those that nobody runs.
    pub fn start_next(&mut self) -> Option<(Task, Job)> {
        let due = |state: &State| if let State::Ready(job) = state { job.due } else { u64::MAX };
        let (&task, state) = self.0.iter_mut().min_by_key(|(_, state)| due(state))?;
        match core::mem::replace(state, State::Running) {
            State::Ready(job) => return Some((task, job)),
            other => *state = other,
        }
        None
    }

    pub fn finish(&mut self, task: Task, job: Job) {
        self.0.insert(task, State::Done(job));
    }

    pub fn take_finished(&mut self, task: Task) -> Option<Job> {
        if let State::Done(job) = self.0.remove(&task)? { Some(job) } else { None }
    }
}

/// How many events after `offset` the stretch of `task` is committed, and its length. It fetches more events
/// as needed. `None` if something comes first at which a run halts, or that the task itself does.
pub fn find_commit(
    task: Task,
    (events, offset): (&mut Vec<u8>, usize),
    channel: &mut Channel,
) -> Option<(u64, u64)> {
    let (mut next, mut current) = (offset, task);
    for passed in 0.. {
        if next == events.len() && next - offset < MOST_READ_AHEAD {
            events.extend_from_slice(channel.ask(&Reply::NeedEvents).supply());
        }
        let mut event = Event::BLANK;
        next += event.decode(&events[next..]).ok()?;
        match (event.kind, event.kind.switches_to()) {
            (Kind::Commit { .. }, _) if current == task => return Some((passed, event.ran)),
            (_, Some(to)) if to.process == task.process && (current != task || event.ran == 0) => {
                current = to
            }
            (Kind::Start(_) | Kind::Exec { .. } | Kind::Fork { .. } | Kind::End(_), _) => break,
            (Kind::Death(other), _) if other == task || other.process != task.process => break,
            (_, None) if current != task => {}
            _ => break,
        }
    }
    None
}
