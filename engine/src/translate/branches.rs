//! Emits jumps, calls and returns. None of the sequences here touches a flag.
//!
//! A guest call is a host call, so that the CPU predicts its return. The caller leaves the host's
//! return address in a *shadow stack*, at `gs:[esp]`, and the callee puts the guest's on the real
//! stack. A return takes the shadow stack's address as a guess, and the *landing pad* there checks
//! that it was the one meant.

use iced_x86::{OpKind, Register};
use pinball_guest::GuestAddr;

use super::item::Item;
use super::shared::emit_choice;
use super::writer::Writer;
use crate::cache::{Allocation, Entry, EntryKind, ExitReason, Fixup};
use crate::classify::{Addresses, Class, general_number};
use crate::context::Routines;
use crate::emit::{
    ADDRESS_32, CALL, FS, GS, Host, JMP, JRCXZ, MOVZX_BYTE, Mem, R10, RCX, RSP, Reg, Size, XCHG,
};

/// `mov qword gs:[esp], imm32`. A `pop gs:[esp]` in the callee would be shorter, and far slower.
const SET_SHADOW_STACK: &[u8] = &[GS, ADDRESS_32, 0x48, 0xc7, 0x04, 0x24, 0, 0, 0, 0];
/// `mov [rsp], r10`
const SET_STACK_TOP: &[u8] = &[0x4c, 0x89, 0x14, 0x24];
/// `push gs:[esp]`: the address is formed before the push.
const PUSH_FROM_SHADOW_STACK: &[u8] = &[GS, ADDRESS_32, 0xff, 0x34, 0x24];
const JRCXZ_OVER_JUMP: &[u8] = &[JRCXZ, 5];
/// `loop +3`, and the first three bytes of an eight-byte `nop`.
const LOOP_INTO_NOP: &[u8] = &[0xe2, 3, 0x0f, 0x1f, 0x84];
const RET: u8 = 0xc3;

/// Emits the entries at the start of a fragment. Each falls through to a more direct one.
///
/// ```text
/// indirect call:  mov rcx, [target]   indirect jump:  mov rcx, r10
///                 check pc                            check pc
///                 mov rcx, [spill]                    mov rcx, [spill]
/// call:           mov [rsp], r10
/// ```
pub(super) fn emit_head(writer: &mut Writer) {
    let (pc, kind, routines) = (writer.plan.pc, writer.plan.kind, writer.routines);
    if kind == EntryKind::INDIRECT_CALL || kind == EntryKind::INDIRECT_JUMP {
        let entry = Entry::new(pc, kind, writer.out().here());
        if kind == EntryKind::INDIRECT_CALL {
            writer.out().load(RCX, routines.target());
            emit_check(writer, entry, RCX, routines.call_missed);
        } else {
            emit_check(writer, entry, R10, routines.jump_missed);
        }
        writer.out().load(RCX, routines.spill());
    }
    if kind == EntryKind::INDIRECT_CALL || kind == EntryKind::CALL {
        writer.add_entry(pc, EntryKind::CALL);
        writer.out().extend(SET_STACK_TOP);
    }
    if writer.links_blocks() {
        return emit_block_head(writer);
    }
    writer.add_entry(pc, if writer.plan.is_linked() { EntryKind(writer.state.0) } else { kind });
}

/// Lets a block run only if that leaves some of the budget.
///
/// ```text
/// spent: mov   rcx, r10
///        jmp   out
/// entry: lea   r10, [counter + length]
///        bswap r10
///        movzx r10d, r10b
///        xchg  rcx, r10
///        jrcxz spent
///        mov   rcx, r10
/// ```
fn emit_block_head(writer: &mut Writer) {
    let (pc, length, spent) = (writer.plan.pc, writer.plan.items.len() as i32, writer.out().here());
    writer.out().copy(RCX, R10);
    writer.leave_by(JMP, pc, ExitReason::UNLINKED);
    writer.add_entry(pc, EntryKind::BLOCK);
    writer.out().lea(R10, Mem::based(Allocation::USUAL.counter(), length));
    writer.out().swap_bytes(R10);
    writer.out().with_register(Size::Default, MOVZX_BYTE, R10, R10);
    writer.out().with_register(Size::Wide, XCHG, RCX, R10);
    let back = spent.wrapping_sub(writer.out().here() + 2) as u8;
    writer.out().extend(&[JRCXZ, back]);
    writer.out().copy(RCX, R10);
}

