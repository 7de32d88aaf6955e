//! The state of a replay, and the loop that runs the guest from one event to the next.
//!
//! A run can end at any instruction or between any two events, and the next goes on from there.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use pinball_engine::{Limit, Machine, SavedVectors, Stop};
use pinball_format::digest::Chain;
use pinball_format::event::{self, Event, Kind, Outcome, Syscall, Task};
use pinball_guest::registers::Registers;
use pinball_guest::{Count, GuestAddr};
use pinball_protocol::condition::Condition;
use pinball_protocol::{Difference, Goal, Moment, Observation, Output, Reason, Reply};

use crate::channel::Channel;
use crate::names::{Name, Renamings};
use crate::sampler;
use crate::space::Space;

/// Instructions between two looks at the channel.
pub const POLL_INTERVAL: u64 = 1 << 26;
/// Looks between two reports of progress, each of which wakes the caller.
const POLLS_PER_REPORT: u32 = 4;

/// A task. The registers of the current one are in the machine.
pub struct Thread {
    pub tid: u32,
    pub name: Name,
    pub registers: Registers,
    pub vectors: Box<SavedVectors>,
    /// An output whose result has not come yet.
    pub output: Option<(Output, Vec<u8>)>,
}

pub struct Replay {
    pub machine: Machine,
    pub channel: Channel,
    pub space: Space,
    pub task: Task,
    /// The process whose stream this is.
    pub owner: u32,
    pub threads: BTreeMap<Task, Thread>,
    /// The counts of the processes that are not current.
    pub counts: BTreeMap<u32, Count>,
    pub renamings: Renamings,
    pub chain: Chain,
    /// The stream's first state is whole.
    pub is_ready: bool,
    /// The events in hand, and how far they have been applied.
    pub frame: Vec<u8>,
    pub offset: usize,
    pub applied: u64,
    /// How many of the next event's instructions have run.
    pub ran: u64,
    /// The caller has been told that the next event replaces the program.
    pub announced: bool,
    pub observation: Observation,
    /// Processes' counts at which the block counts are sent, the next one last.
    pub slice_ends: Vec<(u32, Count)>,
    pub breakpoints: BTreeSet<GuestAddr>,
    pub ignored_hits: u64,
    pub probes: BTreeSet<GuestAddr>,
    pub conditions: BTreeMap<GuestAddr, Vec<Condition>>,
    /// The breakpoint or probe at the next instruction has been dealt with.
    pub is_past_breakpoint: bool,
    /// A watched address that an event has changed. It is reported when the system call in progress
    /// completes, or else before the next instruction.
    pub written_by_kernel: Option<GuestAddr>,
    /// The last event was a [`Kind::Stretch`], unless this has been cleared since.
    pub has_begun_stretch: bool,
    until_poll: u64,
    polls: u32,
}

/// The result of a part of a run: `Err` ends the run.
pub type Progress<T = ()> = Result<T, Reason>;

pub fn diverged(subject: &str, expected: impl ToString, actual: impl ToString) -> Reason {
    let (expected, actual) = (expected.to_string(), actual.to_string());
    Reason::Diverged(Difference { subject: subject.into(), expected, actual })
}

impl Replay {
    pub fn new(mut machine: Machine, channel: Channel) -> Self {
        machine.translator.reports_spinning = false;
        Self {
            machine,
            channel,
            space: Space::default(),
            task: Task::default(),
            owner: 0,
            threads: BTreeMap::new(),
            counts: BTreeMap::new(),
            renamings: Renamings::default(),
            chain: Chain::default(),
            is_ready: false,
            frame: Vec::new(),
            offset: 0,
            applied: 0,
            ran: 0,
            announced: false,
            observation: Observation::default(),
            slice_ends: Vec::new(),
            breakpoints: BTreeSet::new(),
            ignored_hits: 0,
            probes: BTreeSet::new(),
            conditions: BTreeMap::new(),
            is_past_breakpoint: false,
            written_by_kernel: None,
            has_begun_stretch: false,
            until_poll: POLL_INTERVAL,
            polls: 0,
        }
    }

    pub fn run(&mut self, goal: Goal) -> Reason {
        self.is_past_breakpoint |= goal.passes_breakpoint;
        let mut frame = core::mem::take(&mut self.frame);
        let reason = loop {
            if let Err(reason) = self.advance(&mut frame, &goal) {
                break reason;
            }
        };
        self.frame = frame;
        self.send_trace();
        reason
    }

