//! Moves through the replay of one program, in both directions.
//!
//! A replay can only run forwards. So going back restores a checkpoint, a fork of its own or one of
//! the pinball's, and replays from there. Finding the last breakpoint before a moment *scans* the
//! stretches up to it in copies. Whatever the way there, the state at a [`Position`] is the same.

mod checkpoints;
mod scan;
mod timeline;
mod traps;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pinball_format::Contents;
use pinball_format::event::{Ending, Task};
use pinball_guest::Count;

use self::checkpoints::INTERVAL;
pub use self::checkpoints::{CHECKPOINT_MEMORY, Checkpoints};
use self::scan::{Found, Hit};
pub use self::timeline::{Child, Position, Program, Signal, Timeline, pid_of};
use self::traps::SLICE;
pub use self::traps::{Stop, Traps};
use crate::{Client, Error, Goal, Halt, Listener, Point, Reason, Recording, Session, Watchpoint};

/// A seek leaves a checkpoint this far before its goal, for the reverse steps that may follow.
const NEAR: u64 = 1 << 20;

/// A replay that can go to any moment of one program of one process.
pub struct History {
    live: Session,
    /// The traps that the live sandbox has, if they are known.
    armed: Option<Traps>,
    checkpoints: Checkpoints,
    since_checkpoint: Duration,
    timeline: Timeline,
    program: Program,
    position: Position,
    /// Why the last move ended, and the thread that this was about.
    stop: Stop,
    thread: u32,
}

impl History {
    /// Stands at the start of the program that runs at `count`.
    pub fn open(
        recording: &Arc<Recording>,
        process: u32,
        count: Count,
        checkpoint_memory: u64,
        client: &mut dyn Client,
    ) -> Result<Self, Error> {
        let timeline = Timeline::read(recording, process)?;
        let mut history = Self {
            live: Session::open_for(recording, process, client)?,
            armed: None,
            checkpoints: Checkpoints::new(checkpoint_memory),
            since_checkpoint: Duration::ZERO,
            program: timeline.program_at(count),
            timeline,
            position: Count::ZERO.into(),
            stop: Stop::Start,
            thread: 0,
        };
        history.begin_program(client)?;
        Ok(history)
    }

    /// Goes on into the program that follows this one, if there is one. There is no way back.
    pub fn next_program(&mut self) -> Result<bool, Error> {
        let last = *self.program.counts.end();
        if last >= self.timeline.last_count {
            return Ok(false);
        }
        self.program = self.timeline.program_at(last + 1);
        self.begin_program(&mut ()).map(|()| true)
    }

    fn begin_program(&mut self, client: &mut dyn Client) -> Result<(), Error> {
        self.arm(&Traps::default())?;
        let halt = self.live.seek(*self.program.counts.start(), client)?;
        self.program.counts = halt.count..=*self.program.counts.end();
        (self.position, self.thread, self.stop) = ((&halt).into(), halt.task.thread, Stop::Start);
        self.checkpoints.restart(&mut self.live)
    }

    /// For looking at the present state. Running it, or setting its traps, would mislead the history.
    pub fn session(&mut self) -> &mut Session {
        &mut self.live
    }

    /// The program that it covers.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// What the events say about its process.
    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    /// Where it stands.
    pub fn position(&self) -> Position {
        self.position
    }

    /// The thread that the last move ended in.
    pub fn thread(&self) -> u32 {
        self.thread
    }

    /// The signal that is arriving at this moment.
    pub fn signal(&self) -> Option<Signal> {
        self.timeline.signal_at(self.position)
    }

    /// How the process ends, unless another program follows this one.
    pub fn ending(&self) -> Option<Ending> {
        self.timeline.ending.filter(|_| *self.program.counts.end() == self.timeline.last_count)
    }

    /// Its checkpoints.
    pub fn checkpoints(&self) -> &Checkpoints {
        &self.checkpoints
    }

    /// Where a point lies in a process. Only a symbol, an address or an output takes a replay.
    pub fn locate(
        recording: &Arc<Recording>,
        process: u32,
        point: &Point,
        client: &mut dyn Client,
    ) -> Result<Position, Error> {
        let listed = recording.pinball().manifest().process(process);
        let listed = listed.ok_or(Error::NoSuchProcess(process))?;
        Ok(match *point {
            Point::End => Point::end_of(listed).into(),
            Point::Count(count) if (listed.first_count..=listed.instructions).contains(&count) => {
                Count(count).into()
            }
            Point::Count(count) => return Err(Point::no_such_count(listed, count)),
            // The count alone could be that of the thread before a switch.
            _ => (&point.seek(&mut Session::open_for(recording, process, client)?, client)?).into(),
        })
    }

