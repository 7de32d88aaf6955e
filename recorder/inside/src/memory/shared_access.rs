//! Gets the guest past an instruction for which translated code has left, or that has used shadowed
//! memory for the first time. No page is opened for it, so this takes no system call.

use pinball_engine::access::is_repeated;
use pinball_engine::detours::Detour;
use pinball_engine::memory::{READ, WRITE};
use pinball_engine::{Instruction, LockGuard, Mnemonic, Stop};
use pinball_guest::registers::{RAX, RCX, RDI, RSI, flags};
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};

use super::guest::Guest;
use super::robust::RobustList;
use super::{shadow, shared_code};

/// Memory that changes between our refresh and the instruction this often is left to the stepper.
const MOST_TRIES: usize = 8;

/// When a locked instruction must come here. A lock looks the same after another process has had it
/// and changed a file or code; and the kernel must know of a robust mutex before it is taken.
#[inline]
pub fn lock_guard(guest: &Guest, robust: RobustList) -> LockGuard {
    match robust.pending_word() {
        _ if guest.watch_list.has_eager() || shared_code::exists(guest) => LockGuard::Always,
        Some(word) => LockGuard::WhileSet(word),
        None => LockGuard::Never,
    }
}

pub(super) fn is_locked(instruction: &Instruction) -> bool {
    instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg
}

/// The frequent case: a load only needs its shadow refreshed, and can then run in translated code.
/// False for any other, and for a load that has just had that done in vain.
#[inline]
pub fn refresh_stale_load(guest: &mut Guest) -> bool {
    let stale = guest.machine.cpu.stale_load.take().filter(|(count, _)| *count == guest.count());
    let Some((_, read)) = stale.filter(|(count, _)| guest.read_ahead.is_first_try(*count)) else {
        return false;
    };
    guest.machine.cpu.note_detour(Detour::SharedMemory);
    shadow::refresh_around(guest, &read);
    true
}

/// Runs the instruction at `rip`, which needs the shadowed `address`. `None` if it must be stepped.
pub fn run(
    guest: &mut Guest,
    instruction: &Instruction,
    address: GuestAddr,
    robust: RobustList,
) -> Option<Stop> {
    if guest.registers().rflags & flags::TRAP != 0 {
        return None;
    } else if !guest.machine.learn_sharing(instruction, address) {
        return run_string(guest, instruction).map(|()| Stop::Limit);
    }
    let access = *guest.machine.cpu.accesses(instruction).first()?;
    if is_locked(instruction) {
        robust.publish(guest);
        guest.may_have_news = true;
    }
    for _ in 0..MOST_TRIES {
        if access.reads {
            shadow::refresh_around(guest, &access.range());
        }
        match guest.machine.run_on_shadow(instruction) {
            Ok(()) if access.writes => shared_code::note_store(guest, &access.range()),
            Ok(()) => {}
            Err(Stop::Hidden(at)) if at == access.address && access.reads => continue,
            Err(Stop::Hidden(_)) => break,
            Err(stop) => return Some(stop),
        }
        return Some(Stop::Limit);
    }
    None
}

/// Does the work of a `movs` or `stos` that goes forwards, and that cannot fault.
fn run_string(guest: &mut Guest, instruction: &Instruction) -> Option<()> {
    use Mnemonic::*;
    let is_move = match instruction.mnemonic() {
        Movsb | Movsw | Movsd | Movsq if instruction.is_string_instruction() => true,
        Stosb | Stosw | Stosd | Stosq => false,
        _ => return None,
    };
    let (registers, accesses) = (*guest.registers(), guest.machine.cpu.accesses(instruction));
    let (general, is_repeated) = (registers.general, is_repeated(instruction));
    let size = instruction.memory_size().size();
    let length = (size as u64).checked_mul(if is_repeated { general[RCX] } else { 1 })?;
    let target = GuestAddr(general[RDI]).checked_span(length)?;
    let source = GuestAddr(general[RSI]).checked_span(if is_move { length } else { 0 })?;
    // With a segment or 32-bit addresses, the accesses are not these.
    let is_plain =
        accesses.iter().all(|it| it.range() == if it.writes { &target } else { &source }.clone());
    if !is_plain
        || registers.rflags & flags::DIRECTION != 0
        || !overlap(&source, &target).is_empty()
        || !guest.can_use(&source, READ)
        || !guest.can_use(&target, WRITE)
    {
        return None;
    }
    let mut buffer = [0; PAGE as usize];
    if !is_move {
        let elements = buffer[..length.min(PAGE) as usize].chunks_mut(size);
        elements.for_each(|it| it.copy_from_slice(&general[RAX].to_le_bytes()[..size]));
    }
    for done in (0..length).step_by(PAGE as usize) {
        let bytes = &mut buffer[..(length - done).min(PAGE) as usize];
        // If a file has just been cut short, the shadow's old bytes are read, and new ones are lost.
        if is_move && guest.read(source.start + done, bytes).is_err() {
            let _ = guest.machine.memory.peek(source.start + done, bytes);
        }
        guest.store(target.start + done, bytes);
    }
    shared_code::note_store(guest, &target);
    guest.machine.retire();
    let registers = guest.registers();
    registers.general[RSI] += source.length();
    (registers.general[RDI], registers.rip) = (target.end.0, instruction.next_ip());
    if is_repeated {
        registers.general[RCX] = 0;
    }
    Some(())
}
