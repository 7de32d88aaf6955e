//! Turns what a session reports into the calls of a tool.
//!
//! It follows the current thread, the count and the mappings, so that each call sees them as they
//! were at its moment, although the sandbox has already run on.

use std::collections::HashMap;

use pinball_format::event::{self, Kind, Outcome, Registers, Task};
use pinball_guest::registers::{RAX, RIP};

use super::decode::{Consumer, Exit, ExitKind};
use super::probes::Probes;
use super::{Block, Code, Guest, Probe, Syscall, Tool, Transfer, Wants};
use crate::{Error, Halt, Moment, Session, Symbols};

const EXECUTE: u8 = 4;

/// What a thread has begun.
struct Unfinished {
    /// How it left its last instruction, until it is seen where that led.
    exit: Option<Exit>,
    /// The probed functions that it is in.
    probes: Vec<Probe>,
}

impl Default for Unfinished {
    fn default() -> Self {
        Self { exit: Some(Exit::jump(0)), probes: Vec::new() }
    }
}

pub struct Feed<'a, T: ?Sized> {
    pub tool: &'a mut T,
    pub symbols: &'a mut Symbols,
    pub probes: Probes,
    wants: Wants,
    /// The process that is followed, and its count. A `vfork` child may be current instead.
    process: u32,
    count: u64,
    task: Task,
    current: Unfinished,
    waiting: HashMap<Task, Unfinished>,
    tids: HashMap<Task, u32>,
}

/// Whether an event lets addresses run that may have meant other code before.
pub fn makes_code(kind: &Kind) -> bool {
    match kind {
        Kind::Map { protection, .. } | Kind::Protect { protection, .. } => {
            protection & EXECUTE != 0
        }
        _ => false,
    }
}

impl<T: Tool + ?Sized> Consumer for Feed<'_, T> {
    fn code(&mut self, code: &Code) {
        if self.wants.blocks || self.wants.counts {
            self.tool.code(code, &Guest::running(self.symbols));
        }
    }

    #[inline(always)]
    fn block(&mut self, mut block: Block) {
        if !self.is_ours() {
            return;
        }
        (block.thread, block.count) = (self.task.thread, self.count);
        self.count += block.instructions.len() as u64;
        if self.wants.blocks {
            self.tool.block(&block);
        }
        if self.wants.counts {
            self.ran(block.id, block.instructions.len(), 1);
        }
    }

    fn ran(&mut self, id: usize, instructions: usize, times: u64) {
        if self.is_ours() && self.wants.counted_thread.is_none_or(|it| it == self.task.thread) {
            self.tool.ran(id, instructions, times);
        }
    }

    fn reach(&mut self, rip: u64, count: u64) {
        if self.is_ours() {
            self.count = count;
            self.arrive(rip);
        }
    }

    fn single(&mut self, block: Block, exit: Exit) {
        self.block(block);
        self.current.exit = Some(exit);
    }

    #[inline(always)]
    fn transfer(&mut self, exit @ Exit { kind, from, .. }: Exit, to: u64, count: u64) {
        if !self.is_ours() {
            return;
        }
        self.count = count;
        if !self.current.probes.is_empty() && kind != ExitKind::Jump {
            self.close_probes(exit);
        }
        let (slot, stack_pointer) = (exit.slot(), exit.stack_pointer());
        let transfer = Transfer { thread: self.task.thread, count, from, to, slot, stack_pointer };
        let guest = &Guest::running(self.symbols);
        match kind {
            ExitKind::Call => self.tool.call(&transfer, guest),
            ExitKind::Return => self.tool.ret(&transfer, guest),
            ExitKind::Jump => self.tool.jump(&transfer, guest),
        }
    }
}

impl<'a, T: Tool + ?Sized> Feed<'a, T> {
    pub fn new(
        tool: &'a mut T,
        symbols: &'a mut Symbols,
        mut wants: Wants,
        session: &mut Session,
        start: &Halt,
    ) -> Result<Self, Error> {
        let mut feed = Self {
            tool,
            symbols,
            probes: Probes::new(std::mem::take(&mut wants.functions)),
            wants,
            process: session.process(),
            task: start.task,
            count: start.count.0,
            current: Unfinished::default(),
            waiting: HashMap::new(),
            tids: session.threads()?.iter().map(|thread| (thread.task, thread.tid)).collect(),
        };
        feed.switch(start.task);
        Ok(feed)
    }

    #[inline]
    fn is_ours(&self) -> bool {
        self.task.process == self.process
    }

    /// Where the current thread stood before an event set its registers.
    pub fn last_address(&self) -> u64 {
        self.current.exit.map_or(0, |exit| exit.from)
    }

    /// The current thread stands at `to`.
    pub fn arrive(&mut self, to: u64) {
        if let Some(exit) = self.current.exit.take().filter(|_| self.wants.calls) {
            self.transfer(exit, to, self.count);
        }
    }