/// Goes to `missed` unless `actual` holds the entry's address. Clobbers `rcx`.
///
/// ```text
/// lea   rcx, [actual - low32]
/// bswap rcx                       ; these two only for an address above 2 GiB,
/// lea   rcx, [rcx - swapped_high] ; and the second twice if one displacement is too small
/// jrcxz hit
/// jmp   missed
/// ```
/// Where `loop` is fast, a hit takes no branch: `rcx` is made 1 instead of 0, and the `jmp` hides
/// in the operand of a `nop`, into which `loop` jumps.
fn emit_check(writer: &mut Writer, entry: Entry, actual: Reg, missed: Host) {
    let (one, low) = (i64::from(writer.target.has_fast_loop), (entry.pc.0 as i32).wrapping_neg());
    let high = entry.pc.0.wrapping_add_signed(low.into()).swap_bytes() as i64;
    let (mut from, mut rest) = (actual, i64::from(low) + one);
    if high != 0 {
        writer.out().lea(RCX, Mem::based(actual, low));
        writer.out().swap_bytes(RCX);
        (from, rest) = (RCX, one - high);
    }
    while from != RCX || rest != 0 {
        let step = rest.clamp(i32::MIN.into(), i32::MAX.into());
        writer.out().lea(RCX, Mem::based(from, step as i32));
        (from, rest) = (RCX, rest - step);
    }
    let check = (writer.out().here() - entry.host) as u8;
    let test = if writer.target.has_fast_loop { LOOP_INTO_NOP } else { JRCXZ_OVER_JUMP };
    writer.out().extend(test);
    let check_end = (writer.out().branch(JMP, missed) - entry.host) as u8;
    let kind = entry.kind.in_mode(writer.plan.mode);
    writer.cache.add_entry(Entry { kind, check, check_end, ..entry });
}

pub(super) fn emit_transfer(writer: &mut Writer, item: &Item, ends_group: bool) {
    let instruction = &item.instruction;
    let target = instruction.target();
    match item.class {
        Class::Jump if item.is_followed => {}
        Class::Jump => writer.leave_by(JMP, target, ExitReason::JUMP),
        Class::Branch => {
            let condition = (instruction.condition_code() as u8 - 1) ^ u8::from(item.is_followed);
            let (opcode, exit) = ([0x0f, 0x80 | condition], item.exit().unwrap_or(target));
            if ends_group {
                writer.leave_by(&opcode, exit, ExitReason::BRANCH);
            } else {
                let branch = writer.out().branch(&opcode, 0);
                writer.add_exit(exit, branch, ExitReason::SIDE, writer.pending + 1);
            }
        }
        Class::ShortBranch => {
            // loop taken; jmp short not_taken; taken: jmp target; not_taken:
            let bytes = writer.bytes_of(instruction);
            if writer.links_blocks() {
                writer.convert_to(Allocation::USUAL);
            }
            writer.out().extend(&bytes[..bytes.len() - 1]);
            writer.out().extend(&[2, 0xeb, 5]);
            writer.leave_by(JMP, target, ExitReason::BRANCH);
        }
        _ if !writer.plan.is_linked() => emit_unlinked_transfer(writer, item),
        Class::Call => {
            writer.convert_to(Allocation::USUAL);
            emit_call(writer, item, Fixup::None, |it| it.leave_by(CALL, target, ExitReason::CALL));
        }
        Class::IndirectCall => emit_indirect_call(writer, item),
        Class::Return if instruction.op_count() == 0 => emit_return(writer, item),
        _ => emit_indirect_jump(writer, item),
    }
}

/// Loads the target of an indirect branch into `r10`, and pops what a return pops. Can fault,
/// before anything has changed. Leaves the usual state.
fn load_target(writer: &mut Writer, item: &Item) {
    let instruction = &item.instruction;
    writer.take_scratch();
    writer.mark(item, Fixup::None);
    if item.class == Class::Return {
        let popped = if instruction.op_count() == 0 { 0 } else { instruction.immediate16() };
        writer.out().load(R10, Mem::based(RSP, 0));
        writer.out().lea(RSP, Mem::based(RSP, 8 + i32::from(popped)));
    } else if instruction.op0_kind() == OpKind::Register {
        writer.out().copy(R10, general_number(instruction.op0_register()).unwrap_or_default());
    } else if let Some(usage) = item.shared {
        let through = |it: &mut Writer, base| it.out().load(R10, Mem::based(base, 0));
        emit_choice(writer, item, usage, load_from_operand, through);
    } else {
        load_from_operand(writer, item);
    }
    writer.convert_to(Allocation::USUAL);
}

