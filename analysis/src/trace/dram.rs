//! What reaches the memory behind a last-level cache, as text for Ramulator and DRAMsim3.
//!
//! All threads share the cache, for code and data. It allocates on a write and writes back, so a
//! miss is a read, and the eviction of a changed line is a write. Addresses are the guest's own.

use std::io::Write;

use pinball_replayer::Error;
use pinball_replayer::tool::{Block, Code, Guest, Tool, Wants};
use serde::{Deserialize, Serialize};

use super::buffer::Buffer;
use super::filter::Filter;
use super::tracer::{Tracer, Written};
use crate::by_code::ByCode;
use crate::cache::{Cache, LINE_BYTES, Lookup, lines};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dram {
    pub cache_bytes: u64,
    pub syntax: DramSyntax,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DramSyntax {
    /// `LD 0x1000` and `ST 0x1000`
    Ramulator,
    /// The instructions since the last miss, its address, and that of any line written back.
    RamulatorCpu,
    /// `0x1000 READ 7` and `0x1000 WRITE 7`, with one cycle for each instruction.
    Dramsim3,
}

pub struct Misses<'a> {
    syntax: DramSyntax,
    filter: &'a Filter,
    buffer: Buffer<'a>,
    cache: Cache,
    /// By code and instruction: whether its misses are written.
    admitted: ByCode<Vec<bool>>,
    is_warming: bool,
    /// The instructions since the warm-up, and how many had run after the last miss.
    instructions: u64,
    after_last_miss: u64,
    written: Written,
}

impl<'a> Misses<'a> {
    pub fn new(Dram { cache_bytes, syntax }: Dram, filter: &'a Filter, buffer: Buffer<'a>) -> Self {
        let (admitted, is_warming, instructions, after_last_miss, written) = Default::default();
        let cache = Cache::new(cache_bytes);
        Self {
            syntax,
            filter,
            buffer,
            cache,
            admitted,
            is_warming,
            instructions,
            after_last_miss,
            written,
        }
    }

    /// `index` is that of the block's instruction.
    #[inline]
    fn access(&mut self, block: &Block, index: usize, line: u64, is_write: bool) {
        if let Lookup::Miss(written_back) = self.cache.access(line, is_write)
            && !self.is_warming
            && self.admitted[block.id][index]
            && self.filter.admits_bytes(line * LINE_BYTES, LINE_BYTES)
        {
            self.write(self.instructions + index as u64, line, written_back);
            self.buffer.drain_if_full(block.count);
        }
    }

    fn write(&mut self, at: u64, read: u64, written_back: Option<u64>) {
        let (read, back) = (read * LINE_BYTES, written_back.map(|line| line * LINE_BYTES));
        let gap = at.saturating_sub(std::mem::replace(&mut self.after_last_miss, at + 1));
        let out = &mut self.buffer.bytes;
        let (written, lines) = match (self.syntax, back) {
            (DramSyntax::Ramulator, None) => (writeln!(out, "LD {read:#x}"), 1),
            (DramSyntax::Ramulator, Some(back)) => (writeln!(out, "LD {read:#x}\nST {back:#x}"), 2),
            (DramSyntax::RamulatorCpu, None) => (writeln!(out, "{gap} {read}"), 1),
            (DramSyntax::RamulatorCpu, Some(back)) => (writeln!(out, "{gap} {read} {back}"), 1),
            (DramSyntax::Dramsim3, None) => (writeln!(out, "{read:#x} READ {at}"), 1),
            (DramSyntax::Dramsim3, Some(back)) => {
                (writeln!(out, "{read:#x} READ {at}\n{back:#x} WRITE {at}"), 2)
            }
        };
        written.expect("a vector takes all that is written to it");
        self.written.records += lines;
    }
}

impl Tool for Misses<'_> {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        let admitted = code.instructions.iter().map(|it| self.filter.admits_code(guest, it.ip()));
        self.admitted.insert(code.id, admitted.collect());
    }

    fn block(&mut self, block: &Block) {
        let length = block.instructions.len();
        if self.filter.thread.is_some_and(|thread| thread != block.thread) {
            self.written.left_out += length as u64;
            return;
        }
        let (start, end) = (block.instructions[0].ip(), block.instructions[length - 1].next_ip());
        lines(start, end.wrapping_sub(start)).for_each(|line| self.access(block, 0, line, false));
        // A prefetch comes first, since it is early by its nature.
        block.prefetches().for_each(|it| self.access(block, 0, it.address / LINE_BYTES, false));
        block.accesses().for_each(|it| {
            for line in lines(it.address, it.size.into()) {
                self.access(block, it.instruction, line, it.is_write);
            }
        });
        self.instructions += if self.is_warming { 0 } else { length as u64 };
    }

    fn is_done(&self) -> bool {
        self.buffer.has_failed()
    }
}

impl Tracer for Misses<'_> {
    fn begin_warmup(&mut self) {
        self.is_warming = true;
    }

    fn end_warmup(&mut self) -> u64 {
        self.is_warming = false;
        0
    }

    fn finish(self) -> Result<Written, Error> {
        self.buffer.finish().map(|()| self.written)
    }
}
