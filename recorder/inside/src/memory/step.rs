//! Gets the guest past an instruction that needs hidden memory.
//!
//! A page of a snapshot is revealed. An instruction that translated code cannot run on a shadow is
//! *stepped*, with the shadow's pages put in place: before it, what it reads is compared with the
//! real memory, and a difference is copied and logged as a write; after it, what it wrote goes to the
//! real memory. So the guest sees exactly what is logged, and a replay needs no other process.

use alloc::vec::Vec;
use core::arch::asm;
use core::ops::Range;

use pinball_engine::access::{Access, is_repeated};
use pinball_engine::detours::Detour;
use pinball_engine::fault::Fault;
use pinball_engine::memory::{Denied, READ};
use pinball_engine::{Instruction, Stop};
use pinball_guest::registers::RCX;
use pinball_guest::{GuestAddr, GuestRange, overlap};

use super::alias::Alias;
use super::guest::Guest;
use super::robust::RobustList;
use super::snapshot::reveal;
use super::{shadow, shared_access, shared_code};

/// After an access, this many instructions run one by one in case another follows. That is cheaper
/// than the fault that would find it.
const PATIENCE: u32 = 24;
/// After this many steps, signals and other threads get their chance.
const MOST_STEPS: u32 = 4000;
const LONGEST_INSTRUCTION: u64 = 15;

/// Runs the guest from an instruction that needs a hidden address, and says why it stopped.
pub fn pass_hidden(guest: &mut Guest, address: GuestAddr, robust: RobustList) -> Stop {
    if shared_access::refresh_stale_load(guest) {
        return Stop::Limit;
    }
    let instruction = guest.machine.decode().ok();
    // An instruction that works in parts must be finished: no event can name a place inside it.
    let has_begun = instruction.is_some_and(|it| is_repeated(&it) || it.is_vsib());
    let is_revealed = match guest.machine.memory.shadows.get(address) {
        None => reveal(guest, &address.span(1)),
        Some(_) => {
            guest.machine.cpu.note_detour(Detour::SharedMemory);
            let is_fetched = instruction.is_none() || address == guest.registers().pc().page_end();
            is_fetched && shared_code::let_run(guest, address)
        }
    };
    if is_revealed && !has_begun {
        return Stop::Limit;
    } else if let Some(instruction) =
        instruction.filter(|_| guest.map.shadow_alias(address).is_some())
        && let Some(stop) = shared_access::run(guest, &instruction, address, robust)
    {
        return stop;
    }
    let (mut stepper, mut patience) = (Stepper { guest, robust, opened: Vec::new() }, 1);
    for _ in 0..MOST_STEPS {
        if stepper.guest.is_at_breakpoint() {
            return Stop::Breakpoint;
        }
        match stepper.complete_instruction() {
            Ok(used_shadow) => patience = if used_shadow { PATIENCE } else { patience - 1 },
            Err(stop) => return stop,
        }
        // What the guest has just read may tell it that other memory has changed.
        if patience == 0 || stepper.guest.may_have_news {
            break;
        }
    }
    Stop::Limit
}

/// Runs one such instruction, breakpoint or not.
pub fn step_once(guest: &mut Guest, robust: RobustList) -> Option<Stop> {
    Stepper { guest, robust, opened: Vec::new() }.complete_instruction().err()
}

/// A shadowed part of one access.
struct Touched {
    access: Access,
    part: Range<GuestAddr>,
    alias: Alias,
    /// What the shadow held before, where a write must be compared with it.
    before: Vec<u8>,
}

struct Stepper<'a> {
    guest: &'a mut Guest,
    robust: RobustList,
    /// The shadow's pages that are not hidden for the time being.
    opened: Vec<Range<GuestAddr>>,
}

impl Drop for Stepper<'_> {
    fn drop(&mut self) {
        self.opened.iter().for_each(|pages| _ = self.guest.machine.memory.set_hidden(pages, true));
    }
}

