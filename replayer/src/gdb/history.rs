//! Moves through a replay in both directions. Going back is replaying from a checkpoint.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pinball_format::event::{Ending, Registers, Task};

use super::checkpoints::Checkpoints;
use super::outline::Outline;
use crate::tool::{Block, Tool, Wants};
use crate::{Error, Goal, Halt, Listener, Reason, Recording, Session, Watchpoint};

/// Instructions between two looks for Ctrl-C.
const SLICE: u64 = 1 << 25;
/// Replaying between two checkpoints.
const INTERVAL: Duration = Duration::from_millis(200);
/// A seek leaves a checkpoint this far before its goal, for the reverse steps that may follow.
const NEAR: u64 = 1 << 20;

/// Where the debugger wants to stop.
#[derive(Clone, Default, PartialEq)]
pub struct Traps {
    pub breakpoints: Vec<u64>,
    pub watchpoints: Vec<Watchpoint>,
}

/// Why a move has ended. The thread is [`History::thread`].
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Stepped,
    Breakpoint,
    Watch(u64),
    Signal(u8),
    Code,
    Interrupted,
    Start,
    End,
}

/// Says whether the user wants the move to end.
pub type Interrupted<'a> = &'a mut dyn FnMut() -> bool;

/// A stop that a scan has passed: the count to go back to, and the thread.
#[derive(Clone, Copy)]
struct Hit(u64, u32, Stop);

/// Keeps the last hit in one process.
struct Scan(u32, Option<Hit>);

impl Listener for Scan {
    fn probe(&mut self, task: Task, count: u64, _: &Registers) -> Result<(), Error> {
        if task.process == self.0 {
            self.1 = Some(Hit(count, task.thread, Stop::Breakpoint));
        }
        Ok(())
    }
}

pub struct History {
    live: Session,
    /// Those that the live sandbox has, if they are known.
    armed: Option<Traps>,
    checkpoints: Checkpoints,
    since_checkpoint: Duration,
    outline: Outline,
    /// The counts of the program that is debugged.
    pub counts: RangeInclusive<u64>,
    pub count: u64,
    /// The thread that the last stop was about.
    pub thread: u32,
}

impl History {
    pub fn open(
        recording: &Arc<Recording>,
        process: u32,
        start: Option<u64>,
        checkpoint_memory: u64,
    ) -> Result<Self, Error> {
        let outline = Outline::read(recording, process)?;
        let counts = outline.program_at(start.unwrap_or(u64::MAX));
        let mut live = Session::open(recording, process)?;
        let Halt { count, task, .. } = live.run_to(*counts.start(), &mut ())?;
        let mut checkpoints = Checkpoints::new(checkpoint_memory);
        checkpoints.add(count, &mut live)?;
        let (counts, thread, since_checkpoint) =
            (count..=*counts.end(), task.thread, Duration::ZERO);
        let mut history = Self {
            live,
            armed: None,
            checkpoints,
            since_checkpoint,
            outline,
            counts,
            count,
            thread,
        };
        history.seek(start.unwrap_or(count))?;
        Ok(history)
    }

    pub fn session(&mut self) -> &mut Session {
        &mut self.live
    }

    /// How the process ends, unless another program follows this one.
    pub fn ending(&self) -> Option<Ending> {
        self.outline.ending.filter(|_| *self.counts.end() == self.outline.last_count())
    }

    /// How many there are, and their bytes.
    pub fn checkpoints(&self) -> (usize, u64) {
        self.checkpoints.summary()
    }

    fn arm(&mut self, traps: &Traps) -> Result<(), Error> {
        if self.armed.as_ref() != Some(traps) {
            self.live.set_breakpoints(traps.breakpoints.clone(), 0)?;
            self.live.set_watchpoints(traps.watchpoints.clone())?;
            self.armed = Some(traps.clone());
        }
        Ok(())
    }

    /// Runs to a count at most, and takes a checkpoint if one is due.
    fn run(&mut self, until: u64, goal: Goal) -> Result<Halt, Error> {
        let (process, began) = (self.live.process(), Instant::now());
        let until = until.min(self.count.saturating_add(SLICE));
        let halt = self.live.run(Goal { count: Some((process, until)), ..goal }, &mut ())?;
        self.since_checkpoint += began.elapsed();
        if halt.task.process == process {
            (self.count, self.thread) = (halt.count, halt.task.thread);
        }
        if self.since_checkpoint >= INTERVAL && halt.reason == Reason::Reached {
            self.checkpoint()?;
        }
        Ok(halt)
    }

    fn checkpoint(&mut self) -> Result<(), Error> {
        self.since_checkpoint = Duration::ZERO;
        self.checkpoints.add(self.count, &mut self.live)
    }

    /// Goes to a count, stopping at nothing.
    pub fn seek(&mut self, count: u64) -> Result<(), Error> {
        let nearest = self.checkpoints.up_to(count).next().unwrap_or(count);
        if !(nearest..count).contains(&self.count) || self.live.is_over() {
            (self.live, self.armed) = (self.checkpoints.restore(count)?, None);
            (self.count, self.since_checkpoint) = (nearest, Duration::ZERO);
            self.thread = self.live.position().map_or(0, |halt| halt.task.thread);
        }
        self.arm(&Traps::default())?;
        if count - self.count > 2 * NEAR {
            self.run_to(count - NEAR)?;
            self.checkpoint()?;
        }
        self.run_to(count)
    }

    fn run_to(&mut self, count: u64) -> Result<(), Error> {
        while self.count < count && !self.live.is_over() {
            self.run(count, Goal::default())?;
        }
        Ok(())
    }

