//! The tool for formats that hold one thread's instructions, each with its accesses.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory};
use pinball_replayer::Error;
use pinball_replayer::tool::{Block, Code, Guest, Tool, Wants};

use super::buffer::Buffer;
use super::filter::Filter;
use super::tracer::{Tracer, Written};
use crate::by_code::ByCode;

/// Even, so that a long `rep` is split between repetitions.
const MOST_ACCESSES_AT_ONCE: usize = 4096;

/// One use of memory. An instruction that modifies memory has a read and a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub address: u64,
    pub is_write: bool,
}

/// A format's way to write instructions.
pub trait Encode {
    /// All that the records of one instruction have in common.
    type Template: Clone;

    /// `instruction` was decoded from `bytes` at its own address. What its records need to come
    /// before them is appended to `out`.
    fn template(
        &mut self,
        instruction: &Instruction,
        bytes: &[u8],
        factory: &mut InstructionInfoFactory,
        out: &mut Vec<u8>,
    ) -> Self::Template;

    /// Appends the record of one run of an instruction, or one for each repetition of a `rep`.
    /// `accesses` are in the order in which they happened, and a prefetch is a read. A long `rep`
    /// may come in several calls. `next` is the next address after a conditional branch.
    fn append(&mut self, it: &Self::Template, accesses: &[Access], next: u64, out: &mut Vec<u8>);

    /// How many records it has made.
    fn records(&self) -> u64;
}

pub struct OneThread<'a, E: Encode> {
    encoder: E,
    filter: &'a Filter,
    buffer: Buffer<'a>,
    thread: Option<u32>,
    factory: InstructionInfoFactory,
    /// By code and instruction; `None` for what is filtered out.
    templates: ByCode<Vec<Option<E::Template>>>,
    accesses: Vec<Access>,
    /// A conditional branch that waits for the thread's next address, which shows if it was taken.
    undecided: Option<E::Template>,
    left_out: u64,
}

impl<'a, E: Encode> OneThread<'a, E> {
    pub fn new(encoder: E, filter: &'a Filter, buffer: Buffer<'a>) -> Self {
        let (templates, accesses, undecided, left_out) = Default::default();
        let (thread, factory) = (filter.thread, InstructionInfoFactory::new());
        Self { encoder, filter, buffer, thread, factory, templates, accesses, undecided, left_out }
    }

    #[inline]
    fn decide(&mut self, next: u64) {
        if let Some(branch) = self.undecided.take() {
            self.encoder.append(&branch, &[], next, &mut self.buffer.bytes);
        }
    }
}

impl<E: Encode> Tool for OneThread<'_, E> {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        let templates = code.encodings().map(|(it, bytes)| {
            (self.filter.admits_code(guest, it.ip()) && self.filter.admits_bytes(it.ip(), 1)).then(
                || self.encoder.template(it, bytes, &mut self.factory, &mut self.buffer.bytes),
            )
        });
        let templates = templates.collect();
        self.templates.insert(code.id, templates);
    }

    fn block(&mut self, block: &Block) {
        if *self.thread.get_or_insert(block.thread) != block.thread {
            self.left_out += block.instructions.len() as u64;
            return;
        }
        self.decide(block.instructions[0].ip());
        let (mut accesses, last) = (block.accesses().peekable(), block.instructions.len() - 1);
        for (index, template) in self.templates[block.id][..=last].iter().enumerate() {
            let Some(template) = template else {
                while accesses.next_if(|it| it.instruction == index).is_some() {}
                continue;
            };
            if index == last
                && block.instructions[last].flow_control() == FlowControl::ConditionalBranch
            {
                self.undecided = Some(template.clone());
                break;
            }
            self.accesses.clear();
            // As in Pin's tracers, a prefetch is a load that nothing waits for.
            let prefetch = block.prefetches().find(|it| it.instruction == index);
            self.accesses
                .extend(prefetch.map(|it| Access { address: it.address, is_write: false }));
            while let Some(access) = accesses.next_if(|it| it.instruction == index) {
                if self.accesses.len() == MOST_ACCESSES_AT_ONCE {
                    self.encoder.append(template, &self.accesses, 0, &mut self.buffer.bytes);
                    self.accesses.clear();
                    self.buffer.drain_if_full(block.count);
                }
                self.accesses.push(Access { address: access.address, is_write: access.is_write });
            }
            self.encoder.append(template, &self.accesses, 0, &mut self.buffer.bytes);
        }
        self.buffer.drain_if_full(block.count);
    }

    fn interrupted(&mut self, thread: u32, address: u64) {
        self.stands_at(thread, address);
    }

    fn is_done(&self) -> bool {
        self.buffer.has_failed()
    }
}

impl<E: Encode> Tracer for OneThread<'_, E> {
    fn stands_at(&mut self, thread: u32, address: u64) {
        if self.thread == Some(thread) {
            self.decide(address);
        }
    }

    fn end_warmup(&mut self) -> u64 {
        self.encoder.records()
    }

    fn finish(mut self) -> Result<Written, Error> {
        self.decide(0);
        let written =
            Written { records: self.encoder.records(), warmup: 0, left_out: self.left_out };
        self.buffer.finish().map(|()| written)
    }
}
