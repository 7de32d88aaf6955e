//! Loads a program and builds its first stack, as the kernel would.

use alloc::vec::Vec;

use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::{MAP_NORESERVE, MAP_PRIVATE};
use linux_raw_sys::prctl::{PR_SET_MM, PR_SET_MM_MAP, PR_SET_NAME};
use object::LittleEndian as LE;
use object::elf::{self, ProgramHeader64};
use pinball_engine::cpuid::{self, Level};
use pinball_engine::layout::{PAGE, page_of, pages_of};
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_engine::vector::standard_size;
use pinball_guest::registers::{RSP, Registers, flags};
use pinball_runtime::start::Start;

use crate::kernel::{self, bytes_of};
use crate::procfs::Appearance;
use crate::program::Elf;
use crate::recorder::Recorder;
use crate::space::{Request, STACK_TOP};

/// The entries of the host's auxiliary vector that hold for the guest too.
const INHERITED: [u32; 7] = [AT_PAGESZ, AT_CLKTCK, AT_UID, AT_EUID, AT_GID, AT_EGID, AT_SECURE];
const HAS_BASE_INSTRUCTIONS: u64 = 2;

/// A program and what it is started with.
pub struct Launch<'a> {
    pub program: &'a Elf,
    pub interpreter: Option<&'a Elf>,
    pub path: &'a [u8],
    pub arguments: &'a [Vec<u8>],
    pub environment: &'a [Vec<u8>],
}

fn protection_of(segment: &ProgramHeader64<LE>) -> u8 {
    let rights = [(elf::PF_R, READ), (elf::PF_W, WRITE), (elf::PF_X, EXECUTE)];
    rights
        .into_iter()
        .filter(|(flag, _)| segment.p_flags.get(LE).contains(*flag))
        .map(|(_, right)| right)
        .sum()
}

pub fn terminated(strings: &[Vec<u8>]) -> Vec<u8> {
    strings.iter().flat_map(|string| string.iter().copied().chain([0])).collect()
}

impl Recorder {
    pub fn load(&mut self, launch: &Launch, host: &Start) -> sys::Result<()> {
        let Launch { program, interpreter, .. } = *launch;
        // The loader first, so that it is at the same place in every process.
        let interpreter_shift = interpreter.map(|it| self.load_segments(it)).transpose()?;
        let shift = self.load_segments(program)?;
        let entry = program.header.e_entry.get(LE).wrapping_add(shift);
        let headers = program.header.e_phoff.get(LE);
        let holder = program
            .loads()
            .find(|it| headers.wrapping_sub(it.p_offset.get(LE)) < it.p_filesz.get(LE));
        let headers = holder.map_or(0, |it| headers - it.p_offset.get(LE) + it.p_vaddr.get(LE));
        let level = Level::from_number(self.settings.level);
        let mut auxiliary: Vec<_> =
            INHERITED.into_iter().map(|key| (key, host.value(key))).collect();
        auxiliary.extend([
            (AT_MINSIGSTKSZ, standard_size(self.machine.cpu.components) as u64 + 944),
            (AT_HWCAP, cpuid::identify(level, 1, 0)[3].into()),
            (
                AT_HWCAP2,
                if level == Level::Native {
                    host.value(AT_HWCAP2) & HAS_BASE_INSTRUCTIONS
                } else {
                    0
                },
            ),
            (AT_PHDR, headers.wrapping_add(shift)),
            (AT_PHENT, size_of::<ProgramHeader64<LE>>() as u64),
            (AT_PHNUM, program.segments.len() as u64),
            (AT_BASE, interpreter_shift.unwrap_or(0)),
            (AT_FLAGS, 0),
            (AT_ENTRY, entry),
        ]);
        let rsp = self.build_stack(launch, auxiliary)?;
        let rip = interpreter
            .zip(interpreter_shift)
            .map_or(entry, |(it, shift)| it.header.e_entry.get(LE).wrapping_add(shift));
        self.machine.cpu.registers =
            Registers { rip, rflags: flags::ALWAYS, ..Registers::default() };
        self.machine.cpu.registers.general[RSP] = rsp;
        self.log_registers();
        let span = program.span();
        self.tell_kernel(
            launch.path,
            span.start.wrapping_add(shift)..span.end.wrapping_add(shift),
            rsp,
        );
        Ok(())
    }

