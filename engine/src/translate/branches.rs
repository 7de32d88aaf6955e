//! Emits jumps, calls and returns. None of the sequences here touches a flag.
//!
//! A guest call is a host call, so that the CPU predicts its return. The caller leaves the host's
//! return address in the *mirror*, a slot at `gs:[esp]`, and the callee puts the guest's on the
//! stack. A return takes the mirror as a guess, and the place where it lands checks that it was the
//! one meant.

use iced_x86::{OpKind, Register};

use super::plan::Item;
use super::{Detour, State, Translator};
use crate::cache::{Entry, Reason, Way};
use crate::classify::{Class, general_number};
use crate::emit::{ADDRESS_32, CALL, FS, GS, Host, JMP, MOVZX_WORD, Mem, R10, RCX, RSP, Reg, Size};
use crate::layout::low;

/// `mov qword gs:[esp], imm32`. A `pop gs:[esp]` in the callee would be shorter, and far slower.
const SET_MIRROR: &[u8] = &[GS, ADDRESS_32, 0x48, 0xc7, 0x04, 0x24, 0, 0, 0, 0];
/// `mov [rsp], r10`
const SET_STACK_TOP: &[u8] = &[0x4c, 0x89, 0x14, 0x24];
/// `push gs:[esp]`: the address is formed before the push.
const PUSH_FROM_MIRROR: &[u8] = &[GS, ADDRESS_32, 0xff, 0x34, 0x24];
const JRCXZ_OVER_JUMP: &[u8] = &[0xe3, 5];
/// `loop +3`, and the first three bytes of an eight-byte `nop`.
const LOOP_INTO_NOP: &[u8] = &[0xe2, 3, 0x0f, 0x1f, 0x84];
const RET: u8 = 0xc3;

