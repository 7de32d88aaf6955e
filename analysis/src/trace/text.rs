//! The tool that writes accesses or instructions as lines of tab-separated text.

use iced_x86::{Formatter, Instruction, IntelFormatter};
use pinball_format::text::escape;
use pinball_replayer::Error;
use pinball_replayer::tool::{Block, Code, Guest, Tool, Wants};

use super::buffer::Buffer;
use super::filter::Filter;
use super::tracer::{Tracer, Written};
use crate::by_code::ByCode;
use crate::disassembly::formatter;

/// The parts of an instruction's lines that never change: before an access's columns, and after.
struct Text {
    head: String,
    tail: String,
}

pub struct Lines<'a> {
    is_memory: bool,
    filter: &'a Filter,
    buffer: Buffer<'a>,
    formatter: IntelFormatter,
    /// By code and instruction, unless it is filtered out.
    texts: ByCode<Vec<Option<Text>>>,
    written: Written,
}

impl<'a> Lines<'a> {
    /// With `is_memory` each access has a line, and otherwise each instruction.
    pub fn new(is_memory: bool, filter: &'a Filter, mut buffer: Buffer<'a>) -> Self {
        let columns = if is_memory { "address\tsize\tkind\timage" } else { "image\tsymbol\tcode" };
        buffer
            .bytes
            .extend(format!("# count\tthread\tinstruction\t{columns}\tfile address\n").bytes());
        let (formatter, texts, written) = (formatter(), ByCode::default(), Written::default());
        Self { is_memory, filter, buffer, formatter, texts, written }
    }
}

impl Tracer for Lines<'_> {
    fn end_warmup(&mut self) -> u64 {
        self.written.records
    }

    fn finish(self) -> Result<Written, Error> {
        self.buffer.finish().map(|()| self.written)
    }
}

fn name(guest: &Guest, address: u64) -> Option<String> {
    let symbol = guest.symbol(address)?;
    let unnamed = symbol.function().strip_prefix(symbol.image());
    if let Some(start) =
        unnamed.and_then(|it| u64::from_str_radix(it.strip_prefix("+0x")?, 16).ok())
    {
        return Some(format!(
            "{}+{:#x}",
            escape(symbol.image()),
            start.wrapping_add(symbol.offset())
        ));
    }
    Some(match symbol.offset() {
        0 => escape(symbol.function()),
        offset => format!("{}+{offset:#x}", escape(symbol.function())),
    })
}

#[inline]
fn push_decimal(out: &mut Vec<u8>, number: u64) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    out.push(b'\t');
}

/// `write!` would take most of a memory trace's time.
#[inline]
fn push_hex(out: &mut Vec<u8>, number: u64) {
    let digit = |place: u32| b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
    out.extend((0..=(number | 1).ilog2() / 4).rev().map(digit));
    out.push(b'\t');
}

impl Lines<'_> {
    fn describe(&mut self, instruction: &Instruction, guest: &Guest) -> Option<Text> {
        let ip = instruction.ip();
        if !self.filter.admits_code(guest, ip) {
            return None;
        }
        let symbol = guest.symbol(ip);
        let image = symbol.map_or("?".into(), |symbol| escape(symbol.image()));
        let in_file = symbol.map_or("?".into(), |symbol| format!("{:#x}", symbol.file_address()));
        if self.is_memory {
            return Some(Text {
                head: format!("{ip:#x}\t0x"),
                tail: format!("\t{image}\t{in_file}\n"),
            });
        }
        let mut text = format!("{ip:#x}\t{image}\t{}\t", name(guest, ip).unwrap_or("?".into()));
        self.formatter.format(instruction, &mut text);
        if let Some(target) = name(guest, instruction.near_branch_target()) {
            text += &format!(" <{target}>");
        }
        self.filter.admits_bytes(ip, 1).then(|| Text { head: text, tail: format!("\t{in_file}\n") })
    }

    /// Writes a line for one of the block's instructions, unless that is filtered out.
    #[inline]
    fn write(&mut self, block: &Block, index: usize, middle: impl FnOnce(&mut Vec<u8>)) {
        let Some(text) = &self.texts[block.id][index] else { return };
        self.buffer.drain_if_full(block.count);
        push_decimal(&mut self.buffer.bytes, block.count + index as u64);
        push_decimal(&mut self.buffer.bytes, block.thread.into());
        self.buffer.bytes.extend_from_slice(text.head.as_bytes());
        middle(&mut self.buffer.bytes);
        self.buffer.bytes.extend_from_slice(text.tail.as_bytes());
        self.written.records += 1;
    }
}

impl Tool for Lines<'_> {
    fn wants(&self) -> Wants {
        if self.is_memory { Wants::default().accesses() } else { Wants::default().blocks() }
    }

    fn code(&mut self, code: &Code, guest: &Guest) {
        let texts = code.instructions.iter().map(|it| self.describe(it, guest)).collect();
        self.texts.insert(code.id, texts);
    }

    fn block(&mut self, block: &Block) {
        if self.filter.thread.is_some_and(|thread| thread != block.thread) {
            self.written.left_out += block.instructions.len() as u64;
        } else if self.is_memory {
            for access in block.accesses() {
                if self.filter.admits_bytes(access.address, access.size.into()) {
                    self.write(block, access.instruction, |out| {
                        push_hex(out, access.address);
                        push_decimal(out, access.size.into());
                        out.push(if access.is_write { b'W' } else { b'R' });
                    });
                }
            }
        } else {
            (0..block.instructions.len()).for_each(|index| self.write(block, index, |_| {}));
        }
    }

    fn is_done(&self) -> bool {
        self.buffer.has_failed()
    }
}
