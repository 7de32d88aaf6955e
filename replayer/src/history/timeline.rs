//! What the events alone say about a process: which thread ran when, where its programs begin, and
//! where its signals and children come. Reading it runs no guest code, and a stretch of events
//! is read only when a question is about it.

use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, OnceLock};

use pinball_format::event::{Ending, Kind};
use pinball_format::{Contents, Stretch};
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
    /// It runs in its parent's memory until it executes a program.
    pub is_vfork: bool,
}

/// What one stretch of events has, each list in order.
#[derive(Default)]
struct Landmarks {
    /// Where each thread took over.
    turns: Vec<(Position, u32)>,
    /// The first count of each program, and its path.
    programs: Vec<(Count, Option<Vec<u8>>)>,
    signals: Vec<Signal>,
    children: Vec<Child>,
}

/// The turns, programs, signals and children of one process.
pub struct Timeline {
    recording: Arc<Recording>,
    process: u32,
    stretches: Vec<(Stretch, OnceLock<Landmarks>)>,
    programs: Vec<(Count, Option<Vec<u8>>)>,
    pub(super) last_count: Count,
    pub(super) ending: Option<Ending>,
}

impl Timeline {
    /// Reads the index of its stream.
    pub fn read(recording: &Arc<Recording>, process: u32) -> Result<Self, Error> {
        let listed = recording.pinball().manifest().process(process);
        let listed = listed.ok_or(Error::NoSuchProcess(process))?;
        let index = listed.has_stream.then(|| recording.index(process)).transpose()?;
        let stretches = index.iter().flat_map(|index| &index.stretches);
        let mut timeline = Self {
            recording: Arc::clone(recording),
            process,
            stretches: stretches.map(|&stretch| (stretch, OnceLock::new())).collect(),
            programs: Vec::new(),
            last_count: Count(listed.instructions),
            ending: listed.ending,
        };
        let executed =
            timeline.up_to(Count::MAX, |it| it.programs).flat_map(|it| it.programs.clone());
        timeline.programs =
            [(Count(listed.first_count), None)].into_iter().chain(executed).collect();
        Ok(timeline)
    }

    /// The landmarks of the stretches that begin at or before `count`, and have what is `wanted`.
    fn up_to(
        &self,
        count: Count,
        wanted: impl Fn(&Contents) -> bool,
    ) -> impl DoubleEndedIterator<Item = &Landmarks> {
        self.landmarks(0..self.stretches.partition_point(|it| it.0.start.count <= count.0), wanted)
    }

    fn landmarks(
        &self,
        numbers: Range<usize>,
        wanted: impl Fn(&Contents) -> bool,
    ) -> impl DoubleEndedIterator<Item = &Landmarks> {
        let numbers = numbers.filter(move |&number| wanted(&self.stretches[number].0.contents));
        numbers.map(|number| self.stretches[number].1.get_or_init(|| self.read_stretch(number)))
    }

    /// Of a damaged stream, the replay reports the damage when it gets there.
    fn read_stretch(&self, number: usize) -> Landmarks {
        let (stretch, mut found) = (&self.stretches[number].0, Landmarks::default());
        let end = self.stretches.get(number + 1).map_or(u64::MAX, |next| next.0.start.events);
        let Ok(mut reader) = self.recording.pinball().events(self.process) else { return found };
        reader.seek(stretch);
        let (mut tracker, mut events) = (stretch.tracker(self.process), stretch.start.events);
        let mut executed = None;
        while let Ok(Some(event)) = reader.next_event() {
            tracker.follow(&event);
            events = events.saturating_add(1);
            let (at, thread) =
                (Position { count: Count(tracker.count()), events }, tracker.task().thread);
            let undelivered = found
                .signals
                .last_mut()
                .filter(|it| it.at.count == at.count && it.handler.is_none());
            match event.kind {
                // An `execve` or a signal's delivery can go on in the next stretch.
                _ if events > end && executed.is_none() && undelivered.is_none() => break,
                _ if tracker.task().process != self.process => {}
                Kind::Ready | Kind::Syscall(_) if executed.is_some() => {
                    found.programs.push((at.count, executed.take()))
                }
                // The vector registers are the last that a signal's delivery sets.
                Kind::Vectors(_) => undelivered.into_iter().for_each(|it| it.handler = Some(at)),
                _ if events > end => {}
                Kind::Start(_) => found.turns.push((Count::ZERO.into(), thread)),
                Kind::Switch(_) | Kind::UncheckedSwitch(_) => found.turns.push((at, thread)),
                Kind::Exec { path, .. } => executed = Some(path.to_vec()),
                Kind::Signal { number, code, fault } => {
                    let fault = fault.map(GuestAddr);
                    found.signals.push(Signal { at, handler: None, thread, number, code, fault });
                }
                Kind::Fork { process } => found.children.extend(self.child(at, process, false)),
                Kind::Birth { task, .. } if task.process != self.process => {
                    found.children.extend(self.child(at, task.process, true))
                }
                _ => {}
            }
        }
        found
    }

