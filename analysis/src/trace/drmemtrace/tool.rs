//! The tool that turns each thread's blocks into entries.

use std::collections::BTreeMap;
use std::io;

use iced_x86::{Instruction, OpKind};
use pinball_replayer::Error;
use pinball_replayer::tool::{Access, Block, Code, Guest, Syscall, Tool, Wants};
use syscalls::x86_64::Sysno;

use super::entry::{self, Marker, Type, push, push_marker};
use super::files::Files;
use crate::by_code::ByCode;
use crate::trace::filter::Filter;
use crate::trace::tracer::{Tracer, Written};

const BATCH_BYTES: usize = 256 << 10;
/// The id of the process, and of its thread 0. DynamoRIO takes 0 for none.
const FIRST_ID: u64 = 1;
/// Timestamps are microseconds, and must not be 0.
const INSTRUCTIONS_PER_MICROSECOND: u64 = 1000;

#[derive(Default)]
struct Definition {
    bytes: Box<[u8]>,
    /// For each thread that has run it, how many of its instructions have had their encoding.
    encoded: Vec<(u32, usize)>,
}

/// A branch whose entry needs the thread's next address. It is written just before that
/// instruction's, as in DynamoRIO's own traces, even if other threads run in between.
#[derive(Default)]
struct Undecided {
    branch: Option<Instruction>,
    /// The entries of its encoding and of its accesses.
    before: Vec<u8>,
    after: Vec<u8>,
}

#[derive(Default)]
struct Thread {
    number: u32,
    /// Those that are not yet passed on.
    entries: Vec<u8>,
    undecided: Undecided,
    /// Where its next instruction lies unless the kernel steps in.
    expected: Option<u64>,
    /// Its last instruction was `rt_sigreturn`.
    has_left_handler: bool,
}

pub struct Threads<'a> {
    filter: &'a Filter,
    files: &'a mut dyn Files,
    progress: &'a mut dyn FnMut(u64),
    failure: Option<io::Error>,
    definitions: ByCode<Definition>,
    /// The thread that ran last, unless it has ended, and the others that are alive.
    current: Option<Thread>,
    others: BTreeMap<u32, Thread>,
    timestamp: u64,
    /// The number of the system call whose instruction comes next.
    syscall: Option<u64>,
    written: Written,
}

impl<'a> Threads<'a> {
    pub fn new(
        filter: &'a Filter,
        files: &'a mut dyn Files,
        progress: &'a mut dyn FnMut(u64),
    ) -> Self {
        let (failure, definitions, current, others, timestamp, syscall, written) =
            Default::default();
        Self {
            filter,
            files,
            progress,
            failure,
            definitions,
            current,
            others,
            timestamp,
            syscall,
            written,
        }
    }

    fn pass_on(&mut self, thread: &mut Thread) {
        if self.failure.is_none() && !thread.entries.is_empty() {
            self.failure = self.files.write(thread.id(), &thread.entries).err();
        }
        thread.entries.clear();
    }

    /// Makes a thread the current one, with a timestamp that is later than any before.
    #[cold]
    fn switch_to(&mut self, number: u32, count: u64) {
        if let Some(mut last) = self.current.take() {
            self.pass_on(&mut last);
            last.entries.shrink_to_fit();
            self.others.insert(last.number, last);
        }
        let mut thread = self.others.remove(&number).unwrap_or_else(|| {
            let mut new = Thread { number, ..Thread::default() };
            let id = new.id();
            entry::push_thread_header(&mut new.entries, id, FIRST_ID);
            new
        });
        self.timestamp = (self.timestamp + 1).max(count / INSTRUCTIONS_PER_MICROSECOND);
        push_marker(&mut thread.entries, Marker::Timestamp, self.timestamp);
        push_marker(&mut thread.entries, Marker::Cpu, number.into());
        self.current = Some(thread);
    }

    fn end(&mut self, mut thread: Thread) {
        thread.decide(None);
        let id = thread.id();
        push(&mut thread.entries, Type::ThreadExit, 4, id);
        self.pass_on(&mut thread);
        if self.failure.is_none() {
            self.failure = self.files.close(id).err();
        }
    }

    fn thread(&mut self, number: u32) -> Option<&mut Thread> {
        self.current.as_mut().filter(|it| it.number == number).or(self.others.get_mut(&number))
    }
}

impl Definition {
    /// How many of its instructions have had their encoding in a thread's trace. From now on that
    /// is at least `length`.
    #[inline]
    fn encode_for(&mut self, thread: u32, length: usize) -> usize {
        match self.encoded.iter_mut().find(|(own, _)| *own == thread) {
            Some((_, encoded)) => std::mem::replace(encoded, length.max(*encoded)),
            None => {
                self.encoded.push((thread, length));
                0
            }
        }
    }
}

impl Thread {
    fn id(&self) -> u64 {
        FIRST_ID + u64::from(self.number)
    }

    /// Writes the branch that has led to `next`.
    #[inline]
    fn decide(&mut self, next: Option<u64>) {
        let Some(branch) = self.undecided.branch.take() else { return };
        let (mut kind, next) = (Type::of(&branch), next.unwrap_or(branch.next_ip()));
        self.entries.append(&mut self.undecided.before);
        match kind {
            Type::TakenJump if next != branch.near_branch_target() => kind = Type::UntakenJump,
            Type::IndirectJump | Type::IndirectCall | Type::Return => {
                push_marker(&mut self.entries, Marker::BranchTarget, next);
            }
            _ => {}
        }
        push(&mut self.entries, kind, branch.len() as u16, branch.ip());
        self.entries.append(&mut self.undecided.after);
        self.expected = Some(next);
    }

