//! A replay that goes back and forth, and the questions that can be asked where it stands.

use std::ops::Range;
use std::rc::Rc;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use pinball_format::Exit;
use pinball_format::describe::syscall_name;
use pinball_format::event::Registers;
use pinball_guest::GuestRange;
use pinball_guest::registers::{RAX, RDI, SYSCALL_ARGUMENTS};
use pinball_replayer::history::{CHECKPOINT_MEMORY, History, Signal, Stop, Traps};
use pinball_replayer::tool::{self, Guest, Tool};
use pinball_replayer::{
    Client, Condition, Count, Error, Frame, GuestAddr, Mapping, Symbols, Thread, Watchpoint,
    backtrace,
};

use super::report::{Moment, Role, Step};
use crate::callers::{CallStack, Caller};
use crate::subject::Subject;

/// The frames that are unwound. Of more than twice `FRAMES_KEPT`, only both ends get names.
const MOST_FRAMES: usize = 1 << 19;
const FRAMES_KEPT: usize = 100;
/// Within so many instructions, starting other cores does not pay.
const NEAR: u64 = 1 << 27;
const LONGEST_INSTRUCTION: usize = 15;

pub struct Past<'a> {
    history: History,
    /// They follow the moves.
    pub symbols: Symbols,
    mappings: Vec<Mapping>,
    /// The thread that the last move was about.
    thread: u32,
    last_count: u64,
    debug: String,
    client: &'a mut dyn Client,
}

/// Traps that let every signal pass.
pub fn no_traps() -> Traps {
    Traps { passed_signals: (1..=64).collect(), ..Traps::default() }
}

pub fn watch(range: Range<u64>) -> Watchpoint {
    Watchpoint { range: GuestAddr(range.start)..GuestAddr(range.end), reads: false, writes: true }
}

impl<'a> Past<'a> {
    /// Covers the process's last program.
    pub fn open(
        subject: &Subject,
        debug: String,
        client: &'a mut dyn Client,
    ) -> Result<Self, Error> {
        let (recording, last_count) = (&subject.recording, subject.process.instructions);
        let history = History::open(
            recording,
            subject.index(),
            Count(last_count),
            CHECKPOINT_MEMORY,
            client,
        )?;
        let (symbols, mappings) = (recording.symbols(), Vec::new());
        Ok(Self { history, symbols, mappings, thread: 0, last_count, debug, client })
    }

    pub fn first_count(&self) -> u64 {
        self.history.program().counts.start().0
    }

    pub fn count(&self) -> u64 {
        self.history.position().count.0
    }

    pub fn thread(&self) -> u32 {
        self.thread
    }

    /// The count just before the last instruction that a thread has completed by `count`.
    pub fn last_instruction(&self, thread: u32, count: u64) -> Option<u64> {
        let found = self.history.timeline().last_instruction(thread, Count(count));
        found.map(|it| it.0).filter(|&it| it >= self.first_count())
    }

    /// The count from which the current thread has run `length` instructions by `count`, or its first.
    pub fn back_by_own(&self, mut length: u64, mut count: u64) -> u64 {
        let turns = self.history.timeline().turns_before(Count(count));
        for (_, turn) in turns.filter(|it| it.0 == self.thread) {
            count = turn.start.0.max(turn.end.0.saturating_sub(length));
            length -= turn.end.0 - count;
            if length == 0 {
                break;
            }
        }
        count
    }

    fn arrived(&mut self, stop: Stop) -> Result<Stop, Error> {
        self.thread = self.history.thread();
        self.mappings = self.history.session().mappings()?;
        self.history.session().update_symbols(&mut self.symbols)?;
        Ok(stop)
    }

    /// Goes to just before the exit or the fatal signal, and returns that signal.
    pub fn go_to_end(&mut self, exit: Option<Exit>) -> Result<Option<Signal>, Error> {
        if let Some(Exit::Code(_)) = exit {
            return self.go_before(self.last_count.saturating_sub(1)).map(|()| None);
        }
        let stop = self.history.seek(Count(self.last_count).into(), self.client)?;
        self.arrived(stop).map(|_| self.history.signal())
    }

