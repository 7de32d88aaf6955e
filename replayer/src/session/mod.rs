//! The replay of one process, under the caller's control.
//!
//! A [`Session`] owns one sandbox and the reader of its stream. The sandbox does nothing between
//! two calls, so whatever is asked of it then is about the moment of [`Session::position`].

mod listener;
mod memory;
mod requests;
mod seek;
mod serve;

use std::os::fd::AsFd;
use std::sync::Arc;

use pinball_engine::{Lanes, Provenance};
use pinball_format::event::{Ending, Task};
use pinball_format::{EventReader, Process};
use pinball_guest::Count;
use pinball_protocol::{Difference, Goal, Halt, Reason, Reply, Request};

pub use self::listener::{Listener, SliceCounts};
pub use self::memory::ReadError;
use crate::sandbox::Sandbox;
use crate::sealed::{memory_file, seal};
use crate::symbols::describe;
use crate::translations::Saved;
use crate::waiting::Silent;
use crate::{Client, Divergence, Error, Recording};

/// A sandbox that replays one process.
pub struct Session {
    recording: Arc<Recording>,
    sandbox: Sandbox,
    /// The process that is followed, and the stream that it is in now.
    process: u32,
    stream: u32,
    events: EventReader,
    /// The path of the program that this sandbox loaded last; empty in a forked child.
    program: Vec<u8>,
    last: Option<Halt>,
}

fn out_of_turn<T>() -> Result<T, Error> {
    Err(Error::sandbox("it answered out of turn"))
}

impl Session {
    /// Replays a process's ancestors up to its birth, and stands at its first count.
    pub fn open(recording: &Arc<Recording>, process: u32) -> Result<Self, Error> {
        Self::open_for(recording, process, &mut ())
    }

    /// The same for someone who waits.
    pub fn open_for(
        recording: &Arc<Recording>,
        process: u32,
        client: &mut dyn Client,
    ) -> Result<Self, Error> {
        let manifest = recording.pinball().manifest();
        let mut lineage: Vec<&Process> =
            vec![manifest.process(process).ok_or(Error::NoSuchProcess(process))?];
        // The walk ends at an ancestor that executed a program after `vfork`, since its stream
        // starts from nothing.
        while let [.., youngest] = lineage[..]
            && (youngest.forked || !youngest.has_stream || lineage.len() == 1)
            && let Some(older) = youngest.born_in.and_then(|stream| manifest.process(stream))
            && lineage.len() <= manifest.processes.len()
        {
            lineage.push(older);
        }
        let mut lineage = lineage.into_iter().rev();
        let mut session =
            Self::start(recording, lineage.next().map_or(process, |oldest| oldest.index))?;
        for child in lineage {
            session.jump_towards_birth(child.index)?;
            if !child.forked {
                continue;
            }
            let listener = &mut Silent::new(client, &session, None);
            while session.advance(Goal::default(), listener)?.reason != Reason::Forked(child.index)
            {
                if session.is_over() {
                    return Err(Error::NoSuchProcess(child.index));
                }
            }
            if child.has_stream {
                session.change_stream(child.index)?;
            } else {
                // It was killed before its first instruction.
                session.last.iter_mut().for_each(|halt| {
                    (halt.reason, halt.task, halt.count) = (
                        Reason::Ended(process, Ending::Signal(9)),
                        Task { process, thread: 0 },
                        Count::ZERO,
                    );
                });
            }
        }
        let listener = &mut Silent::new(client, &session, None);
        session.process = process;
        session.run_to(Count::ZERO, listener)?;
        Ok(session)
    }

    /// A new sandbox, before the first event of a stream that needs no other.
    pub(crate) fn start(recording: &Arc<Recording>, stream: u32) -> Result<Self, Error> {
        let (events, sandbox) = (recording.pinball().events(stream)?, Sandbox::start(recording)?);
        let listed = recording.pinball().manifest().process(stream);
        let (recording, program) = (Arc::clone(recording), Vec::new());
        let mut session =
            Self { recording, sandbox, process: stream, stream, events, program, last: None };
        if listed.is_some_and(|it| it.is_root && it.forked) {
            session.replay_prologue()?;
        }
        Ok(session)
    }

