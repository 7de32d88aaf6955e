//! Turns what a session reports into the calls of a tool.

use std::collections::HashMap;
use std::io;

use pinball_format::event::{self, Event, Kind, Outcome, Registers, Task};

use super::decode::{Consumer, Exit, Trace};
use super::probes::{Probes, RAX, RIP};
use super::{Block, Code, Guest, Probe, Syscall, Tool, Transfer, Wants};
use crate::{Error, Goal, Halt, Listener, Observation, Reason, Session, Symbols};

const EXECUTE: u8 = 4;

impl Session {
    /// Replays with a tool to the count `until`, or to the end. Returns where it stands then, or
    /// `None` if the tool was done before that, which ends the session.
    pub fn run_tool<T: Tool + ?Sized>(
        &mut self,
        tool: &mut T,
        until: Option<u64>,
    ) -> Result<Option<Halt>, Error> {
        let Some(start) = self.position().cloned() else { return Ok(None) };
        let mut wants = tool.wants();
        let (trace, addresses) = (wants.blocks || wants.calls, wants.accesses);
        self.observe(Observation { trace, addresses, events: true, ..Observation::default() })?;
        let probes = Probes::new(std::mem::take(&mut wants.functions));
        let tids = self.threads()?.iter().map(|thread| (thread.task, thread.tid)).collect();
        let mut feed = Feed {
            tool,
            wants,
            symbols: self.symbols()?,
            probes,
            process: self.process(),
            task: start.task,
            count: start.count,
            current: Unfinished::default(),
            waiting: HashMap::new(),
            tids,
        };
        feed.switch(start.task);
        let mut run = Run { trace: Trace::default(), feed };
        match run.go(self, until) {
            Err(Error::Output(_)) if run.feed.tool.is_done() => Ok(None),
            ended => ended.map(Some),
        }
    }
}

struct Run<'a, T: ?Sized> {
    trace: Trace,
    feed: Feed<'a, T>,
}

/// What a thread has begun.
#[derive(Default)]
struct Unfinished {
    /// Its last instruction, whose target its next one will show.
    exit: Option<Exit>,
    /// The address after that instruction.
    next: u64,
    /// The probed functions that it is in.
    probes: Vec<Probe>,
}

struct Feed<'a, T: ?Sized> {
    tool: &'a mut T,
    wants: Wants,
    symbols: Symbols,
    probes: Probes,
    /// The process that is followed, and its count. A `vfork` child may be current instead.
    process: u32,
    count: u64,
    task: Task,
    current: Unfinished,
    waiting: HashMap<Task, Unfinished>,
    tids: HashMap<Task, u32>,
}

