//! The tool that writes one thread's ChampSim records.

use iced_x86::{FlowControl, InstructionInfoFactory};
use pinball_replayer::tool::{Block, Code, Guest, Tool, Wants};
use pinball_replayer::{Error, Session};

use super::champsim::{Access, RECORD_BYTES, Template};
use super::records::{Filter, Output, Written, keep};

/// Even, so that a long `rep` is split between repetitions.
const MOST_ACCESSES_AT_ONCE: usize = 4096;

struct Records<'a> {
    filter: &'a Filter,
    output: Output<'a>,
    thread: Option<u32>,
    factory: InstructionInfoFactory,
    /// By code and instruction; `None` for what is filtered out.
    templates: Vec<Vec<Option<Template>>>,
    accesses: Vec<Access>,
    /// A conditional branch, whose way the thread's next block will show.
    undecided: Option<Template>,
    left_out: u64,
}

pub(super) fn write<'a>(
    session: &mut Session,
    until: Option<u64>,
    filter: &'a Filter,
    output: Output<'a>,
) -> Result<Written, Error> {
    let mut tool = Records {
        filter,
        output,
        thread: filter.thread,
        factory: InstructionInfoFactory::new(),
        templates: Vec::new(),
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
    tool.output.finish()?;
    Ok(Written { records: tool.output.bytes / RECORD_BYTES as u64, left_out: tool.left_out })
}

impl Records<'_> {
    #[inline]
    fn decide(&mut self, next: u64) {
        if let Some(branch) = self.undecided.take() {
            branch.append(&[], next, &mut self.output.buffer);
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
        keep(&mut self.templates, code.id, templates);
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
            while let Some(access) = accesses.next_if(|it| it.instruction == index) {
                if self.accesses.len() == MOST_ACCESSES_AT_ONCE {
                    template.append(&self.accesses, 0, &mut self.output.buffer);
                    self.accesses.clear();
                    self.output.drain_if_full(block.count);
                }
                self.accesses.push(Access { address: access.address, is_write: access.is_write });
            }
            template.append(&self.accesses, 0, &mut self.output.buffer);
        }
        self.output.drain_if_full(block.count);
    }

    fn is_done(&self) -> bool {
        self.output.failure.is_some()
    }
}
