//! What the events alone say about a process: which thread ran when, where its programs begin, and
//! where its signals and children come. Reading it runs no guest code.

use std::ops::RangeInclusive;

use pinball_format::Tracker;
use pinball_format::event::{Ending, Kind};
use pinball_guest::{Count, GuestAddr};

use crate::{Error, Halt, Recording};

/// A moment of a process. Several events can come at one count, such as a switch and a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The instructions completed.
    pub count: Count,
    /// The events of the stream that have been applied; 0 stands for as few as the count allows.
    pub events: u64,
}

impl From<Count> for Position {
    fn from(count: Count) -> Self {
        Self { count, events: 0 }
    }
}

impl From<&Halt> for Position {
    fn from(halt: &Halt) -> Self {
        Self { count: halt.count, events: halt.events }
    }
}

/// The delivery of a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    /// It has arrived, and the registers are still those that it interrupts.
    pub at: Position,
    /// Its handler is about to run; `None` if it ends the process.
    pub handler: Option<Position>,
    /// The thread that it reaches.
    pub thread: u32,
    /// Its number.
    pub number: u8,
    /// `si_code`.
    pub code: i32,
    /// `si_addr`, if an instruction raised it.
    pub fault: Option<GuestAddr>,
}

/// A stretch of a process between two `execve` calls.
#[derive(Clone, Debug)]
pub struct Program {
    /// From its first instruction to the moment before the next `execve` completes.
    pub counts: RangeInclusive<Count>,
    /// Its file, if the pinball has the `execve` that started it.
    pub path: Option<Vec<u8>>,
}

/// The birth of a child process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Child {
    pub(super) at: Position,
    /// Its number in the pinball.
    pub process: u32,
    /// Its [`pid_of`].
    pub pid: u32,
}

pub struct Timeline {
    /// Where each thread took over, in order.
    turns: Vec<(Position, u32)>,
    /// The first count of each program, and its path.
    programs: Vec<(Count, Option<Vec<u8>>)>,
    pub signals: Vec<Signal>,
    pub children: Vec<Child>,
    pub last_count: Count,
    pub ending: Option<Ending>,
}

impl Timeline {
    pub fn read(recording: &Recording, process: u32) -> Result<Self, Error> {
        let listed = recording.pinball().manifest().process(process);
        let listed = listed.ok_or(Error::NoSuchProcess(process))?;
        let mut timeline = Self {
            turns: vec![(Count::ZERO.into(), 0)],
            programs: vec![(Count(listed.first_count), None)],
            signals: Vec::new(),
            children: Vec::new(),
            last_count: Count(listed.instructions),
            ending: listed.ending,
        };
        if listed.has_stream {
            timeline.follow_stream(recording, process)?;
        }
        Ok(timeline)
    }

    fn follow_stream(&mut self, recording: &Recording, process: u32) -> Result<(), Error> {
        let (mut reader, mut tracker) = (recording.pinball().events(process)?, Tracker::default());
        let (mut events, mut executed) = (0, None);
        // Of a damaged stream, the replay reports the damage when it gets there.
        while let Ok(Some(event)) = reader.next_event() {
            tracker.follow(&event);
            events += 1;
            let (at, thread) =
                (Position { count: Count(tracker.count()), events }, tracker.task().thread);
            match event.kind {
                _ if tracker.task().process != process => {}
                Kind::Start(_) => self.turns[0].1 = thread,
                Kind::Switch(_) => self.turns.push((at, thread)),
                Kind::Exec { path, .. } => executed = Some(path.to_vec()),
                Kind::Ready | Kind::Syscall(_) if executed.is_some() => {
                    self.programs.push((at.count, executed.take()));
                }
                Kind::Signal { number, code, fault } => {
                    let fault = fault.map(GuestAddr);
                    self.signals.push(Signal { at, handler: None, thread, number, code, fault });
                }
                // The vector registers are the last that a signal's delivery sets.
                Kind::Vectors(_) => {
                    let delivered = self.signals.last_mut().filter(|it| it.at.count == at.count);
                    delivered.into_iter().for_each(|signal| _ = signal.handler.get_or_insert(at));
                }
                Kind::Fork { process } => self.add_child(recording, at, process),
                Kind::Birth { task, .. } if task.process != process => {
                    self.add_child(recording, at, task.process)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A `fork` that failed has an event, but no process.
    fn add_child(&mut self, recording: &Recording, at: Position, process: u32) {
        let listed = recording.pinball().manifest().process(process);
        self.children.extend(listed.map(|_| Child {
            at,
            process,
            pid: pid_of(recording, process),
        }));
    }

    /// The program that runs at `count`.
    pub fn program_at(&self, count: Count) -> Program {
        let next = self.programs.partition_point(|(first, _)| *first <= count).max(1);
        let last = self.programs.get(next).map_or(self.last_count, |it| it.0.saturating_sub(1));
        let (first, path) = self.programs[next - 1].clone();
        Program { counts: first..=last, path }
    }

    /// The count just before the last instruction that a thread has completed by `count`.
    pub fn last_instruction(&self, thread: u32, mut count: Count) -> Option<Count> {
        let begun = self.turns.partition_point(|(start, _)| start.count < count);
        for &(start, running) in self.turns[..begun].iter().rev() {
            if running == thread && start.count < count {
                return Some(count - 1);
            }
            count = start.count;
        }
        None
    }

    /// The moment just before the instruction after `count`: past any switch and signal.
    pub fn before_instruction(&self, count: Count) -> Position {
        let turn = self.turns[..self.turns.partition_point(|it| it.0.count <= count)].last();
        let signal = self.signals[..self.signals.partition_point(|it| it.at.count <= count)].last();
        let latest = [turn.map(|it| it.0), signal.and_then(|it| it.handler)];
        latest.into_iter().flatten().fold(count.into(), Position::max)
    }

    /// The signals that arrive before `position`, the latest first.
    pub fn signals_before(&self, position: Position) -> impl Iterator<Item = &Signal> {
        self.signals[..self.signals.partition_point(|it| it.at < position)].iter().rev()
    }

    /// The signal that arrives just at `position`.
    pub fn signal_at(&self, position: Position) -> Option<Signal> {
        self.signals.binary_search_by_key(&position, |it| it.at).ok().map(|at| self.signals[at])
    }

    /// The first child that is born after `position`.
    pub fn child_after(&self, position: Position) -> Option<Child> {
        self.children.get(self.children.partition_point(|it| it.at <= position)).copied()
    }
}

/// The kernel's id for a process. One that never logged a start of its own, or whose id was not
/// recorded, gets a number above all of the kernel's.
pub fn pid_of(recording: &Recording, process: u32) -> u32 {
    const FIRST_MADE_UP: u32 = 10_000_000;
    let logged = || match recording.pinball().events(process).ok()?.next_event().ok()??.kind {
        Kind::Start(start) if start.tid != 0 => Some(start.tid),
        _ => None,
    };
    logged().unwrap_or(FIRST_MADE_UP.saturating_add(process))
}
