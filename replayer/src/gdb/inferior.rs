//! One process under the debugger: its history, its modules and its traps.
//!
//! The recorded run cannot change. While the debugger calls a function, its writes go to a
//! [`Diversion`], which also answers its reads, and which is dropped when the replay moves.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinball_format::event::{Ending, REGISTER_NAMES, Task};
use pinball_format::text::escape;
use pinball_guest::registers::{RFLAGS, RSI};
use pinball_guest::{Count, GuestAddr};

use super::allocations::Allocations;
use super::connection::Connection;
use super::modules::Modules;
use super::packet::Resume;
use super::registers::RegisterFile;
use super::sysroot::Sysroot;
use crate::diversion::Diversion;
use crate::history::{History, Position, Stop, Traps, pid_of};
use crate::{Client, Error, Goal, Point, ReadError, Reason, Recording, Session, Thread};

const SIGINFO_BYTES: usize = 128;
const SIGTRAP: u8 = 5;
const SIGSYS: u8 = 31;

/// What the debugger is told after a move.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    Stop(Stop),
    /// The process has become another program.
    Executed,
    /// A seek is done.
    Sought,
    /// A [`Pending::Back`] is done. The debugger takes it for a move forwards, and must not go on.
    WentBack(Stop),
    /// The child of a `vfork` has left the memory. gdb puts its breakpoints back only then, so it is told
    /// before anything has moved.
    VforkDone,
    /// The debugger has asked to go past the end a second time.
    Exited,
}

/// Where a seek goes.
pub enum Target {
    Point(Point),
    Position(Position),
}

/// A move that a monitor's command has asked for. The next resume makes it, so that the debugger
/// refreshes all that it knows.
pub enum Pending {
    Seek(Target),
    /// For a debugger with no packets of its own for this: back from a position, by a step of a
    /// thread or else to a trap.
    Back(Position, Option<u32>),
}

pub struct Inferior {
    pub history: History,
    pub modules: Modules,
    pub traps: Traps,
    pub pid: u32,
    /// The last event, and the thread that it was about.
    pub event: Event,
    pub thread: u32,
    pub pending: Option<Pending>,
    /// By their numbers.
    pub bookmarks: BTreeMap<u32, Position>,
    diversion: Option<Diversion>,
    /// The debugger has saved the signal's information, as gdb does before each call.
    expects_call: bool,
    /// lldb has said that its last call is over, so that a write now would be the user's own.
    has_returned: bool,
    allocations: Allocations,
}

/// The id by which the debugger knows a thread of the process `pid`. The log lacks the kernel's id
/// for a `vfork` child that has not yet executed a program, and in some imported pinballs.
pub fn tid_of(pid: u32, thread: &Thread) -> u32 {
    if thread.tid == 0 { pid.saturating_add(thread.task.thread) } else { thread.tid }
}

impl Inferior {
    /// Stands at `start`, or else at the start of the last program that the process executes.
    pub fn open(
        recording: &Arc<Recording>,
        process: u32,
        start: Option<Position>,
        checkpoint_memory: u64,
        sysroot: &mut Sysroot,
        client: &mut dyn Client,
    ) -> Result<Self, Error> {
        let mut history = History::open(
            recording,
            process,
            start.map_or(Count::MAX, |it| it.count),
            checkpoint_memory,
            client,
        )?;
        let program = history.program().clone();
        let modules = Modules::new(history.session(), &program, sysroot)?;
        let (traps, event, thread) =
            (Traps::default(), Event::Stop(Stop::Arrived), history.thread());
        let (pid, pending, bookmarks, diversion, expects_call, has_returned, allocations) =
            Default::default();
        let mut inferior = Self {
            history,
            modules,
            traps,
            pid,
            event,
            thread,
            pending,
            bookmarks,
            diversion,
            expects_call,
            has_returned,
            allocations,
        };
        inferior.pid = match inferior.threads()?.first() {
            Some(oldest) if oldest.tid != 0 => oldest.tid,
            _ => pid_of(recording, process),
        };
        if let Some(position) = start.filter(|&it| it > inferior.history.position()) {
            inferior.seek(position, sysroot, client)?;
        }
        Ok(inferior)
    }

    /// Gives a child the id by which it was announced, and the traps that it has inherited.
    pub fn known_as(self, pid: u32, traps: Traps) -> Self {
        Self { pid, traps, ..self }
    }

    /// The diversion if there is one, and else the replay.
    pub fn session(&mut self) -> &mut Session {
        self.diversion.as_mut().map_or(self.history.session(), Diversion::session)
    }

