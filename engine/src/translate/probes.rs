//! Emits what an [`Observer`](crate::observe::Observer) asks for. Nothing here saves the flags:
//! the sequences leave them alone, or stand where they are dead.

use alloc::vec::Vec;
use core::ops::Range;

use iced_x86::{Instruction, Mnemonic, Register, RflagsBits};

use super::item::Item;
use super::segments::Segment;
use super::writer::Writer;
use crate::access::Operand;
use crate::cache::Fixup;
use crate::classify::{Addresses, Class, general_number};
use crate::emit::{Host, MOVZX_BYTE, MOVZX_WORD, Mem, R10, RAX, Size};
use crate::layout::low;
use crate::observe::{BRANCH, Blocks, Capture, LINE_BYTES, Position, SMALL_ACCESS};

/// Instructions on `dword [rip + x]`, which is the shortest form, and is encoded like a branch.
const INCREMENT: &[u8] = &[0xff, 0x05];
const LOAD_R10D: &[u8] = &[0x44, 0x8b, 0x15];
const STORE_R10D: &[u8] = &[0x44, 0x89, 0x15];

/// A segment that is being observed.
pub(super) struct OpenBlock {
    first: usize,
    /// The item before which it is counted, its counter, and whether the flags are dead there.
    counted_before: Option<(usize, u32, bool)>,
    /// The words of its trace record that are still to be written, the next one last.
    captures: Vec<Capture>,
    /// After those comes a word for its conditional branch.
    has_outcome: bool,
}

/// Whether it overwrites all that an `inc` before it has changed, without reading any of it.
fn hides_increment(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    const CHANGED: u32 =
        RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;
    let defined = instruction.rflags_modified() & !instruction.rflags_undefined();
    matches!(instruction.mnemonic(), Test | And | Or | Xor)
        || defined & !instruction.rflags_read() & CHANGED == CHANGED
            && !instruction.is_string_instruction()
}

/// Starts a segment's record in the trace:
///
/// ```text
/// mov r10, [cursor]
/// mov qword [r10], id
/// lea r10, [r10 + record_size]
/// mov [cursor], r10
/// ```
pub(super) fn open_block(writer: &mut Writer, segment: &Segment) -> Option<OpenBlock> {
    if !writer.observer.is_active() || writer.plan.kind.is_single() {
        return None;
    }
    let (first, items) = (segment.items.start, &writer.plan.items[segment.items.clone()]);
    let (pc, end) = (items[0].instruction.pc(), items[items.len() - 1].instruction.next_pc());
    let code = &writer.code[pc.page_offset() as usize..][..(end - pc) as usize];
    let instructions = items.iter().map(|item| &item.instruction);
    let position = position_of(writer, segment);
    let (id, mut captures) = writer.observer.add_block(position, instructions, (pc, code));
    if writer.observer.mode.are_traced() {
        load_cursor(writer);
        writer.out().store_value(Size::Wide, Mem::based(R10, 0), id);
        advance_cursor(writer, 1 + captures.len());
    }
    let is_modelled = writer.observer.mode.are_modelled();
    let has_outcome = is_modelled && items[items.len() - 1].class == Class::Branch;
    let fetched = match writer.observer.mode {
        Blocks::ModelledWithReuse { .. } => fetched_lines(writer, segment),
        _ => 0..0,
    };
    let captured = captures.len() + usize::from(has_outcome);
    let words = (fetched.end - fetched.start) as usize + captured;
    if is_modelled && words > 0 {
        load_cursor(writer);
        for (offset, line) in (0..).step_by(8).zip(fetched) {
            store_word(writer, offset, line * LINE_BYTES);
        }
        advance_cursor(writer, words);
        writer.observer.recorded_at(writer.cache.code.here(), captured as u8);
    }
    captures.reverse();
    let counted_before = (writer.observer.counts_blocks() && segment.ends_group()).then(|| {
        let last = &items[items.len() - 1];
        let has_unknown_odds = last.class == Class::Branch && last.exit_odds.is_none();
        let counter = writer.observer.add_counter(id, has_unknown_odds && writer.plan.is_linked());
        let dead = dead_flags_in(writer, items);
        (first + dead.unwrap_or(0), counter, dead.is_some())
    });
    Some(OpenBlock { first, counted_before, captures, has_outcome })
}

/// The lines of a segment's code, but for one that the segment before it has just used.
fn fetched_lines(writer: &Writer, segment: &Segment) -> Range<u64> {
    let (items, Range { start, end }) = (&writer.plan.items, segment.items.clone());
    let pc = items[start].instruction.pc();
    let follows =
        start > 0 && !items[start].is_label && items[start - 1].instruction.next_pc() == pc;
    let first = if follows { pc.0.div_ceil(LINE_BYTES) } else { pc.0 / LINE_BYTES };
    first..items[end - 1].instruction.next_pc().0.div_ceil(LINE_BYTES)
}

fn position_of(writer: &Writer, segment: &Segment) -> Position {
    let onwards = &writer.plan.items[segment.items.end - 1..];
    let transfer = onwards.iter().find(|it| it.class != Class::Plain);
    Position {
        host: writer.cache.code.here(),
        name: transfer.unwrap_or(&onwards[onwards.len() - 1]).instruction.pc(),
        opens_fragment: segment.items.start == 0,
        before: (segment.items.start - segment.group.start) as u8,
        group_length: segment.group.len() as u8,
    }
}

/// The first item before which an `inc` may clobber the flags.
///
/// In a linked fragment that item may be one that can fault, and would then show wrong flags. That
/// does no harm: a replay approaches each of the guest's own faults in unlinked blocks, and after a
/// fault that the engine caused, the instruction runs at once and overwrites them.
fn dead_flags_in(writer: &Writer, items: &[Item]) -> Option<usize> {
    match writer.plan.is_linked() {
        true => items.iter().position(|item| hides_increment(&item.instruction)),
        false => items.iter().position(|item| item.kills_flags),
    }
}

