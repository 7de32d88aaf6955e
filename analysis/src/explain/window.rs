//! Every instruction of a short stretch, with the memory that it used.

use std::ops::Range;

use iced_x86::Instruction;
use pinball_replayer::Error;
use pinball_replayer::tool::{Block, Guest, Syscall, Tool, Wants};

use super::past::Past;

/// An instruction that has completed.
#[derive(Clone)]
pub struct Ran {
    /// The count before it.
    pub count: u64,
    pub thread: u32,
    pub instruction: Instruction,
    /// Each spans all such accesses, and is empty if there are none.
    pub read: Range<u64>,
    pub written: Range<u64>,
}

#[derive(Default)]
pub struct Window {
    pub counts: Range<u64>,
    /// One for each count.
    pub ran: Vec<Ran>,
    /// What the kernel wrote or mapped, each before the instruction at this count completed.
    pub changes: Vec<(u64, Range<u64>)>,
    /// The count at which each signal's handler began, and the count of each `rt_sigreturn`.
    pub signals: Vec<u64>,
    pub signal_returns: Vec<u64>,
}

impl Window {
    /// The `length` instructions before `end`, or as many as the program has run.
    pub fn before(past: &mut Past, end: u64, length: u64) -> Result<Self, Error> {
        let start = end.saturating_sub(length).max(past.first_count());
        let mut window = Self { counts: start..start, ..Self::default() };
        if start < end {
            past.show(start..end, &mut window)?;
        }
        Ok(window)
    }

    /// Those before `count`, the latest first.
    pub fn back_from(&self, count: u64) -> impl Iterator<Item = &Ran> {
        self.ran[..self.ran.partition_point(|it| it.count < count)].iter().rev()
    }
}

impl Tool for Window {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn block(&mut self, block: &Block) {
        let (first, thread) = (self.ran.len(), block.thread);
        let numbered = block.instructions.iter().zip(block.count..);
        self.ran.extend(numbered.map(|(&instruction, count)| Ran {
            count,
            thread,
            instruction,
            read: 0..0,
            written: 0..0,
        }));
        self.counts.end = block.count + block.instructions.len() as u64;
        block.accesses().for_each(|access| {
            let ran = &mut self.ran[first + access.instruction];
            let span = if access.is_write { &mut ran.written } else { &mut ran.read };
            let (start, end) = (access.address, access.address.saturating_add(access.size.into()));
            *span =
                if span.is_empty() { start..end } else { span.start.min(start)..span.end.max(end) };
        });
    }

    fn memory_changed(&mut self, range: Range<u64>) {
        self.changes.push((self.counts.end, range));
    }

    fn signal(&mut self, _: u8, count: u64) {
        self.signals.push(count);
    }

    fn syscall(&mut self, call: &Syscall, _: &Guest) {
        self.signal_returns
            .extend((call.number as i64 == libc::SYS_rt_sigreturn).then_some(call.count));
    }
}