    /// Returns by how much its addresses were shifted.
    fn load_segments(&mut self, file: &Elf) -> sys::Result {
        let span = file.span();
        let alignment = file
            .loads()
            .map(|it| it.p_align.get(LE))
            .filter(|it| it.is_power_of_two())
            .fold(PAGE, u64::max);
        let start = if file.is_fixed() {
            Some(span.start)
        } else {
            self.space.place_code(span.end - span.start, alignment)
        };
        let shift = start.ok_or(Errno::ENOMEM)?.wrapping_sub(span.start);
        for segment in file.loads() {
            let (start, protection) =
                (segment.p_vaddr.get(LE).wrapping_add(shift), protection_of(segment));
            let (stored_end, end) =
                (start + segment.p_filesz.get(LE), start + segment.p_memsz.get(LE));
            let stored = if stored_end == start {
                page_of(start)..page_of(start)
            } else {
                pages_of(&(start..stored_end))
            };
            if !stored.is_empty() {
                let request = Request::new(
                    protection,
                    MAP_PRIVATE,
                    file.fd.0,
                    page_of(segment.p_offset.get(LE)),
                )?;
                self.map_request(stored.clone(), &request)?;
                if end > stored_end {
                    self.force(stored_end, &alloc::vec![0; (stored.end - stored_end) as usize])?;
                }
            }
            if end > stored.end {
                self.map_zeros(pages_of(&(stored.end..end)), protection, 0, b"")?;
            }
        }
        Ok(shift)
    }

    /// Maps and fills the stack, and returns the stack pointer.
    fn build_stack(&mut self, launch: &Launch, mut auxiliary: Vec<(u32, u64)>) -> sys::Result {
        let size = Self::stack_limit();
        let usual =
            Some(STACK_TOP - size).filter(|&start| self.space.vacant.has(&(start..STACK_TOP)));
        let bottom = usual.or_else(|| self.space.place(size)).ok_or(Errno::ENOMEM)?;
        let wants_code = |it: &ProgramHeader64<LE>| {
            it.p_type.get(LE) == elf::PT_GNU_STACK && protection_of(it) & EXECUTE != 0
        };
        let protection =
            READ | WRITE | if launch.program.segments.iter().any(wants_code) { EXECUTE } else { 0 };
        self.space.stack = bottom..bottom + size;
        self.map_zeros(bottom..bottom + size, protection, MAP_NORESERVE, b"[stack]")?;

        let mut random = [0u8; 16];
        // SAFETY: the kernel writes inside `random`.
        unsafe { sys::call(Sysno::getrandom, [sys::output(&mut random), 16]) }?;
        let (arguments, environment) =
            (terminated(launch.arguments), terminated(launch.environment));
        let parts: [&[u8]; 6] =
            [&random, b"x86_64\0", &arguments, &environment, launch.path, &[0; 9]];
        let strings = parts.concat();
        let at = |part: usize| {
            bottom + size - parts[part..].iter().map(|it| it.len() as u64).sum::<u64>()
        };
        auxiliary.extend([
            (AT_RANDOM, at(0)),
            (AT_PLATFORM, at(1)),
            (AT_EXECFN, at(4)),
            (AT_NULL, 0),
        ]);
        let auxiliary: Vec<u64> =
            auxiliary.into_iter().flat_map(|(key, value)| [key.into(), value]).collect();

        let mut words = alloc::vec![launch.arguments.len() as u64];
        for (list, start) in [(launch.arguments, at(2)), (launch.environment, at(3))] {
            words.extend(list.iter().scan(start, |next, it| {
                Some(core::mem::replace(next, *next + it.len() as u64 + 1))
            }));
            words.push(0);
        }
        let as_bytes =
            |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
        words.extend(&auxiliary);
        let rsp = (at(0) - 8 * words.len() as u64) & !15;
        self.write(at(0), &strings)
            .and_then(|()| self.write(rsp, &as_bytes(&words)))
            .map_err(|_| Errno::E2BIG)?;
        self.appearance = Appearance {
            arguments: at(2)..at(3),
            environment: at(3)..at(4),
            auxiliary: as_bytes(&auxiliary),
        };
        Ok(rsp)
    }

    /// Lets `ps` and `/proc` show the guest to other processes, where the kernel allows it.
    fn tell_kernel(&self, path: &[u8], program: core::ops::Range<u64>, rsp: u64) {
        let name = kernel::text(path.rsplit(|&byte| byte == b'/').next().unwrap_or(path));
        let _ = kernel::plain(Sysno::prctl, [PR_SET_NAME.into(), sys::input(&*name)]);
        let (Appearance { arguments, environment, auxiliary }, heap) =
            (&self.appearance, self.space.heap.start);
        let keeps_program = u64::from(u32::MAX) << 32;
        let map = [
            program.start,
            program.end,
            program.end,
            program.end,
            heap,
            heap,
            rsp,
            arguments.start,
            arguments.end,
            environment.start,
            environment.end,
            sys::input(&**auxiliary),
            keeps_program | auxiliary.len() as u64,
        ];
        let _ = kernel::plain(
            Sysno::prctl,
            [PR_SET_MM.into(), PR_SET_MM_MAP.into(), sys::input(&map), bytes_of(&map).len() as u64],
        );
    }
}
