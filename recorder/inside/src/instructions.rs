//! Instructions whose results a replay could not repeat.

use alloc::format;
use alloc::vec::Vec;

use pinball_engine::access::is_repeated;
use pinball_engine::cpuid::{self, Level};
use pinball_engine::fault::Fault;
use pinball_engine::sys::{self, Errno};
use pinball_engine::{Instruction, Mnemonic, Stop};
use pinball_format::event::{Assignment, Kind, Topic};
use pinball_guest::GuestRange;
use pinball_guest::registers::{RAX, RBX, RCX, RDX, RIP, Registers};

use crate::recorder::Recorder;
use crate::task::Task;

impl Task {
    pub fn unrepeatable(&mut self, instruction: &Instruction) {
        let (before, count) = (*self.registers(), self.recorder.machine.cpu.count.0);
        let written = match instruction.op_count() {
            0 => Vec::new(),
            _ => self.recorder.machine.cpu.accesses(instruction),
        };
        let outcome = self.find_result(instruction);
        let recorder = &mut *self.recorder;
        let after = core::mem::replace(&mut recorder.machine.cpu.registers, before);
        recorder.machine.cpu.count.0 = count;
        match outcome {
            Ok(()) => {}
            Err(Stop::Fault(fault)) => return self.deliver_fault(fault, true),
            Err(Stop::Hidden(address)) if recorder.reveal(&address.span(1).raw()) => return,
            Err(_) => return self.deliver_fault(Fault::GENERAL, true),
        }
        recorder.log.at_call = true;
        written
            .iter()
            .filter(|access| access.writes)
            .for_each(|access| recorder.log_memory(access.range().raw()));
        let words = before.to_words().into_iter().zip(after.to_words()).enumerate();
        let mut changed = words
            .filter(|&(index, (old, new))| index != RIP && old != new)
            .map(|(index, (_, value))| Assignment { register: index as u8, value });
        let results = core::array::from_fn(|_| changed.next());
        recorder.complete(Kind::Instruction {
            name: name_of(instruction),
            length: instruction.len() as u8,
            results,
        });
        recorder.machine.cpu.registers = Registers { rip: instruction.next_ip(), ..after };
    }

    fn find_result(&mut self, instruction: &Instruction) -> Result<(), Stop> {
        let (level, components) = (
            Level::from_number(self.recorder.settings.level),
            self.recorder.machine.cpu.components,
        );
        let general = &mut self.registers().general;
        match instruction.mnemonic() {
            Mnemonic::Cpuid => {
                let answer = cpuid::identify(level, general[RAX] as u32, general[RCX] as u32);
                [RAX, RBX, RCX, RDX]
                    .into_iter()
                    .zip(answer)
                    .for_each(|(at, value)| general[at] = value.into());
            }
            Mnemonic::Rdtsc => {
                // SAFETY: `rdtsc` has no effect.
                let now = unsafe { core::arch::x86_64::_rdtsc() };
                (general[RAX], general[RDX]) = (now & 0xffff_ffff, now >> 32);
            }
            Mnemonic::Xgetbv if general[RCX] as u32 == 0 => {
                (general[RAX], general[RDX]) = (components, 0)
            }
            Mnemonic::Xgetbv => return Err(Stop::Fault(Fault::GENERAL)),
            Mnemonic::Int => {
                let number =
                    core::mem::replace(&mut general[RAX], sys::join(Err(Errno::ENOSYS)) as u64);
                self.recorder.note(
                    Topic::Denied,
                    format!(
                        "int 0x80, call {number} (ENOSYS): 32-bit system calls are not recorded"
                    ),
                );
            }
            _ => return self.recorder.machine.run_natively(instruction),
        }
        Ok(())
    }
}

impl Recorder {
    /// Logs what the instruction at `rip` has done before its fault, since a replay does not run it.
    pub fn log_unfinished(&mut self) {
        let Ok(instruction) = self.machine.decode() else { return };
        if is_repeated(&instruction) {
            self.log(Kind::PartialRepeat { remaining: self.machine.cpu.registers.general[RCX] });
        } else if instruction.is_vsib() {
            for access in self.machine.cpu.unmasked_accesses(&instruction) {
                let bytes = &mut [0; 8][..access.size.min(8) as usize];
                if access.writes && self.machine.memory.peek(access.address, bytes).is_ok() {
                    self.log_write(access.address.0, bytes);
                }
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
