//! Emits an instruction that has been seen to use shadowed memory. It may well use other memory
//! too, as `memcpy` does. None of the sequences here changes a flag.

use core::mem::offset_of;

use iced_x86::{OpKind, Register};

use super::item::Item;
use super::operands::{emit_through, load_operand_address, spare_register};
use super::usage::Usage;
use super::writer::Writer;
use crate::cache::Fixup;
use crate::classify::general_number;
use crate::context::SharedAccess;
use crate::emit::{
    Host, JMP, JRCXZ, MOVZX_BYTE, MOVZX_WORD, Mem, RAX, RCX, RDI, RSI, RSP, Reg, Size,
};
use crate::layout::low;
use crate::shared_access::{READS, WRITES};

fn field(writer: &Writer, offset: usize) -> Mem {
    writer.routines.shared(offset)
}

/// With the address in `rcx`, and the guest's `rcx` in `spill`. Leaves 0 there if it is not shadowed.
///
/// ```text
/// mov   [address], rcx
/// movzx ecx, word [address + 2]
/// movzx ecx, byte [rcx + filter]
/// ```
fn emit_filter(writer: &mut Writer) {
    let address = offset_of!(SharedAccess, address);
    let (whole, granule) = (field(writer, address), field(writer, address + 2));
    let filter = (writer.target.layout.low + low::SHADOW_LOOKUP.start) as i32;
    writer.out().store(whole, RCX);
    writer.out().with_memory(Size::Default, MOVZX_WORD, RCX, granule);
    writer.out().with_memory(Size::Default, MOVZX_BYTE, RCX, Mem::based(RCX, filter));
}

/// ```text
/// mov  [guest_stack], rsp
/// mov  rsp, [frame]
/// call [routine]          ; can leave translated code
/// mov  rsp, [guest_stack]
/// ```
fn emit_call(writer: &mut Writer, item: &Item, routine: usize) {
    let stack = field(writer, offset_of!(SharedAccess, guest_stack));
    let (frame, routine) = (field(writer, offset_of!(SharedAccess, frame)), field(writer, routine));
    writer.out().store(stack, RSP);
    writer.out().load(RSP, frame);
    writer.mark(item, Fixup::None);
    writer.out().with_memory(Size::Default, &[0xff], 2, routine);
    writer.out().load(RSP, stack);
}

fn emit_open(writer: &mut Writer, item: &Item, usage: Usage, exchanged: Reg) {
    writer.out().set(RCX, u32::from_le_bytes([usage.size, usage.kind, exchanged, 0]).into());
    emit_call(writer, item, offset_of!(SharedAccess, open));
}

/// Emits an ordinary instruction. `plain` emits it as it is.
pub(super) fn emit_shared(writer: &mut Writer, item: &Item, usage: Usage, plain: Emit) {
    if usage.leaves() {
        emit_string_tests(writer, item, usage);
        return plain(writer, item);
    }
    emit_choice(writer, item, usage, plain, |writer, base| {
        emit_through(writer, &item.instruction, base)
    });
}

pub(super) type Emit = fn(&mut Writer, &Item);

/// `through` emits the instruction with a register for its address.
///
/// ```text
///          mov   [spill], rcx
///          lea   rcx, operand
///          filter
///          jrcxz private
///          jmp   shared
/// private: mov   rcx, [spill]
///          op    operand          ; can fault
///          jmp   done
/// shared:  open
///          jrcxz private
///          mov   rcx, [spill]
///          mov   [spill], base
///          mov   base, [real]     ; these two only for a store
///          op    [base]           ; can fault
///          mov   base, [copy]
///          op    [base]           ; can fault
///          mov   base, [spill]
///          commit                 ; only for a read-modify-write
/// done:
/// ```
pub(super) fn emit_choice(
    writer: &mut Writer,
    item: &Item,
    usage: Usage,
    plain: Emit,
    through: impl Fn(&mut Writer, Reg),
) {
    let (instruction, spill) = (&item.instruction, writer.routines.spill());
    writer.out().store(spill, RCX);
    load_operand_address(writer, instruction, RCX);
    emit_filter(writer);
    writer.out().extend(&[JRCXZ, 5]);
    let private = writer.out().branch(JMP, 0);
    writer.out().load(RCX, spill);
    plain(writer, item);
    let shared = writer.out().branch(JMP, 0);
    writer.out().retarget(private, shared);

    let is_update = usage.kind & (READS | WRITES) == READS | WRITES;
    let exchanged = general_number(instruction.op1_register()).unwrap_or(RAX);
    emit_open(writer, item, usage, exchanged);
    let back = i8::try_from(private.wrapping_sub(writer.out().here() + 2) as i32);
    writer.out().extend(&[JRCXZ, back.expect("no instruction takes so much code") as u8]);
    writer.out().load(RCX, spill);
    if is_update {
        let kept = field(writer, offset_of!(SharedAccess, exchanged));
        writer.out().store(kept, exchanged);
    }
    let base = spare_register(instruction);
    writer.out().store(spill, base);
    writer.mark(item, Fixup::Spilled(base));
    let places = [offset_of!(SharedAccess, real), offset_of!(SharedAccess, copy)];
    for &place in &places[usize::from(usage.kind != WRITES)..] {
        let place = field(writer, place);
        writer.out().load(base, place);
        through(writer, base);
    }
    writer.out().load(base, spill);
    if is_update {
        emit_call(writer, item, offset_of!(SharedAccess, commit));
    }
    let done = writer.out().here();
    writer.out().retarget(shared, done);
}

/// Leaves translated code if a string instruction starts in shadowed memory.
fn emit_string_tests(writer: &mut Writer, item: &Item, usage: Usage) {
    let spill = writer.routines.spill();
    writer.out().store(spill, RCX);
    for kind in item.instruction.op_kinds() {
        let pointer = match kind {
            OpKind::MemorySegRSI if item.instruction.segment_prefix() != Register::FS => RSI,
            OpKind::MemoryESRDI => RDI,
            _ => continue,
        };
        writer.out().copy(RCX, pointer);
        emit_filter(writer);
        writer.out().extend(&[JRCXZ, 0]);
        let start: Host = writer.out().here();
        emit_open(writer, item, usage, RAX);
        let length = (writer.out().here() - start) as u8;
        writer.out().patch(start - 1, &[length]);
    }
    writer.out().load(RCX, spill);
}