impl Stepper<'_> {
    /// Returns whether the instruction used shadowed memory.
    fn complete_instruction(&mut self) -> Result<bool, Stop> {
        let mut used_shadow = false;
        loop {
            match self.try_instruction(&mut used_shadow) {
                Ok(()) => return Ok(used_shadow),
                // Another process came between the read and the write of a locked instruction.
                Err(Stop::Limit) => {}
                Err(Stop::Hidden(at)) if reveal(self.guest, &at.span(1)) => {}
                Err(Stop::Hidden(at)) => {
                    let fault = Fault::from_denied(Denied::PastEnd(at), Fault::READING);
                    return Err(Stop::Fault(fault));
                }
                Err(stop) => return Err(stop),
            }
        }
    }

    fn try_instruction(&mut self, used_shadow: &mut bool) -> Result<(), Stop> {
        let pc = self.guest.registers().pc();
        self.prepare(&pc.span(LONGEST_INSTRUCTION), true);
        let instruction = self.guest.machine.decode()?;
        let is_atomic = shared_access::is_locked(&instruction);
        let mut touched = Vec::new();
        for access in self.guest.machine.cpu.accesses(&instruction) {
            let is_compared = access.writes && (is_atomic || !access.is_certain);
            for (part, alias) in self.prepare(&access.range(), access.reads || is_compared) {
                let before = if is_compared { self.shadow(&part) } else { Vec::new() };
                touched.push(Touched { access, part, alias, before });
            }
        }
        *used_shadow |= !touched.is_empty();
        touched.retain(|it| it.access.writes);
        if !touched.is_empty() {
            // A lock looks the same after another process has had it, and changed something.
            self.guest.may_have_news |= is_atomic;
            self.robust.publish(self.guest);
        }
        self.step_and_write_through(&instruction, &touched, is_atomic)
    }

    fn step_and_write_through(
        &mut self,
        instruction: &Instruction,
        written: &[Touched],
        is_atomic: bool,
    ) -> Result<(), Stop> {
        let (registers, count) = (*self.guest.registers(), self.guest.count());
        let stop = self.guest.machine.step();
        let repeats = registers.general[RCX].wrapping_sub(self.guest.registers().general[RCX]);
        for Touched { access, part, alias, before } in written {
            let done = match is_repeated(instruction) {
                true => overlap(&Access { repeats, ..*access }.range(), part),
                false if self.guest.count() == count && !instruction.is_vsib() => continue,
                false => part.clone(),
            };
            if done.is_empty() {
                continue;
            }
            shared_code::note_store(self.guest, &done);
            let after = self.shadow(&done);
            if !is_atomic || access.size != after.len() as u64 {
                // SAFETY: it is that part's alias.
                unsafe { write_through(*alias, done.start, &after, before) };
            // SAFETY: the guest has just written the shadow, whose alias has the same rights.
            } else if after != *before && !unsafe { exchange(alias.of(done.start), before, &after) }
            {
                let machine = &mut self.guest.machine;
                let _ = machine.memory.poke(part.start, before);
                (machine.cpu.registers, machine.cpu.count) = (registers, count);
                return Err(Stop::Limit);
            }
        }
        stop.map_or(Ok(()), Err)
    }

    /// Opens the shadowed parts of `range` for one instruction, and returns them. What lies past the
    /// end of a file stays hidden, so that the instruction stops there.
    fn prepare(
        &mut self,
        range: &Range<GuestAddr>,
        is_read: bool,
    ) -> Vec<(Range<GuestAddr>, Alias)> {
        let mut parts = self.guest.map.shadowed_parts(range);
        for (part, alias) in &mut parts {
            if !is_read && !alias.read(&(part.end - 1..part.end)).is_empty() {
                self.open(part);
                continue;
            }
            // A write goes only to a page that exists, and a refresh finds out which do.
            if let Err(Denied::PastEnd(at)) = shadow::refresh(self.guest, part) {
                let missing = (at..part.end).pages();
                let _ = self.guest.machine.memory.set_hidden(&missing, true);
                part.end = missing.start.max(part.start);
            }
            if !part.is_empty() {
                self.open(part);
            }
        }
        parts.retain(|(part, _)| !part.is_empty());
        parts
    }

    fn open(&mut self, part: &Range<GuestAddr>) {
        let memory = &mut self.guest.machine.memory;
        if memory.check(&part.pages(), READ).is_ok() {
            return;
        }
        for (pages, _) in memory.areas(&part.pages()).into_iter().filter(|(_, it)| it.hidden) {
            let _ = memory.set_hidden(&pages, false);
            self.opened.push(pages);
        }
    }

    fn shadow(&self, part: &Range<GuestAddr>) -> Vec<u8> {
        let mut bytes = alloc::vec![0; part.length() as usize];
        let _ = self.guest.machine.memory.peek(part.start, &mut bytes);
        bytes
    }
}

/// Writes all of `after`; or, for a store that may have left some bytes alone, what differs from
/// `before`. If the file has just been cut short, the bytes are lost.
///
/// # Safety
/// `alias` must be that of the mapping which holds those addresses.
unsafe fn write_through(alias: Alias, start: GuestAddr, after: &[u8], before: &[u8]) {
    // SAFETY: the caller's promise.
    let write = |at: usize, bytes: &[u8]| _ = unsafe { alias.write(start + at as u64, bytes) };
    if before.is_empty() {
        return write(0, after);
    }
    let changed = after.iter().zip(before).enumerate().filter(|(_, (new, old))| new != old);
    changed.for_each(|(at, (new, _))| write(at, &[*new]));
}

/// Replaces `old` by `new` in one step, and returns whether it was still there.
///
/// # Safety
/// The address must lie in a writable alias, and the length that of a locked operand.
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