impl Translator<'_> {
    /// The start of a fragment. Each way in falls through to a more direct one.
    ///
    /// ```text
    /// indirect call:  mov rcx, [target]   indirect jump:  mov rcx, r10
    ///                 check pc                            check pc
    ///                 mov rcx, [spill]                    mov rcx, [spill]
    /// call:           mov [rsp], r10
    /// ```
    pub(super) fn emit_head(&mut self) {
        let (pc, way, routines) = (self.plan.pc, self.plan.way, self.cache.routines);
        if way == Way::INDIRECT_CALL || way == Way::INDIRECT_JUMP {
            let entry = Entry::new(pc, way, self.out().here());
            if way == Way::INDIRECT_CALL {
                self.out().load(RCX, routines.target());
                self.emit_check(entry, RCX, routines.call_missed);
            } else {
                self.emit_check(entry, R10, routines.jump_missed);
            }
            self.out().load(RCX, routines.spill());
        }
        if way == Way::INDIRECT_CALL || way == Way::CALL {
            self.add_entry(pc, Way::CALL);
            self.out().extend(SET_STACK_TOP);
        }
        self.add_entry(pc, if self.plan.is_linked() { Way(self.state.0) } else { way });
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
    fn emit_check(&mut self, entry: Entry, actual: Reg, missed: Host) {
        let (one, low) = (i64::from(self.has_fast_loop), (entry.pc as i32).wrapping_neg());
        let high = entry.pc.wrapping_add_signed(low.into()).swap_bytes() as i64;
        let (mut from, mut rest) = (actual, i64::from(low) + one);
        if high != 0 {
            self.out().lea(RCX, Mem::based(actual, low));
            self.out().swap_bytes(RCX);
            (from, rest) = (RCX, one - high);
        }
        while from != RCX || rest != 0 {
            let step = rest.clamp(i32::MIN.into(), i32::MAX.into());
            self.out().lea(RCX, Mem::based(from, step as i32));
            (from, rest) = (RCX, rest - step);
        }
        let check = (self.out().here() - entry.host) as u8;
        let test = if self.has_fast_loop { LOOP_INTO_NOP } else { JRCXZ_OVER_JUMP };
        self.out().extend(test);
        let check_end = (self.out().branch(JMP, missed) - entry.host) as u8;
        self.cache.add_entry(Entry { check, check_end, ..entry });
    }

    pub(super) fn emit_transfer(&mut self, item: &Item, ends_group: bool) {
        let instruction = &item.instruction;
        let target = instruction.near_branch_target();
        match item.class {
            Class::Jump if item.is_followed => {}
            Class::Jump => self.leave_by(JMP, target, Reason::JUMP),
            Class::Branch => {
                let condition =
                    (instruction.condition_code() as u8 - 1) ^ u8::from(item.is_followed);
                let (opcode, exit) = ([0x0f, 0x80 | condition], item.exit().unwrap_or(target));
                if ends_group {
                    self.leave_by(&opcode, exit, Reason::BRANCH);
                } else {
                    let branch = self.out().branch(&opcode, 0);
                    self.cache.add_exit(exit, branch, Reason::ASIDE, self.state, self.pending + 1);
                }
            }
            Class::ShortBranch => {
                // loop taken; jmp short not_taken; taken: jmp target; not_taken:
                let bytes = self.bytes_of(instruction);
                self.out().extend(&bytes[..bytes.len() - 1]);
                self.out().extend(&[2, 0xeb, 5]);
                self.leave_by(JMP, target, Reason::BRANCH);
            }
            _ if !self.plan.is_linked() => self.emit_unlinked_transfer(item),
            Class::Call => {
                self.convert_to(State::USUAL);
                self.emit_call(item, Detour::None, |it| it.leave_by(CALL, target, Reason::CALL));
            }
            Class::IndirectCall => self.emit_indirect_call(item),
            Class::Return if instruction.op_count() == 0 => self.emit_return(item),
            _ => self.emit_indirect_jump(item),
        }
    }

    /// Loads the target of an indirect branch into `r10`, and pops what a return pops. Can fault,
    /// before anything has changed. Leaves the usual state.
    fn load_target(&mut self, item: &Item) {
        let instruction = &item.instruction;
        self.take_scratch();
        self.mark(item, Detour::None);
        if item.class == Class::Return {
            let popped = if instruction.op_count() == 0 { 0 } else { instruction.immediate16() };
            self.out().load(R10, Mem::based(RSP, 0));
            self.out().lea(RSP, Mem::based(RSP, 8 + i32::from(popped)));
        } else if instruction.op0_kind() == OpKind::Register {
            self.out().copy(R10, general_number(instruction.op0_register()).unwrap_or_default());
        } else {
            let operand = self.address_form(
                instruction.memory_base(),
                instruction.memory_index(),
                instruction.memory_index_scale(),
                instruction.memory_displacement64(),
            );
            match instruction.segment_prefix() {
                Register::FS => _ = self.out().push(FS),
                Register::GS => _ = self.out().push(GS),
                _ => {}
            }
            self.out().load(R10, operand);
        }
        self.convert_to(State::USUAL);
    }

    /// A guest's address as an operand of ours. Emits what has to come first: a far address into
    /// `r10`, or the prefix for 32-bit addresses.
    pub(super) fn address_form(
        &mut self,
        base: Register,
        index: Register,
        scale: u32,
        offset: u64,
    ) -> Mem {
        let form = Mem {
            base: general_number(base),
            index: general_number(index).map(|index| (index, scale.trailing_zeros() as u8)),
            displacement: offset as i32,
        };
        if base.is_gpr32() || index.is_gpr32() {
            self.out().push(ADDRESS_32);
        } else if i64::from(form.displacement) as u64 != offset {
            self.out().set(R10, offset);
            return Mem::based(R10, 0);
        }
        form
    }

    /// ```text
    /// mov   r10, operand
    /// mov   [spill], rcx
    /// movzx ecx, r10w
    /// jmp   [jump_table + rcx * 8]
    /// ```
    fn emit_indirect_jump(&mut self, item: &Item) {
        self.load_target(item);
        let slot = self.emit_table_index(low::JUMP_TABLE.start);
        self.out().with_memory(Size::Default, &[0xff], 4, slot);
    }

    /// As a jump, and before it `mov [target], r10`.
    fn emit_indirect_call(&mut self, item: &Item) {
        self.load_target(item);
        let slot = self.emit_table_index(low::CALL_TABLE.start);
        let target = self.cache.routines.target();
        self.out().store(target, R10);
        self.emit_call(item, Detour::Spilled(RCX), |it| {
            it.out().with_memory(Size::Default, &[0xff], 2, slot)
        });
    }

    /// ```text
    /// mov  r10, return_address
    /// mov  gs:[esp], landing
    /// call ...                    ; can fault
    /// landing:
    /// ```
    fn emit_call(&mut self, item: &Item, detour: Detour, call: impl FnOnce(&mut Self)) {
        self.out().set(R10, item.instruction.next_ip());
        self.out().extend(SET_MIRROR);
        let operand = self.out().here() - 4;
        self.mark(item, detour);
        call(self);
        let landing = self.out().here();
        self.out().patch(operand, &landing.to_le_bytes());
        self.emit_landing(item.instruction.next_ip());
    }

    fn emit_table_index(&mut self, table: u64) -> Mem {
        let spill = self.cache.routines.spill();
        self.out().store(spill, RCX);
        self.out().with_register(Size::Default, MOVZX_WORD, RCX, R10);
        Mem::at((self.layout.low + table) as Host).plus(RCX, 3)
    }

    /// ```text
    /// mov  r10, rcx
    /// pop  rcx        ; can fault
    /// push gs:[esp]   ; can fault, if the stack is read-only
    /// ret
    /// ```
    fn emit_return(&mut self, item: &Item) {
        self.convert_to(State::USUAL);
        self.out().copy(R10, RCX);
        self.mark(item, Detour::None);
        self.out().pop_register(RCX);
        self.mark(item, Detour::Returning);
        self.out().extend(PUSH_FROM_MIRROR);
        self.out().push(RET);
    }

    /// ```text
    /// mov [rsp - 8], rcx  ; the guest must not find a host address below its stack
    /// check return_address
    /// mov rcx, r10
    /// ```
    fn emit_landing(&mut self, return_to: u64) {
        let entry = Entry::new(return_to, Way::LANDING, self.out().here());
        self.out().store(Mem::based(RSP, -8), RCX);
        self.emit_check(entry, RCX, self.cache.routines.return_missed);
        self.out().copy(RCX, R10);
    }

    /// Does just what the guest's instruction does, and hands its target to the engine.
    fn emit_unlinked_transfer(&mut self, item: &Item) {
        let routines = self.cache.routines;
        if item.class == Class::Call {
            self.convert_to(State::USUAL);
            self.out().set(R10, item.instruction.near_branch_target());
        } else {
            self.load_target(item);
        }
        if matches!(item.class, Class::Call | Class::IndirectCall) {
            self.out().store(routines.target(), R10);
            self.out().set(R10, item.instruction.next_ip());
            self.mark(item, Detour::None);
            self.out().push_register(R10);
            self.out().load(R10, routines.target());
        }
        self.out().branch(JMP, routines.branched);
    }
}
