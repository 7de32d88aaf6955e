//! Emits the trace's records of calls, returns, and whatever else leaves a function. A fragment
//! then ends with its function. None of the sequences here touches a flag.

use core::ops::Range;

use pinball_guest::GuestAddr;

use super::item::Item;
use super::probes::{advance_cursor, load_address, load_cursor, store_scratch};
use super::writer::Writer;
use crate::cache::Fixup;
use crate::classify::{Addresses, Class, general_number};
use crate::emit::{Host, JMP, Mem, R10, RAX, RCX, RSP, Size};
use crate::observe::Transfer;

fn function_bounds(writer: &Writer) -> Range<GuestAddr> {
    writer.observer.functions.at(writer.plan.pc).unwrap_or_default()
}

/// Emits the record of an item that may be a branch, just before it.
pub(super) fn record_branch(writer: &mut Writer, index: usize) {
    let item = &writer.plan.items[index];
    let target = item.instruction.target();
    let kind = match item.class {
        Class::Call => Transfer::Call,
        Class::IndirectCall => Transfer::IndirectCall,
        Class::IndirectJump => Transfer::IndirectJump,
        Class::Return => Transfer::Return,
        Class::Jump if !function_bounds(writer).contains(&target) => Transfer::Jump,
        Class::Branch | Class::ShortBranch => return record_conditional(writer, item),
        _ => return,
    };
    if !matches!(kind, Transfer::Call | Transfer::Jump) {
        capture_target(writer, index);
    }
    record(writer, item, kind, target, writer.pending + 1);
    writer.observer.recorded_at(writer.cache.code.here(), kind.words());
}

/// Emits the record of an item that falls through into the next function, just after it.
pub(super) fn record_fall_through(writer: &mut Writer, item: &Item) {
    let next = item.instruction.next_pc();
    if writer.observer.traces_transfers
        && item.class == Class::Plain
        && next >= function_bounds(writer).end
    {
        record(writer, item, Transfer::Jump, next, writer.pending);
    }
}

fn record_conditional(writer: &mut Writer, item: &Item) {
    let (target, next) = (item.instruction.target(), item.instruction.next_pc());
    for (is_taken, to) in [(true, target), (false, next)] {
        if !function_bounds(writer).contains(&to) {
            writer.take_scratch();
            let skip = skip_unless(writer, item, is_taken);
            record(writer, item, Transfer::Jump, to, writer.pending + 1);
            let (here, spill) = (writer.out().here(), writer.routines.spill());
            writer.out().retarget(skip, here);
            if item.class == Class::ShortBranch {
                writer.out().load(RCX, spill);
            }
        }
    }
}

/// Evaluates a conditional branch ahead of time, and returns the end of a jump that is taken if it goes the
/// other way. `loop` changes `rcx`, which is left in `spill`.
fn skip_unless(writer: &mut Writer, item: &Item, is_taken: bool) -> Host {
    if item.class == Class::Branch {
        let condition = (item.instruction.condition_code() as u8 - 1) ^ u8::from(is_taken);
        return writer.out().branch(&[0x0f, 0x80 | condition], 0);
    }
    let (bytes, spill) = (writer.bytes_of(&item.instruction), writer.routines.spill());
    writer.out().store(spill, RCX);
    writer.out().extend(&bytes[..bytes.len() - 1]);
    // loop over_the_jump, or: loop to_the_jump; jmp short over_it
    writer.out().extend(if is_taken { &[5] } else { &[2, 0xeb, 5] });
    writer.out().branch(JMP, 0)
}

/// Writes where an indirect branch goes as the next record's second word. Can fault.
fn capture_target(writer: &mut Writer, index: usize) {
    let item = &writer.plan.items[index];
    if let Some(operand) = writer.observer.operands(&item.instruction).iter().find(|it| it.reads) {
        load_address(writer, index, operand);
        writer.mark(item, Fixup::None);
        writer.out().load(R10, Mem::based(R10, 0));
    } else {
        writer.free_registers(index);
        writer.take_scratch();
        writer.out().copy(R10, general_number(item.instruction.op0_register()).unwrap_or(R10));
    }
    store_scratch(writer, 8);
}

/// ```text
/// mov r10, [cursor]
/// mov [r10], counter32
/// mov dword [r10 + 4], tag
/// mov [r10 + n], rsp          ; and rax, as far as the kind has them
/// lea r10, [r10 + record_size]
/// mov [cursor], r10
/// ```
fn record(writer: &mut Writer, item: &Item, kind: Transfer, to: GuestAddr, pending: i8) {
    let (ends, function) = ((item.instruction.pc(), to), function_bounds(writer));
    let tag = writer.observer.trace.define_site(kind, ends, pending, &function);
    load_cursor(writer);
    let counter = writer.state.counter();
    writer.out().with_memory(Size::Default, &[0x89], counter, Mem::based(R10, 0));
    writer.out().store_value(Size::Default, Mem::based(R10, 4), tag);
    let first_word = if kind == Transfer::Call { 1 } else { 2 };
    for (word, register) in (first_word..kind.words()).zip([RSP, RAX]) {
        writer.out().store(Mem::based(R10, 8 * i32::from(word)), register);
    }
    advance_cursor(writer, kind.words().into());
}