    pub fn threads(&mut self) -> Result<Vec<Thread>, Error> {
        threads_of(self.session())
    }

    /// The live thread with this id, or else the one of the last event.
    pub fn find_thread(&mut self, tid: Option<u32>) -> Result<Option<Thread>, Error> {
        let (pid, last) = (self.pid, self.thread);
        let is_meant =
            |it: &Thread| tid.map_or(it.task.thread == last, |tid| tid_of(pid, it) == tid);
        let threads = self.threads()?;
        Ok(threads
            .iter()
            .copied()
            .find(is_meant)
            .or(threads.first().copied().filter(|_| tid.is_none())))
    }

    pub fn registers(&mut self, thread: &Thread) -> Result<RegisterFile, Error> {
        let session = self.session();
        let components = session.position().map_or(0, |halt| halt.components);
        Ok(RegisterFile::new(&thread.registers, &session.vectors(thread.task)?, components))
    }

    pub fn thread_local(&mut self, module: GuestAddr, pointer: GuestAddr) -> Option<GuestAddr> {
        let session = self.diversion.as_mut().map_or(self.history.session(), Diversion::session);
        self.modules.thread_local(session, module, pointer)
    }

    pub fn link_loaded_names(&mut self, sysroot: &mut Sysroot) {
        self.modules.link_loaded_names(self.history.session(), sysroot);
    }

    /// Whether the debugger has been told that the process is gone.
    pub fn has_exited(&self) -> bool {
        self.event == Event::Exited
    }

    /// The kernel's `siginfo_t` for the present stop.
    pub fn signal_information(&mut self) -> Result<Vec<u8>, Error> {
        self.expect_call();
        let mut bytes = vec![0; SIGINFO_BYTES];
        let signal = self.history.signal();
        let (number, code, fault) =
            signal.map_or((SIGTRAP, 0, None), |it| (it.number, it.code, it.fault));
        bytes[0] = number;
        bytes[8..12].copy_from_slice(&code.to_le_bytes());
        bytes[16..24].copy_from_slice(&fault.unwrap_or_default().0.to_le_bytes());
        // The log has the other fields only in the frame that the handler gets.
        if let Some(handler) = signal.and_then(|it| it.handler) {
            let mut ahead = self.history.session().fork()?;
            Traps::default().arm(&mut ahead)?;
            let halt =
                ahead.run(Goal { events: Some(handler.events), ..Goal::default() }, &mut ())?;
            ahead.read_memory(GuestAddr(halt.registers.0[RSI]), &mut bytes)?;
        }
        Ok(bytes)
    }

    /// The debugger's writes from here on are part of a call.
    pub fn expect_call(&mut self) {
        (self.expects_call, self.has_returned) = (true, false);
    }

    /// Gives each thread its recorded registers back. Memory stays as the call has left it.
    pub fn undo_call(&mut self) -> Result<(), Error> {
        (self.expects_call, self.has_returned) = (false, true);
        let Some(diversion) = &mut self.diversion else { return Ok(()) };
        for Thread { task, registers, .. } in threads_of(self.history.session())? {
            for (register, value) in registers.0.into_iter().enumerate() {
                diversion.set_register(task, register, value)?;
            }
            let xmm = self.history.session().vectors(task)?.xmm.to_vec();
            let mut xmm = xmm.into_iter().chain(std::iter::repeat(0));
            for number in 0..16 {
                diversion.set_xmm(
                    task,
                    number,
                    std::array::from_fn(|_| xmm.next().unwrap_or(0)),
                )?;
            }
        }
        Ok(())
    }

    pub fn allocate(&mut self, length: usize) -> Option<GuestAddr> {
        self.allocations.allocate(length)
    }

    /// What a range holds, if the debugger has allocated it and no call can have written it.
    pub fn allocated(&mut self, address: GuestAddr, length: usize) -> Option<&[u8]> {
        self.allocations
            .get_mut(address, length)
            .filter(|_| self.diversion.is_none())
            .map(|it| &*it)
    }

    /// The diversion for a write, if the write is part of a call.
    fn divert(&mut self) -> Result<Option<&mut Diversion>, Error> {
        if self.diversion.is_none() && self.expects_call {
            let diversion = self.diversion.insert(Diversion::of(self.history.session())?);
            self.allocations.copy_to(diversion)?;
        }
        Ok(self.diversion.as_mut().filter(|_| !self.has_returned))
    }

