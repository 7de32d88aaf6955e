//! Checks an event against the guest's state, and applies it.
//!
//! The events are a stranger's: one that cannot be applied ends the run as a divergence.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::fmt::Debug;
use core::ops::Range;

use linux_raw_sys::general::{MAP_NORESERVE, MAP_PRIVATE};
use pinball_engine::access::is_repeated;
use pinball_engine::memory::{Area, Denied, EXECUTE, WRITE};
use pinball_engine::sys;
use pinball_engine::vector::VectorState;
use pinball_engine::{SavedVectors, Stop};
use pinball_format::digest::Chain;
use pinball_format::event::{
    Assignment, Event, Kind, Outcome, OutputData, Source, Span, Start, Syscall, Task, Waiting,
};
use pinball_format::wire;
use pinball_guest::registers::{RAX, RCX, Registers, flags};
use pinball_guest::{Count, GuestAddr, GuestRange};
use pinball_protocol::{Goal, MAX_MESSAGE, MOST_BYTES_AT_ONCE, Output, Reason, Reply};
use pinball_runtime::convert::place_vectors;

use crate::names;
use crate::replay::{Progress, Replay, Thread, diverged};

const MOST_LOADED_AT_ONCE: u64 = MOST_BYTES_AT_ONCE as u64;
/// A longer output is sent on in parts.
const MOST_OUTPUT_AT_ONCE: usize = MAX_MESSAGE / 8;

fn impossible<E: Debug>(what: &'static str) -> impl Fn(E) -> Reason {
    move |error| diverged(what, "one that can be done", format!("{error:x?}"))
}

fn nonempty(range: Span) -> Progress<Range<GuestAddr>> {
    Some(range.addresses())
        .filter(|range| !range.is_empty())
        .ok_or_else(|| diverged("a range", "some pages", "none"))
}

impl Replay {
    /// Adds the event to the digest, and compares what it says about the present state.
    #[inline]
    pub fn check(&mut self, event: &Event) -> Progress {
        if let Kind::Syscall(call) = &event.kind {
            self.check_syscall(call)?;
        }
        if event.kind.is_checked() {
            self.chain
                .add_registers(&self.machine.cpu.registers.general, self.machine.cpu.registers.rip);
        }
        if let Kind::Output { sequence, stream, data } = event.kind {
            let bytes = self.gather(data)?;
            if !matches!(data, OutputData::Inline(_)) {
                self.chain.add_bytes(&bytes);
            }
            self.check_digest(event)?;
            self.send_output(self.task, u64::MAX);
            let (process, count) = (self.task.process, self.machine.cpu.count);
            self.current()?.output = Some((Output { process, count, sequence, stream }, bytes));
        }
        if matches!(event.kind, Kind::Start(_)) { Ok(()) } else { self.check_digest(event) }
    }

    #[inline]
    fn check_digest(&self, event: &Event) -> Progress {
        match event.digest {
            Some(recorded) if recorded != self.chain.0 => Err(diverged(
                "the digest of registers and output",
                format!("{recorded:#018x}"),
                format!("{:#018x}", self.chain.0),
            )),
            _ => Ok(()),
        }
    }

    #[inline]
    fn check_syscall(&self, call: &Syscall) -> Progress {
        let registers = &self.machine.cpu.registers;
        if call.outcome == Outcome::Replaced {
            return Ok(());
        } else if call.number != registers.general[RAX] {
            return Err(diverged("the system call's number", call.number, registers.general[RAX]));
        }
        let mut pairs = call
            .arguments
            .into_iter()
            .zip(registers.syscall_arguments())
            .take(call.arity.into())
            .enumerate();
        pairs.find(|(_, (recorded, actual))| recorded != actual).map_or(
            Ok(()),
            |(index, (recorded, actual))| {
                let subject = format!("argument {} of system call {}", index + 1, call.number);
                Err(diverged(&subject, format!("{recorded:#x}"), format!("{actual:#x}")))
            },
        )
    }