    /// Goes on with another stream, from the present state.
    pub(crate) fn change_stream(&mut self, stream: u32) -> Result<(), Error> {
        (self.events, self.stream, self.process) =
            (self.recording.pinball().events(stream)?, stream, stream);
        (self.last, self.program) = (None, Vec::new());
        self.tell(&Request::ChangeStream, None)
    }

    /// Lets runs with no goal replay up to `jobs` threads at once, as far as they were recorded so.
    pub fn use_cores(&mut self, jobs: usize) -> Result<(), Error> {
        // Lanes need translations of their own, which a short or mostly serial run does not repay.
        const LEAST_INSTRUCTIONS: u64 = 200_000_000;
        let lanes = self.recording.pinball().manifest().process(self.process).and_then(|process| {
            let least = LEAST_INSTRUCTIONS
                .max(process.instructions.saturating_sub(process.first_count) / 4);
            process.parallelism.as_ref().filter(|it| it.instructions >= least)
        });
        let lanes = lanes.map_or(1, |it| it.lanes as usize);
        for _ in 1..jobs.min(lanes).min(Lanes::MOST) {
            if !self.sandbox.add_worker()? {
                break;
            }
        }
        Ok(())
    }

    /// The pinball.
    pub fn recording(&self) -> &Arc<Recording> {
        &self.recording
    }

    /// The process that is followed.
    pub fn process(&self) -> u32 {
        self.process
    }

    /// The stream that it is in: its own, or its parent's between `vfork` and `execve`.
    pub fn stream(&self) -> u32 {
        self.stream
    }

    /// The sandbox's process id.
    pub fn sandbox_id(&self) -> u32 {
        self.sandbox.id()
    }

    /// Where the last run ended.
    pub fn position(&self) -> Option<&Halt> {
        self.last.as_ref()
    }

    /// The count at which the last run ended.
    pub fn count(&self) -> Count {
        self.last.as_ref().map_or(Count::ZERO, |halt| halt.count)
    }

    /// Whether the process has ended, or its events have.
    pub fn is_over(&self) -> bool {
        self.last.as_ref().is_some_and(|halt| match halt.reason {
            Reason::Ended(process, _) => process == self.process || process == self.stream,
            Reason::LeftStream(process) => process == self.process && !self.has_stream(process),
            ref other => *other == Reason::OutOfEvents,
        })
    }

    pub(crate) fn has_stream(&self, process: u32) -> bool {
        self.recording.pinball().manifest().process(process).is_some_and(|it| it.has_stream)
    }

    /// Replays until the goal, a breakpoint, a watchpoint or the end; with
    /// [`Goal::code`], also until the program is replaced.
    pub fn run(&mut self, mut goal: Goal, listener: &mut dyn Listener) -> Result<Halt, Error> {
        loop {
            if let (true, Some(halt)) = (self.is_over(), &self.last) {
                return Ok(halt.clone());
            }
            let halt = self.advance(goal, listener)?;
            goal.passes_breakpoint = false;
            match halt.reason {
                Reason::LeftStream(process)
                    if process == self.process && self.has_stream(process) =>
                {
                    self.change_stream(process)?
                }
                Reason::Replaced if goal.code => return Ok(halt),
                Reason::Forked(_)
                | Reason::LeftStream(_)
                | Reason::Ended(..)
                | Reason::Replacing(_)
                | Reason::Replaced => {}
                _ => return Ok(halt),
            }
        }
    }

    /// Replays to a count of the process, or to whatever else stops [`Self::run`] first.
    pub fn run_to(&mut self, count: Count, listener: &mut dyn Listener) -> Result<Halt, Error> {
        self.run(Goal { count: Some((self.process, count)), ..Goal::default() }, listener)
    }