    /// A return through a function's slot leaves it; a call that overwrites the slot shows that
    /// it was unwound. Deeper slots may be another stack's, so they alone show nothing.
    fn close_probes(&mut self, exit: Exit) {
        let (open, slot) = (&mut self.current.probes, exit.slot());
        let deeper = open.iter().enumerate().rev().take_while(|(_, it)| it.slot <= slot);
        let Some((first, _)) = deeper.filter(|(_, it)| it.slot == slot).last() else { return };
        let has_returned = |it: &Probe| it.slot == slot && exit.kind == ExitKind::Return;
        for probe in open.drain(first..).rev().filter(has_returned) {
            self.tool.leave(&probe, exit.rax, &mut Guest::running(self.symbols));
        }
    }

    pub fn probe(&mut self, count: u64, registers: &Registers) {
        let probe = self.probes.entered(self.task.thread, count, registers);
        if let Some(probe) = probe.filter(|_| self.is_ours()) {
            self.reach(registers.0[RIP], count);
            self.current.probes.extend((self.wants.calls && !probe.is_inlined).then_some(probe));
            self.tool.enter(&probe, &mut Guest::running(self.symbols));
        }
    }

    /// The sandbox waits at a breakpoint.
    pub fn stop(&mut self, session: &mut Session, halt: &Halt) -> Result<(), Error> {
        if !self.is_ours() {
            return Ok(());
        }
        let (thread, registers) = (halt.task.thread, &halt.registers);
        self.reach(registers.0[RIP], halt.count.0);
        let returned = self.probes.returned(thread, registers);
        let mut guest = Guest { symbols: self.symbols, session: Some(session) };
        returned.iter().for_each(|probe| self.tool.leave(probe, registers.0[RAX], &mut guest));
        self.probes.await_return(session, (thread, halt.count.0), registers)?;
        let entered = self.probes.entered(thread, halt.count.0, registers);
        if let Some(probe) = entered.filter(|probe| self.probes.stops_at(probe)) {
            self.tool.enter(&probe, &mut Guest { symbols: self.symbols, session: Some(session) });
        }
        Ok(())
    }

    pub fn last_name(&mut self, task: Task, name: &[u8]) {
        if task.process == self.process {
            self.tool
                .thread_ended(task.thread, name.split(|&byte| byte == 0).next().unwrap_or(name));
        }
    }

    pub fn event(&mut self, at: Moment, kind: &Kind) {
        self.follow_mappings(at, kind);
        match *kind {
            Kind::Start(start) => {
                self.tids.insert(start.task, start.tid);
                self.count = start.count;
                self.switch(start.task);
            }
            Kind::Birth { task, tid, .. } => _ = self.tids.insert(task, tid),
            Kind::Switch(task) | Kind::UncheckedSwitch(task) => {
                if self.tids.contains_key(&self.task) {
                    self.reach(at.rip.0, at.count.0);
                }
                self.switch(task);
            }
            Kind::Death(task) => {
                self.waiting.remove(&task);
                self.tids.remove(&task);
                self.count = if self.is_ours() { at.count.0 } else { self.count };
            }
            // The thread came to `rip` by itself, and may be sent elsewhere.
            Kind::Registers(_) if self.last_address() != at.rip.0 => {
                self.reach(at.rip.0, at.count.0);
                self.current.exit = Some(Exit::jump(at.rip.0));
            }
            Kind::Signal { number, .. } if self.is_ours() => {
                self.reach(at.rip.0, at.count.0);
                self.tool.interrupted(self.task.thread, at.rip.0);
                self.tool.signal(number, at.count.0);
            }
            Kind::Syscall(ref call) if self.is_ours() => self.syscall(at, call),
            _ if let Some(range) = kind.changed_range() => self.tool.memory_changed(range),
            _ => {}
        }
    }

    fn follow_mappings(&mut self, at: Moment, kind: &Kind) {
        if let Kind::Exec { .. } = kind {
            self.reach(at.rip.0, at.count.0);
            self.current = Unfinished { exit: Some(Exit::jump(at.rip.0)), probes: Vec::new() };
            self.waiting.clear();
        }
        crate::symbols::follow(self.symbols, kind);
        if makes_code(kind) {
            self.tool.code_mapped();
        }
    }

    fn switch(&mut self, to: Task) {
        let left = std::mem::take(&mut self.current);
        if self.tids.contains_key(&self.task) {
            self.waiting.insert(self.task, left);
        }
        (self.task, self.current) = (to, self.waiting.remove(&to).unwrap_or_default());
        if self.is_ours() {
            self.tool.switch(to.thread, self.tids.get(&to).copied().unwrap_or(0), self.count);
        }
    }

    fn syscall(&mut self, at: Moment, call: &event::Syscall) {
        let &event::Syscall { number, arguments, outcome, .. } = call;
        let address = if outcome == Outcome::Replaced {
            self.last_address()
        } else {
            self.reach(at.rip.0, at.count.0);
            at.rip.0
        };
        let result = match outcome {
            Outcome::Returned { result, .. } => Some(result),
            Outcome::Restarted { .. } | Outcome::Replaced | Outcome::Exited => None,
        };
        let (thread, count) = (self.task.thread, at.count.0);
        self.count = count;
        let call = Syscall { thread, count, address, number, arguments, result };
        self.tool.syscall(&call, &Guest::running(self.symbols));
    }
}