    /// The thread is about to run the instruction at `address`.
    #[inline]
    fn arrive(&mut self, address: u64) {
        self.decide(Some(address));
        let has_left_handler = std::mem::take(&mut self.has_left_handler);
        match self.expected.replace(address) {
            Some(from) if has_left_handler => {
                push_marker(&mut self.entries, Marker::KernelReturn, from)
            }
            Some(from) if from != address => {
                push_marker(&mut self.entries, Marker::KernelEvent, from)
            }
            _ => {}
        }
    }

    /// Writes a block's instructions, of which the first `encoded` need no encoding. A `rep` may
    /// be of any length, so `drain` is called now and then.
    #[inline]
    fn run(
        &mut self,
        block: &Block,
        code: &[u8],
        encoded: usize,
        mut drain: impl FnMut(&mut Vec<u8>),
    ) {
        let (start, mut accesses) = (block.instructions[0].ip(), block.accesses().peekable());
        self.arrive(start);
        for (index, it) in block.instructions.iter().enumerate() {
            let is_branch =
                index + 1 == block.instructions.len() && Type::of(it) != Type::Instruction;
            if index >= encoded {
                let out = if is_branch { &mut self.undecided.before } else { &mut self.entries };
                entry::push_encoding(out, &code[(it.ip() - start) as usize..][..it.len()]);
            }
            if is_branch {
                self.undecided.branch = Some(*it);
                return accesses.for_each(|access| push_access(&mut self.undecided.after, access));
            }
            push(&mut self.entries, Type::Instruction, it.len() as u16, it.ip());
            if let Some(prefetch) = block.prefetches().find(|own| own.instruction == index) {
                push(&mut self.entries, Type::of_prefetch(it), 1, prefetch.address);
            }
            let mut done = 0;
            while let Some(access) = accesses.next_if(|own| own.instruction == index) {
                if done != 0 && it.is_string_instruction() && done % string_operands(it) == 0 {
                    drain(&mut self.entries);
                    push(&mut self.entries, Type::NoFetch, it.len() as u16, it.ip());
                }
                push_access(&mut self.entries, access);
                done += 1;
            }
            self.expected = Some(it.next_ip());
        }
    }
}

/// The accesses of each repetition.
fn string_operands(instruction: &Instruction) -> usize {
    instruction.op_kinds().filter(|&kind| kind != OpKind::Register).count()
}

#[inline]
fn push_access(out: &mut Vec<u8>, access: Access) {
    let kind = if access.is_write { Type::Write } else { Type::Read };
    push(out, kind, access.size as u16, access.address);
}

impl Tool for Threads<'_> {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn code(&mut self, code: &Code, _: &Guest) {
        self.definitions
            .insert(code.id, Definition { bytes: code.bytes.into(), encoded: Vec::new() });
    }

    fn syscall(&mut self, call: &Syscall, _: &Guest) {
        self.syscall = Some(call.number);
    }

    fn block(&mut self, block: &Block) {
        let (length, syscall) = (block.instructions.len(), self.syscall.take());
        if self.filter.thread.is_some_and(|thread| thread != block.thread) {
            self.written.left_out += length as u64;
            return;
        } else if self.current.as_ref().is_none_or(|thread| thread.number != block.thread) {
            self.switch_to(block.thread, block.count);
        }
        let Some(thread) = &mut self.current else { return };
        let (id, definition) = (thread.id(), &mut self.definitions[block.id]);
        let mut drain = |entries: &mut Vec<u8>| {
            if entries.len() >= BATCH_BYTES {
                self.failure = self.failure.take().or_else(|| self.files.write(id, entries).err());
                entries.clear();
                (self.progress)(block.count);
            }
        };
        let encoded = definition.encode_for(block.thread, length);
        thread.run(block, &definition.bytes, encoded, &mut drain);
        drain(&mut thread.entries);
        self.written.records += length as u64;
        if let Some(number) = syscall {
            push_marker(&mut thread.entries, Marker::Syscall, number);
            thread.has_left_handler = number == Sysno::rt_sigreturn as u64;
            if let Some(thread) = self.current.take_if(|_| number == Sysno::exit as u64) {
                self.end(thread);
            }
        }
    }

    fn interrupted(&mut self, thread: u32, address: u64) {
        self.thread(thread).into_iter().for_each(|thread| thread.arrive(address));
    }

    fn is_done(&self) -> bool {
        self.failure.is_some()
    }
}

impl Tracer for Threads<'_> {
    fn stands_at(&mut self, thread: u32, address: u64) {
        self.thread(thread).into_iter().for_each(|thread| thread.decide(Some(address)));
    }

    fn end_warmup(&mut self) -> u64 {
        self.written.records
    }

    fn finish(mut self) -> Result<Written, Error> {
        let others = std::mem::take(&mut self.others).into_values();
        self.current.take().into_iter().chain(others).for_each(|thread| self.end(thread));
        let finished = self.failure.map_or_else(|| self.files.finish(), Err);
        finished.map(|()| self.written).map_err(Error::Output)
    }
}