    /// Replays up to the sandbox's next halt of any kind.
    pub(crate) fn advance(
        &mut self,
        goal: Goal,
        listener: &mut dyn Listener,
    ) -> Result<Halt, Error> {
        self.sandbox.sender.send(&Request::Run(goal), None)?;
        let halt = match self.serve(listener, None) {
            // The pages that the next event needs did not reach the disk.
            Err(Error::Damaged(_))
                if self.recording.partial
                    && let Some(last) = &self.last =>
            {
                Halt { reason: Reason::OutOfEvents, ..last.clone() }
            }
            other => other?,
        };
        self.last = Some(halt.clone());
        match &halt.reason {
            Reason::Diverged(difference) => return Err(self.divergence(&halt, difference.clone())),
            Reason::Replacing(path) => {
                self.save_translations(halt.translated)?;
                self.program.clone_from(path);
            }
            Reason::Replaced => {
                if let Some(kept) = self.recording.translations.find(&self.program) {
                    self.tell(
                        &Request::AdoptTranslations(kept.provenance, kept.tags),
                        Some(kept.file.as_fd()),
                    )?;
                }
            }
            Reason::Ended(process, ending) => self.check_end(&halt, *process, *ending)?,
            Reason::OutOfEvents if !self.recording.partial => {
                let (subject, expected, actual) =
                    ("the last event".into(), "the end of the process".into(), "another".into());
                return Err(self.divergence(&halt, Difference { subject, expected, actual }));
            }
            _ => {}
        }
        Ok(halt)
    }

    fn check_end(&mut self, halt: &Halt, process: u32, ending: Ending) -> Result<(), Error> {
        let listed = self
            .recording
            .pinball()
            .manifest()
            .process(process)
            .map(|it| (Count(it.instructions), it.ending));
        if let Some((count, Some(expected))) = listed
            && (count, expected) != (halt.count, ending)
        {
            let describe = |count, ending| format!("{ending:?} at count {count}");
            let (expected, actual) = (describe(count, expected), describe(halt.count, ending));
            return Err(
                self.divergence(halt, Difference { subject: "the end".into(), expected, actual })
            );
        }
        if process == self.stream && self.recording.translations.has_taker_after(process) {
            self.save_translations(halt.translated)?;
        }
        Ok(())
    }

    fn divergence(&mut self, halt: &Halt, difference: Difference) -> Error {
        let address = halt.registers.pc();
        let symbol = self.symbols().ok().and_then(|symbols| describe(&symbols, address));
        Error::Diverged(Box::new(Divergence {
            task: halt.task,
            count: halt.count,
            address,
            symbol,
            difference,
        }))
    }

    fn save_translations(&mut self, code_bytes: u64) -> Result<(), Error> {
        let translations = &self.recording.translations;
        if self.program.is_empty() || !translations.wants(&self.program, code_bytes) {
            if translations.wants_tags(&self.program) {
                self.sandbox.sender.send(&Request::Tags, None)?;
                if let Reply::Tags(tags) = self.sandbox.receiver.receive()? {
                    translations.keep_tags(&self.program, tags);
                }
            }
            return Ok(());
        }
        let file = memory_file("pinball-translations").map_err(Error::sandbox)?;
        self.sandbox.sender.send(&Request::SaveTranslations, Some(file.as_fd()))?;
        if let Reply::Saved(size @ 1..) = self.sandbox.receiver.receive()?
            && seal(&file).is_ok()
        {
            let (file, provenance, tags) = (Arc::new(file), Provenance::ThisRun, Vec::new());
            translations.keep(&self.program, Saved { file, provenance, tags, code_bytes, size });
        }
        Ok(())
    }

    /// A copy of the session, which goes on from here by itself, with the same settings. It costs
    /// the pages that either of the two goes on to write.
    pub fn fork(&mut self) -> Result<Self, Error> {
        let mut events = self.recording.pinball().events(self.stream)?;
        events.skip_to(&self.events);
        let (recording, program, last) =
            (Arc::clone(&self.recording), self.program.clone(), self.last.clone());
        Ok(Self {
            recording,
            sandbox: self.sandbox.fork()?,
            process: self.process,
            stream: self.stream,
            events,
            program,
            last,
        })
    }
}