    fn check_waiting(&self, recorded: Waiting) -> Progress {
        let actual = Waiting::of(&self.machine.cpu.registers);
        let show = |it: Waiting| format!("{} with {:x?}", it.number, it.arguments);
        match recorded == actual {
            true => Ok(()),
            false => Err(diverged("the system call that waits", show(recorded), show(actual))),
        }
    }

    fn gather(&mut self, data: OutputData) -> Progress<Vec<u8>> {
        let mut bytes = Vec::new();
        match data {
            OutputData::Inline(inline) => bytes.extend(inline),
            OutputData::Memory(span) => self.read_onto(span, &mut bytes)?,
            OutputData::Scattered(pairs) => {
                for &[start, length] in pairs.as_chunks().0.as_chunks().0 {
                    let (start, length) = (u64::from_le_bytes(start), u64::from_le_bytes(length));
                    self.read_onto(Span { start, length }, &mut bytes)?;
                }
            }
        }
        Ok(bytes)
    }

    fn read_onto(&mut self, span: Span, bytes: &mut Vec<u8>) -> Progress {
        let start = bytes.len();
        let end = start.saturating_add(span.length as usize);
        if end > 4 * MAX_MESSAGE {
            return Err(diverged(
                "an output's length",
                format!("at most {}", 4 * MAX_MESSAGE),
                end,
            ));
        }
        bytes.resize(end, 0);
        loop {
            match self.machine.memory.read(GuestAddr(span.start), &mut bytes[start..]) {
                Err(Denied::Hidden(address)) => self.space.touch(address, &mut self.machine.memory),
                result => return result.map_err(impossible("reading memory")),
            }
        }
    }

    /// Sends the first `written` bytes of a task's pending output.
    fn send_output(&mut self, task: Task, written: u64) {
        let unsent = self.threads.get_mut(&task).and_then(|thread| thread.output.take());
        if let Some((output, mut bytes)) = unsent {
            bytes.truncate(written as usize);
            // Even an empty output is sent: it closes a gap in the sequence.
            for data in bytes.chunks(MOST_OUTPUT_AT_ONCE).chain(bytes.is_empty().then_some(&[][..]))
            {
                self.channel.send(&Reply::Output(output, data));
            }
        }
    }

    /// Sends the outputs whose results were never logged. They are taken to have gone out whole.
    pub fn send_unfinished_outputs(&mut self, process: Option<u32>) {
        let of_process =
            self.threads.iter().filter(|(task, _)| process.is_none_or(|it| it == task.process));
        let mut unfinished: Vec<_> = of_process
            .filter_map(|(task, thread)| Some((thread.output.as_ref()?.0.sequence, *task)))
            .collect();
        unfinished.sort_unstable();
        unfinished.into_iter().for_each(|(_, task)| self.send_output(task, u64::MAX));
    }

    fn current(&mut self) -> Progress<&mut Thread> {
        self.threads
            .get_mut(&self.task)
            .ok_or_else(|| diverged("the current thread", "a live one", "none"))
    }

