//! Runs the instructions that use memory which others can change.
//!
//! Such an instruction works on a private shadow. Before it, what it reads is compared with the real
//! memory, and a difference is copied and logged as a write; after it, what it wrote goes to the real
//! memory. So the guest sees exactly what is logged, and a replay needs no other process.

use alloc::vec::Vec;
use core::arch::asm;
use core::ops::Range;

use pinball_engine::access::{Access, is_repeated};
use pinball_engine::fault::Fault;
use pinball_engine::layout::{overlap, pages_of};
use pinball_engine::memory::{Denied, READ, copy_or_fault};
use pinball_engine::{Instruction, Mnemonic, Stop, sys};
use pinball_guest::registers::RCX;
use pinball_guest::{GuestAddr, GuestRange};

use super::files::read_alias;
use super::shared_code::can_be_open;
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;
use crate::task::Task;

/// After an access, this many instructions run one by one in case another follows. That is cheaper
/// than the fault that would find it.
const PATIENCE: u32 = 24;
/// Then signals and other threads get their chance.
const MOST_STEPS: u32 = 4000;
const LONGEST_INSTRUCTION: u64 = 15;
const COMPARED_AT_ONCE: u64 = 64 << 10;

/// A live part of one access.
struct Touched {
    access: Access,
    part: Range<u64>,
    alias: u64,
    /// What the shadow held before, where a write must be compared with it.
    before: Vec<u8>,
}

impl Recorder {
    /// The live parts of a range, each with the start of its alias.
    pub(super) fn live_parts(&self, range: &Range<u64>) -> Vec<(Range<u64>, u64)> {
        let live = self.space.mappings.overlapping(range).filter(|(_, mapping)| mapping.is_live());
        live.filter_map(|(each, mapping)| {
            Some((overlap(each, range), mapping.alias_of(&overlap(each, range))?.start))
        })
        .collect()
    }

    /// Brings the shadow of `range` up to date, as far as its file goes.
    pub fn refresh(&mut self, range: &Range<u64>) -> Result<(), Denied> {
        for (part, alias) in self.live_parts(range) {
            for start in part.clone().step_by(COMPARED_AT_ONCE as usize) {
                let length = (part.end - start).min(COMPARED_AT_ONCE);
                let real = read_alias(alias + (start - part.start), length);
                let mut shadow = alloc::vec![0; real.len()];
                self.machine.memory.raw_peek(start, &mut shadow)?;
                let differs = |(new, old): (&u8, &u8)| new != old;
                if let Some(first) = real.iter().zip(&shadow).position(differs) {
                    let changed =
                        &real[first..=real.iter().zip(&shadow).rposition(differs).unwrap_or(first)];
                    self.machine.memory.raw_poke(start + first as u64, changed)?;
                    self.log_write(start + first as u64, changed);
                    self.space.shared_code.is_doubted = true;
                }
                if (real.len() as u64) < length {
                    return Err(Denied::PastEnd(GuestAddr(start + real.len() as u64)));
                }
            }
        }
        Ok(())
    }

    fn open_shadow(&mut self, part: &Range<u64>, opened: &mut Vec<Range<u64>>) {
        let pages = pages_of(part);
        if self.machine.memory.raw_check(&pages, READ).is_ok() {
            return;
        }
        for (pages, _) in
            self.machine.memory.raw_areas(&pages).into_iter().filter(|(_, it)| it.hidden)
        {
            let _ = self.machine.memory.raw_set_hidden(&pages, false);
            opened.push(pages);
        }
    }

    fn close_shadows(&mut self, opened: &[Range<u64>]) {
        opened.iter().for_each(|pages| _ = self.machine.memory.raw_set_hidden(pages, true));
    }

    fn shadow(&self, part: &Range<u64>) -> Vec<u8> {
        let mut bytes = alloc::vec![0; (part.end - part.start) as usize];
        let _ = self.machine.memory.raw_peek(part.start, &mut bytes);
        bytes
    }
}