    /// Runs on to a trap, or until the thread `step` has completed an instruction.
    pub fn forward(
        &mut self,
        traps: &Traps,
        step: Option<u32>,
        interrupted: Interrupted,
    ) -> Result<Stop, Error> {
        self.arm(traps)?;
        let process = self.live.process();
        let step = step.map(|thread| Task { process, thread });
        let goal = Goal { step, signals: true, code: step.is_none(), ..Goal::default() };
        // A fatal signal comes after the last count.
        let is_fatal = matches!(self.ending(), Some(Ending::Signal(_)));
        let until = self.counts.end() + u64::from(is_fatal);
        // gdb steps over its breakpoints, but forgets those of a library that was unloaded.
        let mut passes_breakpoint =
            self.live.position().is_some_and(|it| it.reason == Reason::Breakpoint);
        while self.count < until && !self.live.is_over() {
            let halt = self.run(until, Goal { passes_breakpoint, ..goal })?;
            passes_breakpoint = halt.reason == Reason::Breakpoint;
            match halt.reason {
                _ if halt.task.process != process => {}
                Reason::Reached if Some(halt.task) == step => return Ok(Stop::Stepped),
                Reason::Breakpoint => return Ok(Stop::Breakpoint),
                Reason::Watch(address) => return Ok(Stop::Watch(address)),
                Reason::Signal(number) => return Ok(Stop::Signal(number)),
                Reason::Code => return Ok(Stop::Code),
                _ if interrupted() => return Ok(Stop::Interrupted),
                _ => {}
            }
        }
        Ok(Stop::End)
    }

    /// Undoes a thread's last instruction, and all that other threads have done since.
    pub fn step_back(&mut self, traps: &Traps, thread: u32) -> Result<Stop, Error> {
        let before = self.outline.last_instruction(thread, self.count);
        let Some(before) = before.filter(|count| self.counts.contains(count)) else {
            return Ok(Stop::Start);
        };
        let mut stop = Stop::Stepped;
        if !traps.watchpoints.is_empty() {
            let watched = Traps { breakpoints: Vec::new(), ..traps.clone() };
            self.seek(before)?;
            self.arm(&watched)?;
            if let Reason::Watch(address) = self.run(before + 1, Goal::default())?.reason {
                stop = Stop::Watch(address);
            }
        }
        self.land(Hit(before, thread, stop))
    }

    /// Goes back to the last trap: to a breakpoint, or to just before a watched access.
    pub fn back(&mut self, traps: &Traps, interrupted: Interrupted) -> Result<Stop, Error> {
        let (mut end, mut spanned) = (self.count, 1);
        // Each scan translates its code anew, so the stretches double.
        while end > *self.counts.start() && *traps != Traps::default() {
            let start = self.checkpoints.up_to(end - 1).take(spanned).last().unwrap_or(0);
            match self.scan(start, end, traps, interrupted)? {
                Some(Hit(_, _, Stop::Interrupted)) => {
                    return self.seek(end).map(|()| Stop::Interrupted);
                }
                Some(hit) => return self.land(hit),
                None => (end, spanned) = (start, 2 * spanned),
            }
        }
        self.seek(*self.counts.start()).map(|()| Stop::Start)
    }

    /// The last hit between a checkpoint and `end`.
    fn scan(
        &mut self,
        mut count: u64,
        end: u64,
        traps: &Traps,
        interrupted: Interrupted,
    ) -> Result<Option<Hit>, Error> {
        let mut session = self.checkpoints.restore(count)?;
        session.set_breakpoints(Vec::new(), 0)?;
        session.set_probes(traps.breakpoints.clone())?;
        session.set_watchpoints(traps.watchpoints.clone())?;
        let mut scan = Scan(session.process(), None);
        while count < end && !session.is_over() {
            if interrupted() {
                return Ok(Some(Hit(end, 0, Stop::Interrupted)));
            }
            let halt = session.run_to(end.min(count.saturating_add(SLICE)), &mut scan)?;
            if halt.task.process == scan.0 {
                count = halt.count;
                if let Reason::Watch(address) = halt.reason {
                    scan.1 = Some(Hit(count - 1, halt.task.thread, Stop::Watch(address)));
                }
            }
        }
        Ok(scan.1)
    }

    /// Stands just before a thread's instruction: past the switch or signal that may lead to it.
    fn land(&mut self, Hit(count, thread, stop): Hit) -> Result<Stop, Error> {
        self.seek(count)?;
        let mut ahead = self.live.fork()?;
        let goal =
            Goal { count: Some((ahead.process(), count + 1)), signals: true, ..Goal::default() };
        if let Reason::Signal(_) = ahead.run(goal, &mut ())?.reason {
            self.enter_handler(count)?;
        }
        self.thread = thread;
        Ok(stop)
    }

    /// Goes to the first instruction of the handler that runs after `count`.
    fn enter_handler(&mut self, count: u64) -> Result<(), Error> {
        let mut ahead = self.live.fork()?;
        let mut first = FirstInstruction(None);
        ahead.run_tool(&mut first, Some(count + 1))?;
        self.arm(&Traps { breakpoints: first.0.into_iter().collect(), watchpoints: Vec::new() })?;
        self.run(count + 1, Goal::default()).map(drop)
    }
}

struct FirstInstruction(Option<u64>);

impl Tool for FirstInstruction {
    fn wants(&self) -> Wants {
        Wants::default().blocks()
    }

    fn block(&mut self, block: &Block) {
        self.0.get_or_insert(block.instructions[0].ip());
    }
}