    /// One step of a run.
    pub fn advance_once(&mut self, goal: &Goal) -> Progress {
        let mut frame = core::mem::take(&mut self.frame);
        let progress = self.advance(&mut frame, goal);
        self.frame = frame;
        progress
    }

    /// Runs some of the next event's instructions, or applies it.
    #[inline(always)]
    fn advance(&mut self, frame: &mut Vec<u8>, goal: &Goal) -> Progress {
        let stop_at = goal.count.filter(|&(process, _)| process == self.task.process);
        let mut stop_at = stop_at.map_or(Count::MAX, |(_, count)| count);
        if self.is_ready && self.machine.cpu.count >= stop_at
            || goal.events.is_some_and(|events| self.applied >= events)
        {
            return Err(Reason::Reached);
        }
        if goal.step == Some(self.task) {
            stop_at = stop_at.min(self.machine.cpu.count.saturating_add(1));
        }
        if self.offset == frame.len() {
            (*frame, self.offset) = self.channel.ask(&Reply::NeedEvents).into_supply();
            if self.offset == frame.len() {
                self.send_unfinished_outputs(None);
                return Err(Reason::OutOfEvents);
            }
        }
        let mut event = Event::BLANK;
        let length = event
            .decode(&frame[self.offset..])
            .map_err(|error| diverged("the next event", "a well-formed one", error))?;
        let (task, count) = (self.task, self.machine.cpu.count);
        if self.ran < event.ran {
            self.execute(&event, stop_at)?;
        }
        let has_stepped = |replay: &Self| {
            goal.step == Some(task)
                && replay.task == task
                && replay.machine.cpu.count > count
                && replay.is_ready
        };
        if self.ran == event.ran && self.machine.cpu.count < stop_at || !self.is_ready {
            self.take(&event, &frame[self.offset..self.offset + length], goal)?;
        }
        if has_stepped(self) { Err(Reason::Reached) } else { Ok(()) }
    }

    fn take(&mut self, event: &Event, encoded: &[u8], goal: &Goal) -> Progress {
        if event.kind.completes_instruction() {
            if goal.syscalls
                && !self.is_past_breakpoint
                && let Kind::Syscall(call) = &event.kind
            {
                return Err(Reason::Syscall(call.number));
            }
            // Such a call has moved `rip` already.
            if !matches!(event.kind, Kind::Syscall(Syscall { outcome: Outcome::Replaced, .. })) {
                self.meet_breakpoint()?;
            }
        } else if let Kind::Exec { path, .. } = event.kind
            && !core::mem::replace(&mut self.announced, true)
        {
            return Err(Reason::Replacing(path.to_vec()));
        }
        self.check(event)?;
        if self.observation.events {
            self.send_event(&event.kind, encoded);
        }
        (self.offset, self.applied, self.ran) = (self.offset + encoded.len(), self.applied + 1, 0);
        self.apply(&event.kind, goal)
    }

    fn send_event(&mut self, kind: &Kind, encoded: &[u8]) {
        // A tool counts one process, or one thread. Runs must reach it before a switch, or it would
        // take them for another's.
        let is_counted = |task: &Task| self.observation.thread == Some(task.thread);
        if let Some(to) = kind.switches_to()
            && (to.process != self.task.process || is_counted(&to) || is_counted(&self.task))
        {
            self.machine.observer.tally();
        }
        self.send_trace();
        if let Kind::Death(task) = kind
            && let Some(thread) = self.threads.get(task)
        {
            self.channel.send(&Reply::LastName(*task, thread.name));
        }
        let (task, count, rip) =
            (self.task, self.machine.cpu.count, self.machine.cpu.registers.pc());
        self.channel.send(&Reply::Event(Moment { task, count, rip }, encoded));
    }

    fn learn_functions(&mut self, page: GuestAddr) {
        self.send_trace();
        let answer = self.channel.ask(&Reply::NeedFunctions(page));
        let bounds =
            answer.supply().as_chunks().0.iter().map(|&word| GuestAddr(u64::from_le_bytes(word)));
        self.machine.observer.learn_functions(page, bounds.collect());
    }

    /// Deals with a breakpoint or a probe at `rip`, once.
    #[inline(always)]
    fn meet_breakpoint(&mut self) -> Progress {
        match self.is_past_breakpoint || self.probes.is_empty() && self.breakpoints.is_empty() {
            true => Ok(()),
            false => self.look_for_breakpoint(),
        }
    }