    /// Whether it was allowed, and worked.
    pub fn write_memory(&mut self, address: GuestAddr, bytes: &[u8]) -> Result<bool, Error> {
        if let Some(allocated) = self.allocations.get_mut(address, bytes.len()) {
            allocated.copy_from_slice(bytes);
            return self.diversion.as_mut().map_or(Ok(true), |it| it.write(address, bytes));
        }
        self.divert()?.map_or(Ok(false), |diversion| diversion.write(address, bytes))
    }

    /// Whether it was allowed, and worked.
    pub fn write_register(&mut self, task: Task, name: &str, bytes: &[u8]) -> Result<bool, Error> {
        let Some(diversion) = self.divert()? else { return Ok(false) };
        let general = REGISTER_NAMES.iter().position(|&it| it == name);
        let xmm = name.strip_prefix("xmm").and_then(|it| it.parse().ok()).filter(|&it| it < 16);
        match (general.or((name == "eflags").then_some(RFLAGS)), xmm.zip(bytes.try_into().ok())) {
            (Some(register), _) => {
                let value = bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
                diversion.set_register(task, register, value)
            }
            (_, Some((number, bytes))) => diversion.set_xmm(task, number, bytes),
            // No call takes an argument in the others, and gdb only puts their old values back.
            _ => Ok(true),
        }
    }

    /// Drops the diversion, unless a call has begun in it and not returned. Returns the calling thread.
    pub fn end_calls(&mut self) -> Result<Option<Task>, Error> {
        self.expects_call = false;
        let Some(diversion) = &mut self.diversion else { return Ok(None) };
        let place = |it: &Thread| (it.registers.pc(), it.registers.sp());
        let mut both =
            threads_of(diversion.session())?.into_iter().zip(threads_of(self.history.session())?);
        let calling = both.find(|(diverted, real)| place(diverted) != place(real));
        if calling.is_none() {
            self.diversion = None;
        }
        Ok(calling.map(|(thread, _)| thread.task))
    }

    /// Where a target lies in this program. If it does not, the user is told why, and this is `None`.
    pub fn locate(
        &mut self,
        target: Target,
        client: &mut Connection,
    ) -> Result<Option<Position>, Error> {
        let (first, last) = self.history.program().counts.clone().into_inner();
        let is_last_program = self.history.ending().is_some();
        let (session, position) = (
            self.history.session(),
            match target {
                Target::Position(position) => Ok(position),
                Target::Point(Point::End) if !is_last_program => Ok(last.into()),
                Target::Point(point) => Err(point),
            },
        );
        let locate =
            |point| History::locate(session.recording(), session.process(), &point, client);
        let why = match position.or_else(locate) {
            Ok(position) if (first..=last).contains(&position.count) => return Ok(Some(position)),
            Ok(Position { count, .. }) => format!(
                "the count {count} is in another program of this process; give one from {first} to \
                 {last}, or open that program with --start {count}"
            ),
            Err(error @ (Error::NoSuchPoint(_) | Error::Interrupted)) => error.to_string(),
            Err(error) => return Err(error),
        };
        client.notify(&escape(why));
        Ok(None)
    }

    /// Goes to a position in this program. Returns whether the libraries have changed.
    pub fn seek(
        &mut self,
        position: Position,
        sysroot: &mut Sysroot,
        client: &mut dyn Client,
    ) -> Result<bool, Error> {
        self.diversion = None;
        self.event = match self.history.seek(position, client)? {
            Stop::Arrived => Event::Sought,
            other => Event::Stop(other),
        };
        self.thread = self.history.thread();
        self.modules.update(self.history.session(), sysroot)
    }

