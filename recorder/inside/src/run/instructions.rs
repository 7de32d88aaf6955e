//! Instructions whose effects a replay could not repeat by running them.

use alloc::format;
use alloc::vec::Vec;

use pinball_engine::access::is_repeated;
use pinball_engine::cpuid::{self, Level};
use pinball_engine::fault::Fault;
use pinball_engine::sys::{self, Errno};
use pinball_engine::{Features, Instruction, Mnemonic, Stop};
use pinball_format::event::{Assignment, Kind, Topic};
use pinball_guest::Registers;
use pinball_guest::registers::{RAX, RBX, RCX, RDX, RIP};

use crate::host::clock::cycles;
use crate::memory::{Guest, snapshot};

/// Runs one such instruction, and logs its results. `level` is the number of the CPU's level.
pub fn run_unrepeatable(
    guest: &mut Guest,
    instruction: &Instruction,
    level: u8,
) -> Result<(), Fault> {
    let (before, count) = (*guest.registers(), guest.count());
    let accesses = match instruction.op_count() {
        0 => Vec::new(),
        _ => guest.machine.cpu.accesses(instruction),
    };
    let outcome = find_result(guest, instruction, Level::from_number(level));
    let after = core::mem::replace(guest.registers(), before);
    guest.machine.cpu.count = count;
    match outcome {
        Ok(()) => {}
        Err(Stop::Fault(fault)) => return Err(fault),
        // The guest comes to the instruction again.
        Err(Stop::Hidden(address)) if snapshot::reveal(guest, &address.span(1)) => return Ok(()),
        Err(_) => return Err(Fault::GENERAL),
    }
    guest.log.at_call = true;
    if Features::of(instruction).meets(Features::TRANSCENDENTALS) {
        log_transcendental(guest, instruction);
        return Ok(());
    }
    accesses.iter().filter(|it| it.writes).for_each(|it| guest.log_in_place(it.range()));
    let words = before.to_words().into_iter().zip(after.to_words()).enumerate();
    let mut changed = words
        .filter(|&(index, (old, new))| index != RIP && old != new)
        .map(|(index, (_, value))| Assignment { register: index as u8, value });
    let (name, results) = (name_of(instruction), core::array::from_fn(|_| changed.next()));
    guest.complete(Kind::Instruction { name, length: instruction.len() as u8, results });
    *guest.registers() = Registers { rip: instruction.next_ip(), ..after };
    Ok(())
}

fn log_transcendental(guest: &mut Guest, instruction: &Instruction) {
    let (top, length) = (guest.machine.cpu.x87_top(), instruction.len() as u8);
    let has_two = matches!(instruction.mnemonic(), Mnemonic::Fsincos | Mnemonic::Fptan);
    let results = top.registers[..1 + usize::from(has_two)].as_flattened();
    guest.complete(Kind::Transcendental { length, fsw: top.status, ftw: top.tags, results });
    guest.registers().rip = instruction.next_ip();
}

fn find_result(guest: &mut Guest, instruction: &Instruction, level: Level) -> Result<(), Stop> {
    let components = guest.machine.cpu.components;
    let general = &mut guest.registers().general;
    match instruction.mnemonic() {
        Mnemonic::Cpuid => {
            let answer = cpuid::identify(level, general[RAX] as u32, general[RCX] as u32);
            [RAX, RBX, RCX, RDX]
                .into_iter()
                .zip(answer)
                .for_each(|(at, it)| general[at] = it.into());
        }
        Mnemonic::Rdtsc => {
            let now = cycles();
            (general[RAX], general[RDX]) = (now & 0xffff_ffff, now >> 32);
        }
        Mnemonic::Xgetbv if general[RCX] as u32 == 0 => {
            (general[RAX], general[RDX]) = (components, 0)
        }
        Mnemonic::Xgetbv => return Err(Stop::Fault(Fault::GENERAL)),
        Mnemonic::Int => {
            let number =
                core::mem::replace(&mut general[RAX], sys::join(Err(Errno::ENOSYS)) as u64);
            let text =
                format!("int 0x80, call {number} (ENOSYS): 32-bit system calls are not recorded");
            guest.note(Topic::Denied, text);
        }
        _ => return guest.machine.run_natively(instruction),
    }
    Ok(())
}

/// Logs what the instruction at `rip` has done before its fault, since a replay does not run it.
pub fn log_unfinished(guest: &mut Guest) {
    let Ok(instruction) = guest.machine.decode() else { return };
    if is_repeated(&instruction) {
        let remaining = guest.registers().general[RCX];
        guest.log_event(Kind::PartialRepeat { remaining });
    } else if instruction.is_vsib() {
        for access in guest.machine.cpu.unmasked_accesses(&instruction) {
            let bytes = &mut [0; 8][..access.size.min(8) as usize];
            if access.writes && guest.machine.memory.peek(access.address, bytes).is_ok() {
                guest.log_write(access.address, bytes);
            }
        }
    }
}

fn name_of(instruction: &Instruction) -> &'static str {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Cpuid => "cpuid",
        Rdtsc => "rdtsc",
        Rdtscp => "rdtscp",
        Rdrand => "rdrand",
        Rdseed => "rdseed",
        Rdpid => "rdpid",
        Rdpmc => "rdpmc",
        Rdpru => "rdpru",
        Xgetbv => "xgetbv",
        Int => "int",
        Lsl => "lsl",
        Lar => "lar",
        _ => "system-register",
    }
}