    /// A `fork` that failed has an event, but no process. A root does not begin at its birth.
    fn child(&self, at: Position, process: u32, is_vfork: bool) -> Option<Child> {
        let listed = self.recording.pinball().manifest().process(process);
        listed.filter(|it| !it.is_root).map(|_| Child {
            at,
            process,
            pid: pid_of(&self.recording, process),
            is_vfork,
        })
    }

    /// The program that runs at `count`.
    pub fn program_at(&self, count: Count) -> Program {
        let next = self.programs.partition_point(|(first, _)| *first <= count).max(1);
        let last = self.programs.get(next).map_or(self.last_count, |it| it.0.saturating_sub(1));
        let (first, path) = self.programs[next - 1].clone();
        Program { counts: first..=last, path }
    }

    /// The turns that begin at or before `count`, the latest first.
    fn turns_up_to(&self, count: Count) -> impl Iterator<Item = (Position, u32)> {
        let turns =
            self.up_to(count, |it| it.turns).rev().flat_map(move |Landmarks { turns, .. }| {
                turns[..turns.partition_point(|it| it.0.count <= count)].iter().rev().copied()
            });
        // A `vfork` child that has no stream has one thread.
        turns.chain([(Count::ZERO.into(), 0)])
    }

    /// The counts that each thread has run by `count`, in unbroken stretches, the latest first.
    pub fn turns_before(&self, count: Count) -> impl Iterator<Item = (u32, Range<Count>)> {
        let first = self.programs[0].0;
        let turns = self.turns_up_to(count).scan(count, move |end, (start, thread)| {
            let start = start.count.max(first);
            Some((thread, start..std::mem::replace(end, start)))
        });
        turns.filter(|(_, counts)| !counts.is_empty())
    }

    /// The count just before the last instruction that a thread has completed by `count`.
    pub fn last_instruction(&self, thread: u32, count: Count) -> Option<Count> {
        self.turns_before(count).find(|it| it.0 == thread).map(|(_, counts)| counts.end - 1)
    }

    /// The moment just before the instruction after `count`: past any switch and signal.
    pub fn before_instruction(&self, count: Count) -> Position {
        let signal = self.signals_before(Position { count, events: u64::MAX }).next();
        let latest =
            [self.turns_up_to(count).next().map(|it| it.0), signal.and_then(|it| it.handler)];
        latest.into_iter().flatten().fold(count.into(), Position::max)
    }

    /// The signals that arrive before `position`, the latest first.
    pub fn signals_before(&self, position: Position) -> impl Iterator<Item = &Signal> {
        self.some_signals_before(position, u64::MAX)
    }

    /// The same, with at least those whose [bit](Contents::bit_of) is in `mask`.
    pub fn some_signals_before(
        &self,
        position: Position,
        mask: u64,
    ) -> impl Iterator<Item = &Signal> {
        let landmarks = self.up_to(position.count, move |it| it.signals & mask != 0).rev();
        landmarks.flat_map(move |Landmarks { signals, .. }| {
            signals[..signals.partition_point(|it| it.at < position)].iter().rev()
        })
    }

    /// The signal that arrives just at `position`.
    pub fn signal_at(&self, position: Position) -> Option<Signal> {
        let after = Position { events: position.events.saturating_add(1), ..position };
        self.signals_before(after).next().filter(|it| it.at == position).copied()
    }

    /// The first child that is born after `position`.
    pub fn child_after(&self, position: Position) -> Option<Child> {
        let first = self
            .stretches
            .partition_point(|it| it.0.start.count < position.count.0)
            .saturating_sub(1);
        self.landmarks(first..self.stretches.len(), |it| it.births).find_map(
            |Landmarks { children, .. }| {
                children.get(children.partition_point(|it| it.at <= position)).copied()
            },
        )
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