impl<T: Tool + ?Sized> Run<'_, T> {
    fn go(&mut self, session: &mut Session, until: Option<u64>) -> Result<Halt, Error> {
        let count = until.map(|count| (session.process(), count));
        let code = !self.feed.probes.is_empty();
        let mut goal = Goal { count, code, signals: true, ..Goal::default() };
        self.feed.probes.look_up(&self.feed.symbols);
        loop {
            self.feed.probes.arm(session)?;
            let halt = session.run(goal, self)?;
            goal.passes_breakpoint = halt.reason == Reason::Breakpoint;
            let feed = &mut self.feed;
            let is_ours = halt.task.process == feed.process;
            match halt.reason {
                Reason::Code | Reason::Replaced => feed.probes.look_up(&feed.symbols),
                Reason::Breakpoint if is_ours => feed.stop(session, &halt)?,
                Reason::Signal(number) if is_ours => {
                    feed.arrive(halt.registers.0[RIP]);
                    feed.tool.signal(number, halt.count);
                }
                Reason::Breakpoint | Reason::Signal(_) => {}
                _ => {
                    feed.arrive(halt.registers.0[RIP]);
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

    fn event(&mut self, task: Task, count: u64, event: &Event) -> Result<(), Error> {
        if task.process == self.feed.process && !matches!(event.kind, Kind::Start(_)) {
            self.feed.count = count;
        }
        if matches!(event.kind, Kind::Map { protection, .. } if protection & EXECUTE != 0) {
            self.trace.forget_singles();
        }
        if matches!(event.kind, Kind::Syscall(call) if call.outcome == Outcome::Replaced) {
            self.trace.syscall_at = Some(self.feed.current.next);
        }
        self.feed.event(&event.kind);
        self.go_on()
    }

    fn probe(&mut self, task: Task, count: u64, registers: &Registers) -> Result<(), Error> {
        let feed = &mut self.feed;
        let probe = feed.probes.entered(task.thread, count, registers);
        if let Some(probe) = probe.filter(|_| task.process == feed.process) {
            feed.arrive(registers.0[RIP]);
            feed.current.probes.extend(feed.wants.calls.then_some(probe));
            feed.tool.enter(&probe, &mut Guest { symbols: &feed.symbols, session: None });
        }
        self.go_on()
    }
}

impl<T: Tool + ?Sized> Consumer for Feed<'_, T> {
    fn code(&mut self, code: &Code) {
        if self.wants.blocks {
            self.tool.code(code, &Guest { symbols: &self.symbols, session: None });
        }
    }

    #[inline(always)]
    fn block(&mut self, mut block: Block, exit: Option<Exit>) {
        if self.task.process != self.process {
            return;
        }
        if self.wants.calls {
            if self.current.exit.is_some() {
                self.arrive(block.instructions[0].ip());
            }
            self.current.exit = exit;
        }
        self.current.next = block.instructions.last().map_or(0, |last| last.next_ip());
        (block.thread, block.count) = (self.task.thread, self.count);
        self.count += block.instructions.len() as u64;
        if self.wants.blocks {
            self.tool.block(&block);
        }
    }
}

impl<T: Tool + ?Sized> Feed<'_, T> {
    /// The current thread stands at `to`.
    #[inline]
    fn arrive(&mut self, to: u64) {
        let Some(exit @ Exit { is_call, from, slot, .. }) = self.current.exit.take() else {
            return;
        };
        if !self.current.probes.is_empty() {
            self.close_probes(exit);
        }
        let transfer = Transfer { thread: self.task.thread, from, to, slot };
        if is_call { self.tool.call(&transfer) } else { self.tool.ret(&transfer) }
    }

    /// A return through a function's slot leaves it; a call that overwrites the slot shows that
    /// it was unwound. Deeper slots may be another stack's, so they alone show nothing.
    fn close_probes(&mut self, exit: Exit) {
        let open = &mut self.current.probes;
        let deeper = open.iter().enumerate().rev().take_while(|(_, it)| it.slot <= exit.slot);
        let Some((first, _)) = deeper.filter(|(_, it)| it.slot == exit.slot).last() else { return };
        for probe in open.drain(first..).rev().filter(|it| it.slot == exit.slot && !exit.is_call) {
            self.tool.leave(&probe, exit.rax, &mut Guest { symbols: &self.symbols, session: None });
        }
    }

    fn stop(&mut self, session: &mut Session, halt: &Halt) -> Result<(), Error> {
        let (thread, registers) = (halt.task.thread, &halt.registers);
        let returned = self.probes.returned(thread, registers);
        let mut guest = Guest { symbols: &self.symbols, session: Some(session) };
        returned.iter().for_each(|probe| self.tool.leave(probe, registers.0[RAX], &mut guest));
        self.arrive(registers.0[RIP]);
        self.probes.await_return(session, (thread, halt.count), registers)?;
        let entered = self.probes.entered(thread, halt.count, registers);
        if let Some(probe) = entered.filter(|probe| self.probes.stops_at(probe)) {
            self.tool.enter(&probe, &mut Guest { symbols: &self.symbols, session: Some(session) });
        }
        Ok(())
    }

    fn event(&mut self, kind: &Kind) {
        match *kind {
            Kind::Start(start) => {
                self.tids.insert(start.task, start.tid);
                self.count = start.count;
                self.switch(start.task);
            }
            Kind::Birth { task, tid, .. } => _ = self.tids.insert(task, tid),
            Kind::Switch(task) => self.switch(task),
            Kind::Death(task) => {
                self.waiting.remove(&task);
                self.tids.remove(&task);
            }
            Kind::Exec { .. } => {
                self.symbols.unmap(0..u64::MAX);
                (self.current.probes, self.waiting) = Default::default();
            }
            Kind::Map { range, source: Some(source), name, .. } if !name.is_empty() => {
                let path = String::from_utf8_lossy(name);
                self.symbols.map(range.range(), source.object, &path, source.offset);
            }
            Kind::Map { range, .. } | Kind::Unmap(range) => self.symbols.unmap(range.range()),
            Kind::Move { range, to } => {
                self.symbols.remap(range.range(), to..to.saturating_add(range.length));
            }
            Kind::Syscall(ref call) if self.task.process == self.process => self.syscall(call),
            _ => {}
        }
    }

    fn switch(&mut self, to: Task) {
        let left = std::mem::take(&mut self.current);
        if self.tids.contains_key(&self.task) {
            self.waiting.insert(self.task, left);
        }
        (self.task, self.current) = (to, self.waiting.remove(&to).unwrap_or_default());
        if to.process == self.process {
            self.tool.switch(to.thread, self.tids.get(&to).copied().unwrap_or(0), self.count);
        }
    }

    fn syscall(&mut self, &event::Syscall { number, arguments, outcome, .. }: &event::Syscall) {
        let result = match outcome {
            Outcome::Returned { result, .. } => Some(result),
            Outcome::Restarted { .. } | Outcome::Replaced | Outcome::Exited => None,
        };
        let call =
            Syscall { thread: self.task.thread, count: self.count, number, arguments, result };
        self.tool.syscall(&call, &Guest { symbols: &self.symbols, session: None });
    }
}