    /// Goes to just before the instruction after `count`, whose thread is then the current one.
    pub fn go_before(&mut self, count: u64) -> Result<(), Error> {
        let position = self.history.timeline().before_instruction(Count(count));
        let stop = self.history.seek(position, self.client)?;
        self.arrived(stop).map(drop)
    }

    /// Goes to just after an instruction, with its thread as the current one.
    pub fn go_after(&mut self, count: u64, thread: u32) -> Result<(), Error> {
        let stop = self.history.seek(Count(count + 1).into(), self.client)?;
        self.arrived(stop).map(|_| self.thread = thread)
    }

    pub fn back(&mut self, traps: &Traps) -> Result<Stop, Error> {
        let stop = self.history.back(traps, self.client)?;
        self.arrived(stop)
    }

    /// Goes on to a breakpoint or a watchpoint, and says whether one came before `end`.
    pub fn forward(&mut self, traps: &Traps, end: u64) -> Result<bool, Error> {
        loop {
            match self.history.forward_until(traps, Count(end), self.client)? {
                Stop::End | Stop::Interrupted => return Ok(false),
                _ if self.count() >= end => return Ok(false),
                stop @ (Stop::Breakpoint | Stop::Watch(_)) => {
                    return self.arrived(stop).map(|_| true);
                }
                _ => {}
            }
        }
    }

    /// The same for a watchpoint, whose next hit is looked for on all cores if it is not near.
    pub fn forward_to_watch(&mut self, watch: &Watchpoint, end: u64) -> Result<bool, Error> {
        let traps = Traps { watchpoints: vec![watch.clone()], ..no_traps() };
        let near = end.min(self.count().saturating_add(NEAR));
        if self.forward(&traps, near)? {
            return Ok(true);
        } else if near == end {
            return Ok(false);
        }
        // A hit in the last instruction has not been reported.
        self.go_before(near - 1)?;
        match self.history.next_watch(traps.watchpoints.clone(), Count(end), self.client)? {
            Some(Count(hit)) if hit < end => self.go_before(hit)?,
            _ => return Ok(false),
        }
        self.forward(&traps, end)
    }

    pub fn signal(&self) -> Option<Signal> {
        self.history.signal()
    }

    /// Breakpoints at the functions of these names, for calls whose first argument is in a range.
    pub fn calls_of(&self, names: &[impl AsRef<str>], argument: Option<Range<u64>>) -> Traps {
        let entries = names.iter().flat_map(|name| self.symbols.find(name.as_ref()));
        let entries = entries.filter(|it| !it.is_inlined && !it.is_resolver);
        let breakpoints = Vec::from_iter(entries.map(|it| GuestAddr(it.address)));
        let condition = argument.map(|range| Condition::register_within(RDI, range));
        let conditions = breakpoints.iter().filter_map(|&at| Some((at, vec![condition.clone()?])));
        Traps { conditions: conditions.collect(), breakpoints, ..no_traps() }
    }

    /// Goes back to the last of [`Self::calls_of`], and says whether there was one.
    pub fn back_to_call(
        &mut self,
        names: &[impl AsRef<str>],
        argument: Option<Range<u64>>,
    ) -> Result<bool, Error> {
        let traps = self.calls_of(names, argument);
        Ok(!traps.breakpoints.is_empty() && self.back(&traps)? == Stop::Breakpoint)
    }

    /// Goes back to just before the last write to a range, and says whether there was one.
    pub fn back_to_write(&mut self, range: Range<u64>) -> Result<bool, Error> {
        let traps = Traps { watchpoints: vec![watch(range)], ..no_traps() };
        Ok(matches!(self.back(&traps)?, Stop::Watch(_)))
    }

    /// Shows a tool these counts. The symbols are then those at their end.
    pub fn show(&mut self, counts: Range<u64>, tool: &mut impl Tool) -> Result<(), Error> {
        let stop = self.history.seek(Count(counts.start).into(), self.client)?;
        self.arrived(stop)?;
        // Questions about these instructions follow.
        self.history.checkpoint()?;
        let copy = &mut self.history.session().fork()?;
        tool::run_with_symbols(copy, &mut self.symbols, tool, Some(Count(counts.end))).map(drop)
    }

