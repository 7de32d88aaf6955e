//! Loads a program into the guest's memory, and sets its first registers.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::MAP_NORESERVE;
use linux_raw_sys::prctl::{PR_SET_MM, PR_SET_MM_MAP, PR_SET_NAME};
use pinball_engine::cpuid::{self, Level};
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_engine::vector::standard_size;
use pinball_guest::registers::{RSP, flags};
use pinball_guest::{GuestAddr, GuestRange, Registers};
use pinball_runtime::start::Start;

use super::elf::{SEGMENT_HEADER_SIZE, Step};
use super::first_stack::FirstStack;
pub use super::first_stack::{Command, terminated};
use super::privileges::Credentials;
use super::resolve::Program;
use crate::host::files;
use crate::host::ids::Id;
use crate::memory::{Guest, change, mmap};
use crate::state::{Appearance, rseq};

const HWCAP2_FSGSBASE: u64 = 2;
/// What a signal frame takes beside the vector registers.
const FRAME_OVERHEAD: u64 = 944;

pub struct Launch<'a> {
    pub program: &'a Program,
    pub interpreter: Option<&'a Program>,
    pub command: Command<'a>,
    pub level: Level,
    /// What the kernel gave our image.
    pub host: &'a Start,
}

pub fn load(guest: &mut Guest, launch: &Launch) -> sys::Result<Appearance> {
    let Launch { program, interpreter, .. } = *launch;
    let credentials = Credentials::for_program(program.fd.0).map_err(|_| Errno::EPERM)?;
    credentials.map(Credentials::assume).transpose()?;
    // The dynamic loader comes first, so that it is at the same place in every process.
    let interpreter_shift = interpreter.map(|it| map_segments(guest, it)).transpose()?;
    let shift = map_segments(guest, program)?;
    let auxiliary = auxiliary_vector(launch, shift, interpreter_shift.unwrap_or(0));

    let top = map_stack(guest, program.elf.wants_executable_stack())?;
    let mut random = [0u8; 16];
    // SAFETY: the kernel writes inside `random`.
    unsafe { sys::call(Sysno::getrandom, [sys::output(&mut random), 16]) }?;
    let FirstStack { start, bytes, appearance } =
        FirstStack::new(top, &launch.command, random, &auxiliary);
    guest.write(start, &bytes).map_err(|_| Errno::E2BIG)?;

    let (first, first_shift) = interpreter.zip(interpreter_shift).unwrap_or((program, shift));
    let rip = first.elf.entry(first_shift).0;
    *guest.registers() = Registers { rip, rflags: flags::ALWAYS, ..Registers::default() };
    guest.registers().general[RSP] = start.0;
    guest.log_registers();
    let span = program.elf.span();
    let code = span.start.wrapping_add(shift)..span.end.wrapping_add(shift);
    tell_kernel(launch.command.path, &appearance, code, [guest.map.heap.start, start]);
    Ok(appearance)
}

/// Returns by how much the file's addresses were shifted.
fn map_segments(guest: &mut Guest, Program { fd, elf }: &Program) -> sys::Result {
    let span = elf.span();
    let placed = || guest.map.place_code(span.length(), elf.alignment()).ok_or(Errno::ENOMEM);
    let shift = if elf.is_fixed { 0 } else { placed()?.0.wrapping_sub(span.start.0) };
    for step in elf.plan(shift) {
        match step {
            Step::MapFile { pages, protection, offset } => {
                mmap::map(guest, pages, &mmap::Request::of_program(protection, fd.0, offset)?)
            }
            Step::Clear(rest) => guest.force(rest.start, &alloc::vec![0; rest.length() as usize]),
            Step::MapZeros { pages, protection } => {
                change::map_zeros(guest, pages, protection, 0, b"")
            }
        }?;
    }
    Ok(shift)
}

/// Returns the top of the stack.
fn map_stack(guest: &mut Guest, is_executable: bool) -> sys::Result<GuestAddr> {
    let size = change::stack_limit();
    let usual =
        Some(guest.map.stack.end - size).filter(|start| guest.map.is_free(&start.span(size)));
    let stack = usual.or_else(|| guest.map.place(size)).ok_or(Errno::ENOMEM)?.span(size);
    let protection = READ | WRITE | if is_executable { EXECUTE } else { 0 };
    guest.map.stack = stack.clone();
    change::map_zeros(guest, stack, protection, MAP_NORESERVE, b"[stack]")?;
    Ok(guest.map.stack.end)
}

fn auxiliary_vector(launch: &Launch, shift: u64, interpreter: u64) -> Vec<(u32, u64)> {
    let Launch { program: Program { elf, .. }, level, host, .. } = *launch;
    let [user, effective_user, group, effective_group] =
        [Id::User, Id::EffectiveUser, Id::Group, Id::EffectiveGroup].map(|id| u64::from(id.get()));
    let is_secure =
        host.value(AT_SECURE) != 0 || user != effective_user || group != effective_group;
    let shown = if level == Level::Native { HWCAP2_FSGSBASE } else { 0 };
    let (headers, header_count) = elf.headers(shift);
    alloc::vec![
        (AT_PAGESZ, host.value(AT_PAGESZ)),
        (AT_CLKTCK, host.value(AT_CLKTCK)),
        (AT_UID, user),
        (AT_EUID, effective_user),
        (AT_GID, group),
        (AT_EGID, effective_group),
        (AT_SECURE, is_secure.into()),
        (AT_MINSIGSTKSZ, standard_size(level.components()) as u64 + FRAME_OVERHEAD),
        (AT_HWCAP, cpuid::identify(level, 1, 0)[3].into()),
        (AT_HWCAP2, host.value(AT_HWCAP2) & shown),
        (AT_PHDR, headers.0),
        (AT_PHENT, SEGMENT_HEADER_SIZE as u64),
        (AT_PHNUM, header_count as u64),
        (AT_BASE, interpreter),
        (AT_FLAGS, 0),
        (AT_RSEQ_FEATURE_SIZE, rseq::FEATURE_SIZE.into()),
        (AT_RSEQ_ALIGN, rseq::LEAST_SIZE.into()),
        (AT_ENTRY, elf.entry(shift).0),
    ]
}

/// Lets `ps` and `/proc` show the guest to other processes, where the kernel allows it.
fn tell_kernel(
    path: &[u8],
    shown: &Appearance,
    code: Range<GuestAddr>,
    [heap, sp]: [GuestAddr; 2],
) {
    let name = files::c_string(path.rsplit(|&byte| byte == b'/').next().unwrap_or(path));
    let Appearance { arguments, environment, auxiliary } = shown;
    let keeps_program = u64::from(u32::MAX) << 32;
    // A `prctl_mm_map`: code, data, heap, stack, arguments, environment and auxiliary vector.
    #[rustfmt::skip]
    let map = [
        code.start.0, code.end.0, code.end.0, code.end.0, heap.0, heap.0, sp.0,
        arguments.start.0, arguments.end.0, environment.start.0, environment.end.0,
        sys::input(&**auxiliary), keeps_program | auxiliary.len() as u64,
    ];
    let set_map =
        [PR_SET_MM.into(), PR_SET_MM_MAP.into(), sys::input(&map), size_of_val(&map) as u64];
    // SAFETY: the kernel only reads, and we never use its `brk`.
    unsafe {
        let _ = sys::call(Sysno::prctl, [PR_SET_NAME.into(), sys::input(&*name)]);
        let _ = sys::call(Sysno::prctl, set_map);
    }
}
