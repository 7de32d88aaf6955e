//! Runs a session with a tool: chooses what the sandbox observes, and passes all that it reports
//! to the tool's feed.

use std::io;

use pinball_format::event::{Event, Kind, Outcome, Registers, Task};
use pinball_guest::registers::RIP;
use pinball_guest::{Count, GuestAddr, GuestRange};

use super::decode::Trace;
use super::feed::{Feed, makes_code};
use super::{Tool, Wants};
use crate::{Blocks, Error, Goal, Halt, Listener, Moment, Observation, Reason, Session, Symbols};

/// Replays with a tool to the count `until`, or to the end. Returns where it stands then, or
/// `None` if the tool was done before that, which ends the session.
pub fn run<T: Tool + ?Sized>(
    session: &mut Session,
    tool: &mut T,
    until: Option<Count>,
) -> Result<Option<Halt>, Error> {
    run_with_symbols(session, &mut session.recording().symbols(), tool, until)
}

/// As [`run`], with symbols that outlast it, since reading files again is slow. They follow the
/// replay's mappings.
#[doc(hidden)]
pub fn run_with_symbols<T: Tool + ?Sized>(
    session: &mut Session,
    symbols: &mut Symbols,
    tool: &mut T,
    until: Option<Count>,
) -> Result<Option<Halt>, Error> {
    let Some(start) = session.position().cloned() else { return Ok(None) };
    let wants = tool.wants();
    // A new tool must hear of all code again.
    session.observe(Observation::default())?;
    session.observe(wants.observation())?;
    session.update_symbols(symbols)?;
    let feed = Feed::new(tool, symbols, wants, session, &start)?;
    let mut run = Run { trace: Trace::default(), feed, is_executing: false };
    match run.go(session, until) {
        Err(Error::Output(_)) if run.feed.tool.is_done() => Ok(None),
        ended => ended.map(Some),
    }
}

impl Wants {
    fn observation(&self) -> Observation {
        let blocks = match self {
            Self { accesses: true, .. } => Blocks::TracedWithAddresses,
            Self { blocks: true, .. } => Blocks::Traced,
            Self { counts: true, .. } => Blocks::Tallied,
            _ => Blocks::Ignored,
        };
        let (transfers, thread) = (self.calls, self.counted_thread);
        Observation { blocks, transfers, events: true, thread, ..Observation::default() }
    }
}

struct Run<'a, T: ?Sized> {
    trace: Trace,
    feed: Feed<'a, T>,
    /// The system call in progress has replaced the program.
    is_executing: bool,
}

impl<T: Tool + ?Sized> Run<'_, T> {
    fn go(&mut self, session: &mut Session, until: Option<Count>) -> Result<Halt, Error> {
        let count = until.map(|count| (session.process(), count));
        let code = !self.feed.probes.is_empty();
        let mut goal = Goal { count, code, ..Goal::default() };
        self.feed.probes.look_up(self.feed.symbols);
        loop {
            self.feed.probes.arm(session)?;
            let halt = session.run(goal, self)?;
            goal.passes_breakpoint = halt.reason == Reason::Breakpoint;
            match halt.reason {
                Reason::Code | Reason::Replaced => self.feed.probes.look_up(self.feed.symbols),
                Reason::Breakpoint => self.feed.stop(session, &halt)?,
                _ => {
                    if !session.is_over() {
                        self.feed.arrive(halt.registers.0[RIP]);
                    }
                    session.tally(self)?;
                    return Ok(halt);
                }
            }
        }
    }

    fn go_on(&self) -> Result<(), Error> {
        match self.feed.tool.is_done() {
            true => Err(Error::Output(io::ErrorKind::Interrupted.into())),
            false => Ok(()),
        }
    }
}

impl<T: Tool + ?Sized> Listener for Run<'_, T> {
    fn trace(&mut self, words: &[[u8; 8]]) -> Result<(), Error> {
        let read = self.trace.read(words, &mut self.feed);
        read.ok_or_else(|| Error::sandbox("its trace is malformed"))?;
        self.go_on()
    }

    fn function_bounds(&mut self, page: GuestAddr) -> Vec<u64> {
        self.feed.symbols.function_bounds(page.page().raw())
    }

    fn event(&mut self, at: Moment, event: &Event) -> Result<(), Error> {
        match event.kind {
            // The symbols are about to go.
            Kind::Exec { .. } => {
                self.trace.define_syscall(at.rip.0, &mut self.feed);
                self.is_executing = true;
            }
            Kind::Syscall(call) => {
                self.trace.awaits_syscall = call.outcome == Outcome::Replaced;
                if !std::mem::take(&mut self.is_executing) && self.trace.awaits_syscall {
                    self.trace.define_syscall(self.feed.last_address(), &mut self.feed);
                }
            }
            Kind::Ready => self.is_executing = false,
            ref kind if makes_code(kind) => self.trace.forget_singles(),
            _ => {}
        }
        self.feed.event(at, &event.kind);
        self.go_on()
    }

    fn last_name(&mut self, task: Task, name: [u8; 16]) {
        self.feed.last_name(task, &name);
    }

    fn probe(&mut self, _: Task, count: Count, registers: &Registers) -> Result<(), Error> {
        self.feed.probe(count.0, registers);
        self.go_on()
    }
}