    pub fn threads(&mut self) -> Result<Vec<Thread>, Error> {
        let session = self.history.session();
        let (process, all) = (session.process(), session.threads()?);
        Ok(all.into_iter().filter(|it| it.task.process == process).collect())
    }

    /// Those of the current thread.
    pub fn registers(&mut self) -> Result<Registers, Error> {
        let current = self.threads()?.into_iter().find(|it| it.task.thread == self.thread);
        Ok(current.map(|it| it.registers).unwrap_or_default())
    }

    /// As many bytes as can be read.
    pub fn read(&mut self, address: u64, length: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; length as usize];
        let length = self.history.session().read_memory(GuestAddr(address), &mut bytes)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// A number of up to eight bytes. What cannot be read is 0.
    pub fn number(&mut self, address: u64, size: u64) -> Result<u64, Error> {
        let bytes = self.read(address, size.min(8))?;
        Ok(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub fn instruction(&mut self, address: u64) -> Result<Instruction, Error> {
        let bytes = self.read(address, LONGEST_INSTRUCTION as u64)?;
        Ok(Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode())
    }

    /// The name and the arguments of the system call that a thread stands at.
    pub fn syscall_at(
        &mut self,
        registers: &Registers,
    ) -> Result<Option<(&'static str, [u64; 6])>, Error> {
        let is_call = self.instruction(registers.pc().0)?.mnemonic() == Mnemonic::Syscall;
        let arguments = SYSCALL_ARGUMENTS.map(|register| registers.0[register]);
        Ok(is_call.then(|| (syscall_name(registers.0[RAX]), arguments)))
    }

    pub fn mapping(&self, address: u64) -> Option<&Mapping> {
        self.mappings.iter().find(|it| it.range.addresses().raw().contains(&address))
    }

    /// Whether an address has all of some `PROT_` bits.
    pub fn permits(&self, address: u64, rights: i32) -> bool {
        self.mapping(address).is_some_and(|it| i32::from(it.protection) & rights == rights)
    }

    /// The variable at an address, or else the address.
    pub fn place(&self, address: u64) -> String {
        self.symbols.variable_at(address).unwrap_or_else(|| format!("{address:#x}"))
    }

    pub fn frames(&mut self, registers: &Registers, most: usize) -> Result<Vec<Frame>, Error> {
        backtrace(self.history.session(), &self.symbols, registers, most.min(MOST_FRAMES))
    }

    pub fn stack(&mut self, registers: &Registers) -> Result<CallStack, Error> {
        let frames = self.frames(registers, MOST_FRAMES)?;
        let name = |frame: &Frame| match self.permits(frame.address(), libc::PROT_EXEC) {
            true => Caller::at(&Guest::running(&self.symbols), frame.address()),
            false => vec![Caller { function: format!("{:#x}", frame.pc), ..Caller::default() }],
        };
        let (inner, rest) = frames.split_at(frames.len().min(FRAMES_KEPT));
        let (left_out, outer) = rest.split_at(rest.len().saturating_sub(FRAMES_KEPT));
        let function = format!("[{} more frames]", left_out.len());
        let gap = (!left_out.is_empty()).then(|| Caller { function, ..Caller::default() });
        let all = inner.iter().flat_map(name).chain(gap).chain(outer.iter().flat_map(name));
        Ok(CallStack(all.map(Rc::new).collect()))
    }

    /// Where the current thread stands.
    pub fn moment(&mut self) -> Result<Moment, Error> {
        let (count, thread, registers) = (self.count(), self.thread, self.registers()?);
        let debug = format!("{} --start {count}", self.debug);
        Ok(Moment { count, thread, stack: self.stack(&registers)?, debug })
    }

    pub fn step(&mut self, kind: Role, what: impl Into<String>) -> Result<Step, Error> {
        Ok(Step { kind, what: what.into(), at: self.moment()? })
    }
}
