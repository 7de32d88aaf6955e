//! The tool that writes one thread's ChampSim records.

use iced_x86::{FlowControl, InstructionInfoFactory};
use pinball_replayer::tool::{Block, Code, Guest, Tool, Wants};
use pinball_replayer::{Error, Session};

use super::encoder::{Access, Encoder, Template};
use crate::by_code::ByCode;
use crate::trace::buffer::{Buffer, Written};
use crate::trace::filter::Filter;

/// Even, so that a long `rep` is split between repetitions.
const MOST_ACCESSES_AT_ONCE: usize = 4096;

struct Records<'a> {
    filter: &'a Filter,
    buffer: Buffer<'a>,
    encoder: Encoder,
    thread: Option<u32>,
    factory: InstructionInfoFactory,
    /// By code and instruction; `None` for what is filtered out.
    templates: ByCode<Vec<Option<Template>>>,
    accesses: Vec<Access>,
    /// A conditional branch that waits for the thread's next block, which shows if it was taken.
    undecided: Option<Template>,
    left_out: u64,
}

pub fn write<'a>(
    session: &mut Session,
    until: Option<u64>,
    filter: &'a Filter,
    buffer: Buffer<'a>,
) -> Result<Written, Error> {
    let mut tool = Records {
        filter,
        buffer,
        encoder: Encoder::default(),
        thread: filter.thread,
        factory: InstructionInfoFactory::new(),
        templates: ByCode::default(),
        accesses: Vec::new(),
        undecided: None,
        left_out: 0,
    };
    if session.run_tool(&mut tool, until)?.is_some() {
        let mut threads = session.threads()?.into_iter();
        let traced = threads
            .find(|it| (it.task.process, Some(it.task.thread)) == (session.process(), tool.thread));
        tool.decide(traced.map_or(0, |thread| thread.registers.pc().0));
    }
    tool.buffer.finish()?;
    Ok(Written { records: tool.encoder.records(), left_out: tool.left_out })
}

impl Records<'_> {
    #[inline]
    fn decide(&mut self, next: u64) {
        if let Some(branch) = self.undecided.take() {
            self.encoder.append(&branch, &[], next, &mut self.buffer.bytes);
        }
    }
}

impl Tool for Records<'_> {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        let templates = code.instructions.iter().map(|it| {
            (self.filter.admits_code(guest, it.ip()) && self.filter.admits_bytes(it.ip(), 1))
                .then(|| Template::new(it, &mut self.factory))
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
            // As in Pin's tracer, a prefetch is a load that nothing waits for.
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

    fn is_done(&self) -> bool {
        self.buffer.has_failed()
    }
}