    fn look_for_breakpoint(&mut self) -> Progress {
        let rip = self.machine.cpu.registers.pc();
        if self.misses_conditions() {
            self.is_past_breakpoint = true;
            return Ok(());
        } else if self.breakpoints.contains(&rip) {
            self.ignored_hits = self.ignored_hits.checked_sub(1).ok_or(Reason::Breakpoint)?;
        }
        if self.probes.contains(&rip) {
            self.send_trace();
            let registers = event::Registers(self.machine.cpu.registers.to_words());
            self.channel.send(&Reply::Probe(self.task, self.machine.cpu.count, registers));
        }
        self.is_past_breakpoint = true;
        Ok(())
    }

    /// Whether `rip` has conditions, and none of them holds.
    fn misses_conditions(&self) -> bool {
        self.conditions.get(&self.machine.cpu.registers.pc()).is_some_and(|conditions| {
            let registers = event::Registers(self.machine.cpu.registers.to_words());
            let read = |address, bytes: &mut [u8]| self.machine.memory.peek(address, bytes).is_ok();
            !conditions.iter().any(|it| it.may_hold(&registers, read))
        })
    }

    /// Runs towards `event`, but not past the count `stop_at`.
    #[inline(always)]
    fn execute(&mut self, event: &Event, stop_at: Count) -> Progress {
        // A signal frame, or another process through shared memory, has written a watched address.
        if let Some(address) = self.written_by_kernel.take() {
            return Err(Reason::Watch(address));
        }
        let start = self.machine.cpu.count;
        let due = start.saturating_add(event.ran - self.ran);
        let nearest = due.min(stop_at);
        let limit = if nearest - start > 2 * POLL_INTERVAL {
            Limit::About(start + POLL_INTERVAL)
        } else if event.at_call && due <= stop_at.saturating_sub(1) {
            Limit::About(due + 1)
        } else {
            Limit::Exactly(nearest)
        };
        let stop = if self.is_past_breakpoint {
            self.machine.step().unwrap_or(Stop::Limit)
        } else {
            self.machine.run(limit)
        };
        self.machine.cpu.remarks.clear();
        if self.observation.samples {
            sampler::take(|sample| self.channel.send(&Reply::Sample(self.task, sample)));
        }
        let ran = self.machine.cpu.count - start;
        self.ran += ran;
        self.is_past_breakpoint &= ran == 0;
        if self.machine.cpu.count > due {
            return Err(diverged(
                "the next event's count",
                due,
                format!("none up to {}", self.machine.cpu.count),
            ));
        }
        let is_early = |what: String| {
            diverged(
                "the next event",
                format!("one at count {due}"),
                format!("{what} at count {}", start + ran),
            )
        };
        match stop {
            Stop::Limit | Stop::Spinning | Stop::Sampled(_) | Stop::Trap(_) => {}
            Stop::Watch(address) => return Err(Reason::Watch(address)),
            Stop::TraceFull => self.send_trace(),
            Stop::NeedsFunctions(page) => self.learn_functions(page),
            Stop::Hidden(address) => self.space.touch(address, &mut self.machine.memory),
            _ if self.machine.cpu.count == due => {}
            Stop::Breakpoint => self.meet_breakpoint()?,
            Stop::Syscall => return Err(is_early("a system call".into())),
            Stop::Unrepeatable(_) => {
                return Err(is_early("an instruction that needs an event".into()));
            }
            Stop::Fault(fault) => {
                return Err(is_early(format!("signal {} for {:#x}", fault.signal, fault.address)));
            }
        }
        self.note_progress(ran);
        Ok(())
    }

    /// Must follow each run of translated code.
    #[inline]
    pub fn note_progress(&mut self, ran: u64) {
        self.until_poll = self.until_poll.saturating_sub(ran + 256);
        if self.until_poll == 0 {
            self.poll();
        }
    }

    #[cold]
    fn poll(&mut self) {
        (self.until_poll, self.polls) = (POLL_INTERVAL, (self.polls + 1) % POLLS_PER_REPORT);
        if self.polls == 0 {
            self.channel.send(&Reply::Progress(self.task.process, self.machine.cpu.count));
        }
        self.channel.poll();
    }

    pub fn send_trace(&mut self) {
        let now = self.machine.cpu.count;
        self.machine.observer.take_trace(now, |words| self.channel.send_trace(words));
    }
}