    /// Goes to a position in the program, stopping at nothing. At the last count of a process that
    /// a signal has killed, that signal has arrived.
    pub fn seek(&mut self, position: Position, client: &mut dyn Client) -> Result<Stop, Error> {
        let end = Position { count: self.timeline.last_count, events: u64::MAX };
        let last = (position.count == end.count).then(|| self.timeline.signals_before(end).next());
        match last.flatten().filter(|it| it.handler.is_none() && it.at.count == end.count).copied()
        {
            Some(signal) => {
                self.land(signal.at, signal.thread, Stop::Signal(signal.number), client)
            }
            None => self.arrive(position, Stop::Arrived, client),
        }
    }

    /// Runs on to a trap, or until the thread `step` has completed an instruction.
    pub fn forward(
        &mut self,
        traps: &Traps,
        step: Option<u32>,
        client: &mut dyn Client,
    ) -> Result<Stop, Error> {
        let signal = self.signal().filter(|signal| Some(signal.thread) == step);
        if let Some(Signal { handler: Some(handler), thread, .. }) = signal {
            return self.land(handler, thread, Stop::Arrived, &mut ());
        }
        self.arm(traps)?;
        let stop = self.run_to_trap(traps, step, Count::MAX, client)?;
        Ok(self.end_move(stop))
    }

    /// Runs on to a trap, and takes the count `end` for the end of the run.
    pub fn forward_until(
        &mut self,
        traps: &Traps,
        end: Count,
        client: &mut dyn Client,
    ) -> Result<Stop, Error> {
        self.arm(traps)?;
        let stop = self.run_to_trap(traps, None, end, client)?;
        Ok(self.end_move(stop))
    }

    fn run_to_trap(
        &mut self,
        traps: &Traps,
        step: Option<u32>,
        end: Count,
        client: &mut dyn Client,
    ) -> Result<Stop, Error> {
        let process = self.live.process();
        let returning = match self.stop {
            Stop::SyscallEntry(number) if traps.catches(number) => Some(number),
            _ => None,
        };
        let step = returning.map(|_| self.thread).or(step).map(|thread| Task { process, thread });
        let (code, syscalls) = (step.is_none(), traps.syscalls.is_some());
        let mut goal = Goal { step, signals: true, code, syscalls, ..Goal::default() };
        // gdb steps over its breakpoints, but forgets those of a library that was unloaded.
        goal.passes_breakpoint = matches!(self.stop, Stop::Breakpoint | Stop::SyscallEntry(_));
        // A fatal signal comes after the last count.
        let is_fatal = matches!(self.ending(), Some(Ending::Signal(_)));
        let until = self.program.counts.end().saturating_add(is_fatal.into()).min(end);
        let start = self.position.count;
        while self.position.count < until && !self.live.is_over() {
            client.advance(self.position.count - start, until - start);
            let child = traps.children.then(|| self.timeline.child_after(self.position)).flatten();
            let child = child.filter(|it| self.program.counts.contains(&it.at.count));
            let halt =
                self.run(until, Goal { events: child.map(|it| it.at.events), ..goal }, client)?;
            goal.passes_breakpoint = matches!(halt.reason, Reason::Breakpoint | Reason::Syscall(_));
            return Ok(match halt.reason {
                _ if halt.task.process != process => continue,
                _ if let Some(child) = child.filter(|it| it.at == self.position) => {
                    Stop::Child(child)
                }
                Reason::Reached if Some(halt.task) == step => {
                    returning.map_or(Stop::Arrived, Stop::SyscallReturn)
                }
                Reason::Breakpoint => Stop::Breakpoint,
                Reason::Watch(address) => Stop::Watch(address),
                Reason::Signal(number)
                    if step.is_some() || !traps.passed_signals.contains(&number) =>
                {
                    Stop::Signal(number)
                }
                Reason::Syscall(number) if traps.catches(number) => Stop::SyscallEntry(number),
                // Passing the system call would pass its breakpoint too.
                Reason::Syscall(_) if traps.breakpoints.contains(&halt.registers.pc()) => {
                    Stop::Breakpoint
                }
                Reason::Code => Stop::Code,
                _ if client.is_interrupted() => Stop::Interrupted,
                _ => continue,
            });
        }
        Ok(Stop::End)
    }