    #[inline]
    pub fn apply(&mut self, kind: &Kind, goal: &Goal) -> Progress {
        match *kind {
            Kind::Syscall(ref call) => return self.complete_syscall(call),
            Kind::Write { address, data } => self.write(GuestAddr(address), data)?,
            Kind::Written(length) => {
                self.send_output(self.task, length);
                if goal.outputs {
                    return Err(Reason::Output);
                }
            }
            Kind::Instruction { length, results, .. } => {
                self.retire();
                self.machine.cpu.registers.rip =
                    self.machine.cpu.registers.rip.wrapping_add(length.into());
                results.into_iter().flatten().try_for_each(|result| self.assign(result))?;
            }
            Kind::Transcendental { length, fsw, ftw, results } => {
                self.retire();
                let cpu = &mut self.machine.cpu;
                cpu.registers.rip = cpu.registers.rip.wrapping_add(length.into());
                cpu.set_x87_top(fsw, ftw, results.as_chunks().0);
            }
            Kind::Start(start) => self.start(start),
            Kind::Chain(value) => self.chain = Chain(value),
            Kind::Ready => self.become_ready(),
            Kind::Exec { path, .. } => return self.replace_program(path),
            Kind::Birth { task, tid, count, registers } => {
                if self.threads.keys().all(|other| other.process != task.process) {
                    self.counts.insert(task.process, Count(count));
                }
                let (registers, mut vectors) =
                    (Registers::from_words(registers.0), Box::new(SavedVectors::EMPTY));
                self.machine.cpu.save_vectors(&mut vectors);
                let name = self.current().map(|parent| parent.name).unwrap_or_default();
                self.threads.insert(task, Thread { tid, name, registers, vectors, output: None });
            }
            Kind::Name { task, name } => {
                self.threads
                    .entry(task)
                    .and_modify(|it| it.name = names::collect(name.iter().copied()));
            }
            Kind::Switch(task) | Kind::UncheckedSwitch(task) => self.switch(task)?,
            Kind::Death(task) => {
                self.send_output(task, u64::MAX);
                self.threads.remove(&task);
                if task.process != self.owner {
                    return Err(Reason::LeftStream(task.process));
                }
            }
            Kind::Fork { process } => return Err(Reason::Forked(process)),
            Kind::End(ending) => {
                self.send_unfinished_outputs(
                    Some(self.task.process).filter(|&it| it != self.owner),
                );
                return Err(Reason::Ended(self.task.process, ending));
            }
            Kind::Registers(registers) => {
                (self.machine.cpu.registers, self.is_past_breakpoint) =
                    (Registers::from_words(registers.0), false);
            }
            Kind::Register(assignment) => self.assign(assignment)?,
            Kind::Vectors(ref vectors) => {
                let state = place_vectors(vectors)
                    .ok_or("too many bytes")
                    .map_err(impossible("setting vectors"))?;
                self.machine.cpu.set_vectors(&state);
            }
            Kind::Map { range, protection, source, name } => {
                self.map(nonempty(range)?, protection, source, name)?;
                if goal.code && protection & EXECUTE != 0 {
                    return Err(Reason::Code);
                }
            }
            Kind::Unmap(_) | Kind::Protect { .. } | Kind::Move { .. } | Kind::Discard(_) => {
                self.change_mapping(kind)?
            }
            Kind::Load { range, source } => self.load(range.addresses(), source)?,
            Kind::Copy { range, from } => {
                let bytes = self.gather(OutputData::Memory(Span { start: from, ..range }))?;
                self.write(GuestAddr(range.start), &bytes)?
            }
            Kind::PartialRepeat { remaining } => self.repeat_partly(remaining)?,
            Kind::Signal { number, .. } if goal.signals => return Err(Reason::Signal(number)),
            Kind::Waiting(call) => self.check_waiting(call)?,
            Kind::Commit { flags: recorded } => {
                let rflags = &mut self.machine.cpu.registers.rflags;
                *rflags = *rflags & !flags::STATUS | u64::from(recorded) & flags::STATUS;
            }
            Kind::Stretch => self.has_begun_stretch = true,
            Kind::Signal { .. }
            | Kind::Handover { .. }
            | Kind::Unborn { .. }
            | Kind::Output { .. }
            | Kind::Progress
            | Kind::Checkpoint
            | Kind::Origin { .. }
            | Kind::Inherited(_)
            | Kind::Note { .. } => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn retire(&mut self) {
        self.is_past_breakpoint = false;
        self.machine.retire();
        if self.machine.observer.is_trace_full() {
            self.send_trace();
        }
    }

    #[inline]
    fn complete_syscall(&mut self, call: &Syscall) -> Progress {
        self.retire();
        if let Some((tid, name)) = self.renamings.follow(call, &self.machine.memory) {
            let is_meant =
                |task: &Task, it: &Thread| tid.map_or(*task == self.task, |tid| it.tid == tid);
            let meant = self.threads.iter_mut().filter(|(task, it)| is_meant(task, it));
            meant.for_each(|(_, thread)| thread.name = name);
        }
        let registers = &mut self.machine.cpu.registers;
        match call.outcome {
            Outcome::Returned { result, r11 } => {
                registers.pass_syscall(r11);
                registers.general[RAX] = result as u64;
            }
            Outcome::Restarted { r11 } => {
                registers.pass_syscall(r11);
                registers.rip = registers.rip.wrapping_sub(2);
            }
            Outcome::Exited => registers.rip = registers.rip.wrapping_add(2),
            Outcome::Replaced => {}
        }
        self.written_by_kernel.take().map_or(Ok(()), |address| Err(Reason::Watch(address)))
    }

    pub fn assign(&mut self, Assignment { register, value }: Assignment) -> Progress {
        let word = self.machine.cpu.registers.word_mut(register.into());
        *word.ok_or_else(|| diverged("a register's number", "0 to 19", register))? = value;
        Ok(())
    }

    fn start(&mut self, start: Start) {
        let name = self.current().map(|parent| parent.name).unwrap_or_default();
        (self.task, self.owner, self.chain, self.is_ready) =
            (start.task, start.task.process, Chain(start.chain), false);
        (self.machine.cpu.count, self.machine.cpu.components) =
            (Count(start.count), start.components & 0xe7 | 3);
        self.counts.clear();
        self.choose_counts();
        self.keep_only_current(start.tid, name);
        if !start.forked {
            self.machine.cpu.set_vectors(&VectorState::INITIAL);
        }
    }

    fn become_ready(&mut self) {
        self.is_ready = true;
        let answer = self.channel.ask(&Reply::NeedLeftOut);
        self.space
            .leave_out(wire::decode(answer.supply()).map_or(Vec::new(), |(ranges, _)| ranges));
    }

    fn keep_only_current(&mut self, tid: u32, name: names::Name) {
        let thread = Thread {
            tid,
            name,
            registers: Registers::default(),
            vectors: Box::new(SavedVectors::EMPTY),
            output: None,
        };
        self.threads = [(self.task, thread)].into();
    }

    fn replace_program(&mut self, path: &[u8]) -> Progress {
        self.announced = false;
        self.send_unfinished_outputs(None);
        let tid = self.current()?.tid;
        self.keep_only_current(tid, names::of_program(path));
        self.clear_memory()?;
        self.machine.cpu.set_vectors(&VectorState::INITIAL);
        Err(Reason::Replaced)
    }

    pub fn clear_memory(&mut self) -> Progress {
        self.machine.memory.unmap(&GuestAddr::USER).map_err(impossible("clearing memory"))?;
        self.space.unmap(&GuestAddr::USER);
        self.machine.flush();
        Ok(())
    }

    pub fn switch(&mut self, to: Task) -> Progress {
        if let Some(thread) = self.threads.get_mut(&self.task) {
            thread.registers = self.machine.cpu.registers;
            self.machine.cpu.save_vectors(&mut thread.vectors);
        }
        let thread = self
            .threads
            .get(&to)
            .ok_or_else(|| diverged("the next thread", "a live one", to.thread))?;
        self.machine.cpu.registers = thread.registers;
        self.machine.cpu.restore_vectors(&thread.vectors);
        if to.process != self.task.process {
            self.counts.insert(self.task.process, self.machine.cpu.count);
            self.machine.cpu.count = self.counts.remove(&to.process).unwrap_or_default();
        }
        (self.task, self.is_past_breakpoint) = (to, false);
        self.choose_counts();
        Ok(())
    }

    fn map(
        &mut self,
        range: Range<GuestAddr>,
        protection: u8,
        source: Option<Source>,
        name: &[u8],
    ) -> Progress {
        let area = Area {
            protection: protection & 7,
            hidden: source.is_some() && self.space.is_tracking(),
        };
        let filled = source.map_or(Ok(range.start), |it| self.map_object(&range, area, it))?;
        let memory = &mut self.machine.memory;
        if filled < range.end {
            memory
                .map(filled..range.end, area, sys::FRESH, None)
                .map_err(impossible("a mapping"))?;
        }
        if let (Some(Source { object, offset }), EXECUTE) = (source, protection & (EXECUTE | WRITE))
        {
            memory.set_origin(range.clone(), object.0 as u64, offset);
        }
        self.note_change(&range);
        self.space.map(range, source, name);
        Ok(())
    }

    /// Maps an object at the start of `range`, and returns how far it reaches.
    fn map_object(
        &mut self,
        range: &Range<GuestAddr>,
        area: Area,
        source: Source,
    ) -> Progress<GuestAddr> {
        let answer = self.channel.ask(&Reply::NeedObject(source.object));
        let size = answer.supply().try_into().map_or(0, u64::from_le_bytes);
        let end = range.end.min(range.start.saturating_add(size.saturating_sub(source.offset)));
        let fd = answer.fd.ok_or("no descriptor").map_err(impossible("mapping an object"))?;
        let (flags, file) = (MAP_PRIVATE | MAP_NORESERVE, Some((fd, source.offset)));
        let mapped = (end > range.start)
            .then(|| self.machine.memory.map(range.start..end, area, flags, file));
        sys::close(fd);
        mapped.transpose().map(|_| end).map_err(impossible("mapping an object"))
    }

    fn change_mapping(&mut self, kind: &Kind) -> Progress {
        if let Kind::Unmap(range) | Kind::Discard(range) | Kind::Move { range, .. } = *kind {
            self.note_change(&range.addresses());
        }
        if let Kind::Move { range, to } = *kind {
            self.note_change(&GuestAddr(to).span(range.length));
        }
        let memory = &mut self.machine.memory;
        let changed = match *kind {
            Kind::Unmap(range) => {
                memory.unmap(&nonempty(range)?).map(|()| self.space.unmap(&range.addresses()))
            }
            Kind::Protect { range, protection } => {
                memory.protect(&nonempty(range)?, protection & 7)
            }
            Kind::Move { range, to } => memory
                .relocate(&range.addresses(), GuestAddr(to))
                .map(|()| self.space.relocate(&range.addresses(), GuestAddr(to))),
            Kind::Discard(range) => memory
                .discard(&nonempty(range)?)
                .map(|()| self.space.discard(&range.addresses(), memory)),
            _ => Ok(()),
        };
        changed.map_err(impossible("a change of mapping"))
    }

    #[inline]
    fn write(&mut self, address: GuestAddr, data: &[u8]) -> Progress {
        self.machine.memory.poke(address, data).map_err(impossible("a write"))?;
        let range = address.span(data.len() as u64);
        self.note_change(&range);
        self.space.write(range);
        Ok(())
    }

    /// Takes note that an event changes what `range` holds.
    #[inline]
    fn note_change(&mut self, range: &Range<GuestAddr>) {
        self.written_by_kernel = self.written_by_kernel.or(self.machine.observer.watched_in(range));
    }

    fn load(&mut self, range: Range<GuestAddr>, source: Source) -> Progress {
        for address in range.steps(MOST_LOADED_AT_ONCE) {
            let at = Source { offset: source.offset.wrapping_add(address - range.start), ..source };
            let length = (range.end - address).min(MOST_LOADED_AT_ONCE) as u32;
            let answer = self.channel.ask(&Reply::NeedBytes(at, length));
            self.machine.memory.poke(address, answer.supply()).map_err(impossible("a load"))?;
        }
        self.note_change(&range);
        self.space.write(range);
        Ok(())
    }

    /// Runs just the repetitions that completed before a recorded fault. Running into the fault
    /// again would not do, since CPUs differ in how far they get before it.
    fn repeat_partly(&mut self, remaining: u64) -> Progress {
        let (before, count) = (self.machine.cpu.registers, self.machine.cpu.count);
        self.machine.cpu.registers.general[RCX] = before.general[RCX].saturating_sub(remaining);
        loop {
            let ran = self.machine.decode().and_then(|instruction| {
                if is_repeated(&instruction) {
                    self.machine.run_natively(&instruction)
                } else {
                    Err(Stop::Limit)
                }
            });
            match ran {
                Ok(()) => break,
                Err(Stop::Hidden(address)) => self.space.touch(address, &mut self.machine.memory),
                Err(_) => {
                    return Err(diverged(
                        "an interrupted string instruction",
                        "one that can begin",
                        "none",
                    ));
                }
            }
        }
        let registers = &mut self.machine.cpu.registers;
        (registers.rip, registers.general[RCX], self.machine.cpu.count) =
            (before.rip, remaining, count);
        Ok(())
    }
}