pub(super) fn load_cursor(writer: &mut Writer) {
    let cursor = writer.routines.cursor();
    writer.take_scratch();
    writer.out().load(R10, cursor);
}

/// Writes a constant at `offset` from `r10`.
fn store_word(writer: &mut Writer, offset: i32, word: u64) {
    if i32::try_from(word).is_ok() {
        writer.out().store_value(Size::Wide, Mem::based(R10, offset), word as u32);
    } else {
        writer.out().store_value(Size::Default, Mem::based(R10, offset), word as u32);
        writer.out().store_value(Size::Default, Mem::based(R10, offset + 4), (word >> 32) as u32);
    }
}

pub(super) fn advance_cursor(writer: &mut Writer, words: usize) {
    let cursor = writer.routines.cursor();
    writer.out().lea(R10, Mem::based(R10, 8 * words as i32));
    writer.out().store(cursor, R10);
}

/// ```text
/// inc dword [counter]     ; where the flags are live: load r10, lea, store
/// ```
pub(super) fn count_block(writer: &mut Writer, counter: u32, flags_are_dead: bool) {
    let counter = (writer.target.layout.low + low::COUNTERS.start) as Host + 4 * counter;
    if flags_are_dead {
        writer.out().branch(INCREMENT, counter);
    } else {
        writer.take_scratch();
        writer.out().branch(LOAD_R10D, counter);
        writer.out().with_memory(Size::Default, &[0x8d], R10, Mem::based(R10, 1));
        writer.out().branch(STORE_R10D, counter);
    }
}

/// Emits what must come just before an item.
pub(super) fn observe(writer: &mut Writer, block: &mut OpenBlock, index: usize) {
    let item = &writer.plan.items[index];
    if !writer.observer.watches.points.is_empty() {
        for operand in writer.observer.operands(&item.instruction) {
            if writer.observer.watches.concern(&operand) {
                load_address(writer, index, &operand);
                emit_watch_probe(writer, item, &operand);
            }
        }
    }
    while let Some(next) = block.captures.pop_if(|it| block.first + it.instruction == index) {
        let later = block.captures.len() + usize::from(block.has_outcome);
        capture(writer, index, &next.operand, -8 - 8 * later as i32);
    }
    if block.has_outcome && item.class == Class::Branch {
        capture_outcome(writer, &item.instruction);
    }
    if let Some((_, counter, are_dead)) = block.counted_before.filter(|it| it.0 == index) {
        count_block(writer, counter, are_dead);
        writer.observer.counted_at(writer.cache.code.here());
    }
}

/// Writes an operand's address at `offset` from the cursor.
fn capture(writer: &mut Writer, index: usize, operand: &Operand, offset: i32) {
    let is_register = operand.is_base_plus_offset() && operand.offset == 0;
    if let Some(base) = general_number(operand.base).filter(|&it| is_register && it != R10) {
        load_cursor(writer);
        writer.out().store(Mem::based(R10, offset), base);
    } else {
        load_address(writer, index, operand);
        store_scratch(writer, offset);
    }
}

/// ```text
/// mov   r10, [cursor]
/// mov   dword [r10 - 8], address << 8
/// mov   dword [r10 - 4], BRANCH
/// setcc byte [r10 - 8]
/// ```
fn capture_outcome(writer: &mut Writer, branch: &Instruction) {
    let set = [0x0f, 0x90 | (branch.condition_code() as u8 - 1)];
    load_cursor(writer);
    store_word(writer, -8, u64::from(BRANCH) << 32 | u64::from((branch.ip() as u32) << 8));
    writer.out().with_memory(Size::Default, &set, 0, Mem::based(R10, -8));
}

/// Leaves an operand's address in `r10`.
pub(super) fn load_address(writer: &mut Writer, index: usize, operand: &Operand) {
    writer.free_registers(index);
    writer.take_scratch();
    let form = writer.address_form(operand.base, operand.index, operand.scale, operand.offset);
    writer.out().lea(R10, form);
    if operand.segment == Register::FS {
        let routines = writer.routines;
        writer.out().store(routines.spill(), RAX);
        writer.out().load(RAX, routines.fs_base());
        writer.out().lea(R10, Mem::based(R10, 0).plus(RAX, 0));
        writer.out().load(RAX, routines.spill());
    }
}

/// Writes `r10` at `offset` from the cursor.
pub(super) fn store_scratch(writer: &mut Writer, offset: i32) {
    let routines = writer.routines;
    writer.out().store(routines.spill(), RAX);
    writer.out().load(RAX, routines.cursor());
    writer.out().store(Mem::based(RAX, offset), R10);
    writer.out().load(RAX, routines.spill());
}

/// ```text
/// movzx r10d, r10w
/// movzx r10d, byte [r10 + filter]     ; 1 near a watchpoint, else 0
/// movzx r10d, byte [r10 + guard - 1]  ; faults on 1
/// ```
fn emit_watch_probe(writer: &mut Writer, item: &Item, operand: &Operand) {
    let large = u64::from(operand.size > SMALL_ACCESS) << 16;
    let filter = (writer.target.layout.low + low::WATCH_FILTERS.start + large) as i32;
    let edge = writer.guard() as i32 - 1;
    writer.out().with_register(Size::Default, MOVZX_WORD, R10, R10);
    writer.out().with_memory(Size::Default, MOVZX_BYTE, R10, Mem::based(R10, filter));
    writer.mark(item, Fixup::WatchProbe);
    writer.out().with_memory(Size::Default, MOVZX_BYTE, R10, Mem::based(R10, edge));
}
