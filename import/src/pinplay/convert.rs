//! Converts PinPlay's records, in the scheduled order, to events.

use std::ops::Range;
use std::path::Path;

use pinball_format::event::{
    Assignment, Ending, Event, Kind, ObjectId, Outcome, OutputData, Source, Start, Syscall, Task,
};
use pinball_format::limits::MAX_PIECE_BYTES;
use pinball_format::{Manifest, WriteOptions, Writer};

use super::calls::{Call, Probe};
use super::error::ImportError;
use super::log::Log;
use super::memory::{Pages, range_of};
use super::schedule::Turn;
use super::step::{Action, RIP, Step, result_of};

/// PinPlay stores no protections.
const READ_WRITE_EXECUTE: u8 = 7;
/// The length of both `syscall` and `rdtsc`.
const INSTRUCTION_BYTES: u8 = 2;
const UNKNOWN_CALL: Call = Call { number: u64::MAX, arguments: [0; 6] };

struct Converter<'a, 'p> {
    log: &'a Log,
    writer: &'a mut Writer,
    probe: Option<&'p mut dyn Probe>,
    current: usize,
    /// For each thread, the steps and instructions that are already converted.
    reached: Vec<Turn>,
    /// The process's count, and how many of those instructions are in no event yet.
    count: u64,
    unlogged: u64,
    outputs: u64,
    /// The current thread has exited, and dies at the next switch.
    exited: bool,
    living: usize,
    ending: Ending,
}

/// Writes `log` as a region pinball. PinPlay stores neither output nor exit status, so without a
/// `probe` the region replays exactly but has neither.
pub fn import(
    log: &Log,
    dir: &Path,
    options: WriteOptions,
    probe: Option<&mut dyn Probe>,
) -> Result<Manifest, ImportError> {
    let mut writer = Writer::create(dir, log.header.clone(), options)?;
    if let Err(error) = convert(log, &mut writer, probe) {
        writer.abandon();
        return Err(error);
    }
    Ok(writer.finish(None)?)
}

fn convert(
    log: &Log,
    writer: &mut Writer,
    probe: Option<&mut dyn Probe>,
) -> Result<(), ImportError> {
    store_pages(log, writer)?;
    let mut converter = Converter {
        log,
        writer,
        probe,
        current: 0,
        reached: vec![Turn::default(); log.threads.len()],
        count: 0,
        unlogged: 0,
        outputs: 0,
        exited: false,
        living: 1,
        ending: Ending::Unrecorded,
    };
    converter.start()?;
    log.turns.iter().try_for_each(|turn| converter.take(turn))?;
    converter.emit(Kind::End(converter.ending))
}

fn source_of(range: &Range<u64>, address: u64) -> Source {
    Source { object: ObjectId::of(&range.start.to_le_bytes()), offset: address - range.start }
}

/// Stores the last copy of each page, joining neighbours so that they compress together.
fn store_pages(log: &Log, writer: &mut Writer) -> Result<(), ImportError> {
    let mut pages = Pages::open(&log.basename)?;
    let (mut start, mut run) = (Source { object: ObjectId(0), offset: 0 }, Vec::new());
    for ordinal in 0.. {
        let Some(address) = pages.advance()? else { break };
        let is_last = log.last_copies.get(&address) == Some(&ordinal);
        let Some(range) = range_of(&log.ranges, address).filter(|_| is_last) else { continue };
        let at = source_of(range, address);
        let follows = at == Source { offset: start.offset + run.len() as u64, ..start };
        if !follows || run.len() == MAX_PIECE_BYTES {
            writer.store_piece(start.object, start.offset, &std::mem::take(&mut run))?;
            start = at;
        }
        run.extend_from_slice(&pages.bytes);
    }
    Ok(writer.store_piece(start.object, start.offset, &run)?)
}

fn task(thread: usize) -> Task {
    Task { process: 0, thread: thread as u32 }
}

impl Converter<'_, '_> {
    fn emit(&mut self, kind: Kind) -> Result<(), ImportError> {
        let ran = std::mem::take(&mut self.unlogged);
        if kind.completes_instruction() {
            self.count += 1;
            self.reached[self.current].count += 1;
        }
        Ok(self.writer.append(0, &Event { ran, at_call: false, digest: None, kind })?)
    }