impl Task {
    /// Gets the guest past an instruction that needs a hidden address.
    pub fn pass_hidden(&mut self, address: u64) -> Stop {
        let recorder = &mut *self.recorder;
        // One that works in parts must be finished: no event can name a place inside it.
        let has_begun = recorder.machine.decode().is_ok_and(|it| is_repeated(&it) || it.is_vsib());
        let is_revealed =
            recorder.reveal(&(address..address + 1)) || recorder.open_shared_code(address);
        if is_revealed && !has_begun {
            return Stop::Limit;
        }
        let (mut opened, mut patience, mut stop) = (Vec::new(), 1, Stop::Limit);
        for _ in 0..MOST_STEPS {
            let recorder = &*self.recorder;
            if recorder.detour().is_some() || recorder.is_marked(recorder.machine.cpu.registers.rip)
            {
                stop = Stop::Breakpoint;
                break;
            }
            match self.step_carefully(&mut opened) {
                Ok(true) => patience = PATIENCE,
                Ok(false) => patience -= 1,
                Err(found) => (stop, patience) = (found, 0),
            }
            if patience == 0 {
                break;
            }
        }
        self.recorder.close_shadows(&opened);
        stop
    }

    /// The same for one instruction, breakpoint or not.
    pub fn step_over_hidden(&mut self) -> Option<Stop> {
        let mut opened = Vec::new();
        let stop = self.step_carefully(&mut opened).err();
        self.recorder.close_shadows(&opened);
        stop
    }

    /// Completes one instruction. Returns whether it used live memory.
    fn step_carefully(&mut self, opened: &mut Vec<Range<u64>>) -> Result<bool, Stop> {
        let mut used_live = false;
        loop {
            let Err(stop) = self.try_instruction(opened, &mut used_live) else {
                return Ok(used_live);
            };
            match stop {
                // Another process came between the read and the write of a locked instruction.
                Stop::Limit => {}
                Stop::Hidden(at) if self.recorder.reveal(&at.span(1).raw()) => {}
                Stop::Hidden(at) => {
                    return Err(Stop::Fault(Fault::from_denied(
                        Denied::PastEnd(at),
                        Fault::READING,
                    )));
                }
                _ => return Err(stop),
            }
        }
    }

    fn try_instruction(
        &mut self,
        opened: &mut Vec<Range<u64>>,
        used_live: &mut bool,
    ) -> Result<(), Stop> {
        let recorder = &mut *self.recorder;
        let rip = recorder.machine.cpu.registers.rip;
        let code = rip..rip.saturating_add(LONGEST_INSTRUCTION);
        if !recorder.live_parts(&code).is_empty() {
            *used_live |=
                !recorder.machine.memory.raw_area(rip).is_some_and(|(_, it)| can_be_open(it));
            recorder.prepare_live(&code, true, opened);
        }
        let instruction = recorder.machine.decode()?;
        let is_atomic = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
        let mut touched = Vec::new();
        for access in recorder.machine.cpu.accesses(&instruction) {
            let is_compared = access.writes && (is_atomic || !access.is_certain);
            for (part, alias) in
                recorder.prepare_live(&access.range().raw(), access.reads || is_compared, opened)
            {
                let before = if is_compared { recorder.shadow(&part) } else { Vec::new() };
                touched.push(Touched { access, part, alias, before });
            }
        }
        *used_live |= !touched.is_empty();
        touched.retain(|it| it.access.writes);
        // A lock looks the same after another process has had it.
        recorder.space.shared_code.is_doubted |= is_atomic && !touched.is_empty();
        if !touched.is_empty() && self.robust_list != 0 {
            self.mirror_robust_list();
        }
        self.step_and_write_through(&instruction, &touched, is_atomic)
    }

    fn step_and_write_through(
        &mut self,
        instruction: &Instruction,
        written: &[Touched],
        is_atomic: bool,
    ) -> Result<(), Stop> {
        let recorder = &mut *self.recorder;
        let (registers, count) = (recorder.machine.cpu.registers, recorder.machine.cpu.count.0);
        let stop = recorder.machine.step();
        let repeats_done =
            registers.general[RCX].wrapping_sub(recorder.machine.cpu.registers.general[RCX]);
        for Touched { access, part, alias, before } in written {
            let done = match is_repeated(instruction) {
                true => overlap(&Access { repeats: repeats_done, ..*access }.range().raw(), part),
                false if recorder.machine.cpu.count.0 == count && !instruction.is_vsib() => {
                    continue;
                }
                false => part.clone(),
            };
            if done.is_empty() {
                continue;
            }
            recorder.close_views_of(&done);
            let (after, alias) = (recorder.shadow(&done), alias + (done.start - part.start));
            if !is_atomic || access.size != after.len() as u64 {
                write_through(alias, &after, before);
                // SAFETY: the guest has just written the shadow, whose alias has the same rights.
            } else if after != *before && !unsafe { exchange(alias, before, &after) } {
                let _ = recorder.machine.memory.raw_poke(part.start, before);
                (recorder.machine.cpu.registers, recorder.machine.cpu.count.0) = (registers, count);
                return Err(Stop::Limit);
            }
        }
        stop.map_or(Ok(()), Err)
    }
}