    /// Moves `thread` as asked, and leaves the outcome in `event`. Only gdb is told of new libraries:
    /// others find them by themselves.
    pub fn resume(
        &mut self,
        (resume, thread): (Resume, u32),
        is_gdb: bool,
        sysroot: &mut Sysroot,
        client: &mut Connection,
    ) -> Result<(), Error> {
        // lldb would not show a stop that comes while it steps over a breakpoint.
        if let Some(pending) = self.pending.take_if(|_| is_gdb || !resume.is_step) {
            return self.resume_pending(pending, is_gdb, sysroot, client);
        } else if matches!(self.event, Event::Stop(Stop::Child(child)) if child.is_vfork) {
            self.event = Event::VforkDone;
            return Ok(());
        }
        if let Some(task) = self.end_calls()?.filter(|_| !resume.is_backwards) {
            return self.resume_call(task, resume.is_step, client);
        }
        self.diversion = None;
        let was_at_end = self.event == Event::Stop(Stop::End);
        self.event = loop {
            let stop = match resume {
                Resume { is_backwards: true, is_step: true, .. } => {
                    self.history.step_back(&self.traps, thread, client)?
                }
                Resume { is_backwards: true, .. } => self.history.back(&self.traps, client)?,
                Resume { is_step: true, is_locked, .. } => self.step(thread, is_locked, client)?,
                _ => self.history.forward(&self.traps, None, client)?,
            };
            if stop == Stop::End && self.history.next_program()? {
                let program = self.history.program().clone();
                self.modules = Modules::new(self.history.session(), &program, sysroot)?;
                (self.traps.breakpoints, self.traps.conditions, self.traps.watchpoints) =
                    Default::default();
                break Event::Executed;
            }
            let is_news = self.modules.update(self.history.session(), sysroot)?;
            match stop {
                // The first stop at the end leaves the user the way back.
                Stop::End
                    if was_at_end
                        && self.history.ending().is_some_and(|it| it != Ending::Unrecorded) =>
                {
                    break Event::Exited;
                }
                Stop::Code if !(is_news && is_gdb) => {}
                _ => break Event::Stop(stop),
            }
        };
        self.thread = self.history.thread();
        Ok(())
    }

    fn resume_pending(
        &mut self,
        pending: Pending,
        is_gdb: bool,
        sysroot: &mut Sysroot,
        client: &mut Connection,
    ) -> Result<(), Error> {
        let position = match pending {
            Pending::Seek(target) => self.locate(target, client)?,
            Pending::Back(from, step) => {
                self.seek(from, sysroot, client)?;
                let stop = match step {
                    Some(thread) => self.history.step_back(&self.traps, thread, client)?,
                    None => self.history.back(&self.traps, client)?,
                };
                (self.event, self.thread) = (Event::WentBack(stop), self.history.thread());
                return self.modules.update(self.history.session(), sysroot).map(drop);
            }
        };
        let Some(position) = position else {
            self.event = Event::Sought;
            return Ok(());
        };
        let is_news = self.seek(position, sysroot, client)?;
        let reached = self.history.position();
        if is_news && is_gdb {
            // gdb loads the libraries and resumes, and is then told of the same moment again.
            (self.event, self.pending) =
                (Event::Stop(Stop::Code), Some(Pending::Seek(Target::Position(reached))));
        } else {
            client.print(format!("count {}\n", reached.count).as_bytes());
        }
        Ok(())
    }

    /// Other threads run as recorded until this one has its turn.
    fn step(
        &mut self,
        thread: u32,
        is_locked: bool,
        client: &mut Connection,
    ) -> Result<Stop, Error> {
        let stepped = self.threads()?.into_iter().find(|it| it.task.thread == thread);
        let (here, mut traps) = (stepped.map(|it| it.registers.pc()), self.traps.clone());
        traps.breakpoints.retain(|&address| !is_locked && Some(address) != here);
        loop {
            let stop = self.history.forward(&traps, Some(thread), client)?;
            let is_foreign = is_locked && self.history.thread() != thread;
            if !is_foreign || matches!(stop, Stop::End | Stop::Interrupted) {
                return Ok(stop);
            }
        }
    }

    fn resume_call(
        &mut self,
        task: Task,
        is_step: bool,
        client: &mut Connection,
    ) -> Result<(), Error> {
        let Some(diversion) = &mut self.diversion else { return Ok(()) };
        let halt = diversion.run(task, is_step, &self.traps, client)?;
        let stop = match halt.reason {
            Reason::Breakpoint => Stop::Breakpoint,
            Reason::Watch(address) => Stop::Watch(address),
            Reason::Interrupted => Stop::Interrupted,
            Reason::Fault(SIGSYS, _) => {
                client.notify("the call would wait for another thread or end the process, which a replay cannot do");
                Stop::Signal(SIGSYS)
            }
            Reason::Fault(number, address) => {
                let (_, why) = diversion.session().read_known(address, &mut [0])?;
                let why = why.filter(|why| !matches!(why, ReadError::Unmapped(_)));
                why.into_iter().for_each(|why| client.notify(&why.to_string()));
                Stop::Signal(number)
            }
            _ => Stop::Arrived,
        };
        (self.event, self.thread) = (Event::Stop(stop), task.thread);
        Ok(())
    }
}

/// The threads of the session's own process, in the order of their birth.
fn threads_of(session: &mut Session) -> Result<Vec<Thread>, Error> {
    let mut threads = session.threads()?;
    threads.retain(|it| it.task.process == session.process());
    Ok(threads)
}