    /// Undoes a thread's last instruction, and all that other threads have done since. At the start
    /// of a signal's handler, it goes back to the signal's arrival instead.
    pub fn step_back(
        &mut self,
        traps: &Traps,
        thread: u32,
        client: &mut dyn Client,
    ) -> Result<Stop, Error> {
        let before = self.timeline.last_instruction(thread, self.position.count);
        let before = before.filter(|count| self.program.counts.contains(count));
        let is_later = |it: &&Signal| before.is_none_or(|before| it.at.count > before);
        let since = self.timeline.signals_before(self.position).take_while(is_later);
        let mut handled =
            since.filter(|it| it.handler.is_some() && self.program.counts.contains(&it.at.count));
        let signal = handled.find(|it| it.thread == thread).copied();
        drop(handled);
        if let Some(signal) = signal {
            return self.land(signal.at, thread, Stop::Arrived, client);
        }
        let Some(before) = before else { return Ok(self.end_move(Stop::Start)) };
        let mut stop = Stop::Arrived;
        if !traps.watchpoints.is_empty() {
            if !self.go_to(before.into(), client)? {
                return Ok(self.end_move(Stop::Interrupted));
            }
            self.arm(&Traps { watchpoints: traps.watchpoints.clone(), ..Traps::default() })?;
            if let Reason::Watch(address) = self.run(before + 1, Goal::default(), &mut ())?.reason {
                stop = Stop::Watch(address);
            }
        }
        self.land(self.timeline.before_instruction(before), thread, stop, client)
    }

    /// Goes back to the last trap before the present position.
    pub fn back(&mut self, traps: &Traps, client: &mut dyn Client) -> Result<Stop, Error> {
        let first = *self.program.counts.start();
        let stopping = (1..=64).filter(|number| !traps.passed_signals.contains(number));
        let mask = stopping.fold(0, |mask, number| mask | Contents::bit_of(number));
        let signals = self.timeline.some_signals_before(self.position, mask);
        let mut signals = signals.take_while(|it| it.at.count >= first);
        let signal = signals.find(|it| !traps.passed_signals.contains(&it.number));
        let signal =
            signal.map(|it| Hit { at: it.at, thread: it.thread, stop: Stop::Signal(it.number) });
        drop(signals);
        let (floor, end, mut hit) =
            (signal.map_or(first, |hit| hit.at.count), self.position.count, None);
        if traps.need_scan() && end > floor {
            let starts = self.starts_between(floor, end)?;
            match scan::find_last(&mut self.checkpoints, (&starts, end), traps, client)? {
                Found::Nearest(last) => hit = last,
                Found::Interrupted(count) => {
                    return self.arrive(count.into(), Stop::Interrupted, &mut ());
                }
            }
        }
        if let Some(hit) = hit.as_mut().filter(|hit| hit.at.events == 0) {
            hit.at = self.timeline.before_instruction(hit.at.count);
        }
        match [hit, signal].into_iter().flatten().max_by_key(|hit| hit.at) {
            Some(Hit { at, thread, stop }) => self.land(at, thread, stop, client),
            None => self.arrive(first.into(), Stop::Start, client),
        }
    }

    /// The count before the next use of a watched address, or else `end`. It uses all cores, and
    /// does not move. `None` if the client has interrupted it.
    pub fn next_watch(
        &mut self,
        watchpoints: Vec<Watchpoint>,
        end: Count,
        client: &mut dyn Client,
    ) -> Result<Option<Count>, Error> {
        let start = self.position.count;
        if start >= end {
            return Ok(Some(end));
        }
        let between = self.starts_between(start, end)?.into_iter().rev().filter(|&it| it > start);
        let bounds = Vec::from_iter([start].into_iter().chain(between).chain([end]));
        let traps = Traps { watchpoints, ..Traps::default() };
        Ok(match scan::find_first(&mut self.checkpoints, &bounds, &traps, client)? {
            Found::Nearest(hit) => Some(hit.map_or(end, |hit| hit.at.count)),
            Found::Interrupted(_) => None,
        })
    }