fn load_from_operand(writer: &mut Writer, Item { instruction, .. }: &Item) {
    let operand = writer.address_form(
        instruction.memory_base(),
        instruction.memory_index(),
        instruction.memory_index_scale(),
        instruction.memory_displacement64(),
    );
    match instruction.segment_prefix() {
        Register::FS => _ = writer.out().push(FS),
        Register::GS => _ = writer.out().push(GS),
        _ => {}
    }
    writer.out().load(R10, operand);
}

/// ```text
/// mov   r10, operand
/// mov   [spill], rcx
/// movzx ecx, r10w
/// mov   ecx, [jump_table + rcx * 4]
/// jmp   rcx
/// ```
fn emit_indirect_jump(writer: &mut Writer, item: &Item) {
    load_target(writer, item);
    emit_look_up(writer, writer.routines.jump_table);
    writer.out().with_register(Size::Default, &[0xff], 4, RCX);
}

/// As a jump, and before it `mov [target], r10`.
fn emit_indirect_call(writer: &mut Writer, item: &Item) {
    load_target(writer, item);
    emit_look_up(writer, writer.routines.call_table);
    let target = writer.routines.target();
    writer.out().store(target, R10);
    emit_call(writer, item, Fixup::Spilled(RCX), |it| {
        it.out().with_register(Size::Default, &[0xff], 2, RCX)
    });
}

/// ```text
/// mov  r10, return_address
/// mov  gs:[esp], landing
/// call ...                    ; can fault
/// landing:
/// ```
fn emit_call(writer: &mut Writer, item: &Item, fixup: Fixup, call: impl FnOnce(&mut Writer)) {
    writer.out().set(R10, item.instruction.next_ip());
    writer.out().extend(SET_SHADOW_STACK);
    let operand = writer.out().here() - 4;
    writer.mark(item, fixup);
    call(writer);
    let landing = writer.out().here();
    writer.out().patch(operand, &landing.to_le_bytes());
    emit_landing(writer, item.instruction.next_pc());
}

fn emit_look_up(writer: &mut Writer, table: Host) {
    let spill = writer.routines.spill();
    writer.out().store(spill, RCX);
    Routines::emit_look_up(writer.out(), table);
}

/// ```text
/// mov  r10, rcx
/// pop  rcx        ; can fault
/// push gs:[esp]   ; can fault, if the stack is read-only
/// ret
/// ```
fn emit_return(writer: &mut Writer, item: &Item) {
    writer.convert_to(Allocation::USUAL);
    writer.out().copy(R10, RCX);
    writer.mark(item, Fixup::None);
    writer.out().pop_register(RCX);
    writer.mark(item, Fixup::Returning);
    writer.out().extend(PUSH_FROM_SHADOW_STACK);
    writer.out().push(RET);
}

/// ```text
/// mov [rsp - 8], rcx  ; the guest must not find a host address below its stack
/// check return_address
/// mov rcx, r10
/// ```
fn emit_landing(writer: &mut Writer, return_to: GuestAddr) {
    let entry = Entry::new(return_to, EntryKind::LANDING, writer.out().here());
    writer.out().store(Mem::based(RSP, -8), RCX);
    emit_check(writer, entry, RCX, writer.routines.return_missed);
    writer.out().copy(RCX, R10);
}

/// Does just what the guest's instruction does, and leaves the shadow stack alone.
fn emit_unlinked_transfer(writer: &mut Writer, item: &Item) {
    let routines = writer.routines;
    if item.class == Class::Call {
        writer.convert_to(Allocation::USUAL);
        writer.out().set(R10, item.instruction.near_branch_target());
    } else {
        load_target(writer, item);
    }
    if item.class.is_call() {
        writer.out().store(routines.target(), R10);
        writer.out().set(R10, item.instruction.next_ip());
        writer.mark(item, Fixup::None);
        writer.out().push_register(R10);
        writer.out().load(R10, routines.target());
    }
    if item.class == Class::Call && writer.links_blocks() {
        return writer.leave_by(JMP, item.instruction.target(), ExitReason::JUMP);
    }
    writer.out().branch(JMP, routines.branched);
}