impl Recorder {
    /// Opens the live parts of `range` for one instruction, and returns them. What lies past the end
    /// of a file is hidden, so that the instruction stops there.
    fn prepare_live(
        &mut self,
        range: &Range<u64>,
        is_read: bool,
        opened: &mut Vec<Range<u64>>,
    ) -> Vec<(Range<u64>, u64)> {
        let mut parts = if range.is_empty() { Vec::new() } else { self.live_parts(range) };
        for (part, alias) in &mut parts {
            if !is_read && !read_alias(*alias + (part.end - 1 - part.start), 1).is_empty() {
                self.open_shadow(part, opened);
                continue;
            }
            // A write goes only to a page that exists, and a refresh finds out which do.
            let is_small = part.end - part.start <= COMPARED_AT_ONCE;
            if is_small {
                self.open_shadow(part, opened);
            }
            if let Err(Denied::PastEnd(at)) = self.refresh(part) {
                let missing = pages_of(&(at.0..part.end));
                let _ = self.machine.memory.raw_set_hidden(&missing, true);
                part.end = missing.start.max(part.start);
            }
            if !is_small && !part.is_empty() {
                self.open_shadow(part, opened);
            }
        }
        parts.retain(|(part, _)| !part.is_empty());
        parts
    }
}

/// Writes all of `after`; or, for a store that may have left some bytes alone, what differs.
fn write_through(alias: u64, after: &[u8], before: &[u8]) {
    let write = |at: usize, bytes: &[u8]| {
        // SAFETY: the alias is the guest's memory. If its file has just been cut short, the bytes
        // are lost.
        let _ = unsafe { copy_or_fault(alias + at as u64, sys::input(bytes), bytes.len()) };
    };
    if before.is_empty() {
        return write(0, after);
    }
    let changed = after.iter().zip(before).enumerate().filter(|(_, (new, old))| new != old);
    changed.for_each(|(at, (new, _))| write(at, &[*new]));
}

/// Replaces `old` by `new` in one step, and returns whether it was still there.
///
/// # Safety
/// The address must be the guest's and writable, and the length that of a locked operand.
unsafe fn exchange(address: u64, old: &[u8], new: &[u8]) -> bool {
    let value =
        |bytes: &[u8]| bytes.iter().rfold(0u128, |value, &byte| value << 8 | u128::from(byte));
    let (length, old, new) = (old.len(), value(old), value(new));
    let succeeded: u8;
    macro_rules! exchange {
        ($instruction:literal) => {
            asm!($instruction, "sete {ok}", at = in(reg) address, new = in(reg) new as u64,
                ok = out(reg_byte) succeeded, inout("rax") old as u64 => _, options(nostack))
        };
    }
    // SAFETY: the caller's promise. The compiler keeps `rbx` for itself, so it is swapped in and out.
    unsafe {
        match length {
            1 => exchange!("lock cmpxchg [{at}], {new:l}"),
            2 => exchange!("lock cmpxchg [{at}], {new:x}"),
            4 => exchange!("lock cmpxchg [{at}], {new:e}"),
            8 => exchange!("lock cmpxchg [{at}], {new}"),
            _ => asm!("xchg rsi, rbx", "lock cmpxchg16b [rdi]", "mov rbx, rsi", "sete cl",
                in("rdi") address, inout("rsi") new as u64 => _, in("rcx") (new >> 64) as u64, lateout("cl") succeeded,
                inout("rax") old as u64 => _, inout("rdx") (old >> 64) as u64 => _, options(nostack)),
        }
    }
    succeeded != 0
}