    fn start(&mut self) -> Result<(), ImportError> {
        let (log, first) = (self.log, &self.log.threads[0]);
        let components = log.threads.iter().fold(0, |all, thread| all | thread.state.components);
        let tid = first.totals.tid;
        let start = Start { task: task(0), tid, count: 0, forked: false, chain: 0, components };
        self.emit(Kind::Start(start))?;
        for range in &log.ranges {
            let (source, protection) = (Some(source_of(range, range.start)), READ_WRITE_EXECUTE);
            self.emit(Kind::Map { range: range.clone().into(), protection, source, name: b"" })?;
        }
        self.emit(Kind::Registers(first.state.general))?;
        self.emit(Kind::Vectors(first.state.vectors()))?;
        (1..log.first_threads).try_for_each(|thread| self.bear(thread))?;
        self.emit(Kind::Ready)
    }

    fn bear(&mut self, child: usize) -> Result<(), ImportError> {
        let thread = &self.log.threads[child];
        let (tid, registers) = (thread.totals.tid, thread.state.general);
        self.living += 1;
        self.emit(Kind::Birth { task: task(child), tid, count: self.count, registers })?;
        self.emit(Kind::Switch(task(child)))?;
        self.emit(Kind::Vectors(thread.state.vectors()))?;
        self.emit(Kind::Switch(task(self.current)))
    }

    fn take(&mut self, turn: &Turn) -> Result<(), ImportError> {
        if turn.thread != self.current {
            self.emit(Kind::Switch(task(turn.thread)))?;
            if std::mem::take(&mut self.exited) {
                self.emit(Kind::Death(task(self.current)))?;
            }
            self.current = turn.thread;
        }
        let done = std::mem::replace(&mut self.reached[turn.thread].steps, turn.steps);
        let steps = &self.log.threads[turn.thread].steps[done..turn.steps];
        steps.iter().try_for_each(|step| self.step(step))?;
        self.run_to(turn.count);
        turn.child.map_or(Ok(()), |child| self.bear(child))
    }

    fn run_to(&mut self, count: u64) {
        let ran = count - std::mem::replace(&mut self.reached[self.current].count, count);
        self.unlogged += ran;
        self.count += ran;
    }

    fn step(&mut self, step: &Step) -> Result<(), ImportError> {
        self.run_to(step.instruction - 1);
        match step.action {
            Action::Wait { .. } => Ok(()),
            Action::Inject { address, value, size } => {
                self.emit(Kind::Write { address, data: &value.to_le_bytes()[..size.into()] })
            }
            Action::Rdtsc(ref results) => {
                let results = std::array::from_fn(|index| results.get(index).copied());
                self.emit(Kind::Instruction { name: "rdtsc", length: INSTRUCTION_BYTES, results })
            }
            Action::Syscall { ref results, .. } => self.syscall(results).map(drop),
            Action::Exit { address } => self.exit(address),
        }
    }

    fn exit(&mut self, address: u64) -> Result<(), ImportError> {
        let value = address.wrapping_add(INSTRUCTION_BYTES.into());
        let call = self.syscall(&[Assignment { register: RIP, value }])?;
        self.exited = true;
        self.living -= 1;
        if let Some((status, whole_process)) = call.exit()
            && (whole_process || (self.living == 0 && self.ending == Ending::Unrecorded))
        {
            self.ending = Ending::Code(status);
        }
        Ok(())
    }

    /// Under Pin a call left `rcx` and `r11` alone, so the registers are set one by one.
    fn syscall(&mut self, results: &[Assignment]) -> Result<Call, ImportError> {
        let (mut call, mut arity, mut outputs) = (UNKNOWN_CALL, 0, Vec::new());
        if let Some(probe) = self.probe.as_deref_mut() {
            (call, arity) = (Call::at(probe, self.count, self.current as u32)?, 6);
            if let Some(written @ 1..) = result_of(results) {
                outputs = call.output(probe, written as u64)?;
            }
        }
        for (stream, span) in outputs {
            self.outputs += 1;
            let (sequence, data) = (self.outputs, OutputData::Memory(span));
            self.emit(Kind::Output { sequence, stream, data })?;
            self.emit(Kind::Written(span.length))?;
        }
        results.iter().try_for_each(|&result| self.emit(Kind::Register(result)))?;
        let (Call { number, arguments }, outcome) = (call, Outcome::Replaced);
        self.emit(Kind::Syscall(Syscall { number, arity, arguments, path: b"", outcome }))?;
        Ok(call)
    }
}