    /// The counts of both kinds of checkpoint before `end`, the latest first, down to one at or
    /// before `floor`.
    fn starts_between(&self, floor: Count, end: Count) -> Result<Vec<Count>, Error> {
        let mut starts = BTreeSet::from_iter(self.checkpoints.up_to(end - 1));
        let (process, recording) = (self.live.process(), self.live.recording());
        if self.live.has_stream(process) {
            let (index, wanted) = (recording.index(process)?, *self.program.counts.start()..end);
            starts
                .extend(index.stored().map(|it| it.first_count()).filter(|it| wanted.contains(it)));
        }
        let lowest = starts.range(..=floor).next_back().copied().unwrap_or(floor);
        Ok(starts.range(lowest..).rev().copied().collect())
    }

    fn end_move(&mut self, stop: Stop) -> Stop {
        self.stop = stop;
        stop
    }

    /// Ends a move at `at` with `stop`, unless the client interrupts it on the way.
    fn arrive(&mut self, at: Position, stop: Stop, client: &mut dyn Client) -> Result<Stop, Error> {
        let has_arrived = self.go_to(at, client)?;
        Ok(self.end_move(if has_arrived { stop } else { Stop::Interrupted }))
    }

    /// The same for a stop that is about `thread`.
    fn land(
        &mut self,
        at: Position,
        thread: u32,
        stop: Stop,
        client: &mut dyn Client,
    ) -> Result<Stop, Error> {
        let stop = self.arrive(at, stop, client)?;
        if stop != Stop::Interrupted {
            self.thread = thread;
        }
        Ok(stop)
    }

    /// Returns false if the client has interrupted it.
    fn go_to(&mut self, goal: Position, client: &mut dyn Client) -> Result<bool, Error> {
        let nearest = self.checkpoints.up_to(goal.count).next().unwrap_or(goal.count);
        if self.position.count < nearest || self.position > goal || self.live.is_over() {
            (self.live, self.armed) = (self.checkpoints.restore(goal.count)?, None);
            self.since_checkpoint = Duration::ZERO;
            if let Some(halt) = self.live.position() {
                (self.position, self.thread) = (halt.into(), halt.task.thread);
            }
        }
        self.arm(&Traps::default())?;
        if let Some(first) = self.live.jump_towards(goal.count)? {
            let halt = self.live.run_to(first, &mut ())?;
            (self.position, self.thread) = ((&halt).into(), halt.task.thread);
            self.checkpoint()?;
        }
        if goal.count - self.position.count > 2 * NEAR {
            if !self.run_to(goal.count - NEAR, client)? {
                return Ok(false);
            }
            self.checkpoint()?;
        }
        self.run_to(goal.count, &mut ())?;
        if self.position < goal {
            let events = Goal { events: Some(goal.events), ..Goal::default() };
            self.run(goal.count.saturating_add(1), events, &mut ())?;
        }
        Ok(true)
    }

    /// Returns false if the client has interrupted it.
    fn run_to(&mut self, count: Count, client: &mut dyn Client) -> Result<bool, Error> {
        let start = self.position.count;
        while self.position.count < count && !self.live.is_over() {
            client.advance(self.position.count - start, count - start);
            if client.is_interrupted() {
                return Ok(false);
            }
            self.run(count, Goal::default(), &mut ())?;
        }
        Ok(true)
    }

    fn arm(&mut self, traps: &Traps) -> Result<(), Error> {
        if self.armed.as_ref() != Some(traps) {
            traps.arm(&mut self.live)?;
            self.armed = Some(traps.clone());
        }
        Ok(())
    }

    /// Runs to a count at most, and takes a checkpoint if one is due.
    fn run(
        &mut self,
        until: Count,
        goal: Goal,
        listener: &mut dyn Listener,
    ) -> Result<Halt, Error> {
        let (process, began) = (self.live.process(), Instant::now());
        let until = until.min(self.position.count.saturating_add(SLICE));
        let halt = self.live.run(Goal { count: Some((process, until)), ..goal }, listener)?;
        self.since_checkpoint += began.elapsed();
        if halt.task.process == process {
            (self.position, self.thread) = ((&halt).into(), halt.task.thread);
            if self.since_checkpoint >= INTERVAL
                && halt.reason == Reason::Reached
                && halt.count == until
            {
                self.checkpoint()?;
            }
        }
        Ok(halt)
    }

    /// Makes going back to here cheap. It must have just reached its count, as after a seek to one.
    pub fn checkpoint(&mut self) -> Result<(), Error> {
        self.since_checkpoint = Duration::ZERO;
        self.checkpoints.add(&mut self.live)
    }
}
