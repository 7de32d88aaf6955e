//! Takes over the mappings that a running process has, and gives them back.

use alloc::format;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::layout::Layout;
use pinball_engine::memory::{Area, EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::Topic;
use pinball_guest::{GuestAddr, GuestRange};
use pinball_link::{Contents, Region, Stubs};

use crate::host::files::Fd;
use crate::memory::mmap::{self, Existing};
use crate::memory::{Backing, Guest, Mapping, OnFork, change, dump, snapshot};

/// The kernel keeps this far between a stack and the mapping below it.
const STACK_GAP: u64 = 1 << 20;
/// It leaves a stack at least this much room, so that the limit can be raised.
const LEAST_STACK_ROOM: u64 = 128 << 20;
/// The opcode of `jmp` with a 32-bit displacement.
const JUMP: u8 = 0xe9;

fn describe(region: &Region) -> Mapping {
    let ((file, offset), name) = (region.file, &region.name);
    let is_shared = matches!(region.contents, Contents::CleanShared | Contents::Shared);
    let mut mapping = match region.contents {
        Contents::Anonymous | Contents::Stack | Contents::Clocks => Mapping::zeros(name),
        _ => Mapping::of_file(name, file, (GuestAddr(region.range.start), offset), is_shared),
    };
    mapping.on_fork = OnFork { drops: region.is_dropped, wipes: region.is_wiped };
    mapping
}

/// Logs every mapping, and returns whether all of them can be recorded. `next_file` gives that of
/// each program or library in turn.
///
/// # Safety
/// `regions` must be the process's mappings, and no thread may be running its code.
pub unsafe fn adopt_all(
    guest: &mut Guest,
    regions: &[Region],
    stubs: &Stubs,
    mut next_file: impl FnMut() -> Option<Fd>,
) -> bool {
    let (mut below, mut is_whole) = (GuestAddr::NULL, true);
    for region in regions {
        let file = (region.contents == Contents::Program).then(&mut next_file).flatten();
        let range = GuestAddr::range(&region.range);
        // SAFETY: the caller's promise, here and below.
        if let Err(errno) = unsafe { adopt(guest, region, file, below, stubs) } {
            guest.note(Topic::Lost, format!("the mapping at {} ({errno})", range.start));
            // SAFETY: as above.
            unsafe { adopt_in_place(guest, range.clone(), region.protection, describe(region)) };
            is_whole = false;
        }
        below = range.end;
    }
    // SAFETY: with 0 it only asks.
    let end = GuestAddr(unsafe { sys::call(Sysno::brk, []) }.unwrap_or(0));
    guest.map.heap = end..end;
    is_whole
}

/// # Safety
/// As for [`adopt_all`].
unsafe fn adopt(
    guest: &mut Guest,
    region: &Region,
    file: Option<Fd>,
    below: GuestAddr,
    stubs: &Stubs,
) -> sys::Result<()> {
    let (mut range, mut mapping) = (GuestAddr::range(&region.range), describe(region));
    let Region { protection, contents, ref written, .. } = *region;
    match contents {
        Contents::Anonymous | Contents::Clocks => {}
        Contents::Stack => {
            let room = change::stack_limit().max(LEAST_STACK_ROOM);
            range.start = range.end.saturating_sub(room).max(below + STACK_GAP).min(range.start);
            guest.map.stack = range.clone();
        }
        Contents::Vdso => mapping.backing = store_vdso(guest, &range, stubs),
        Contents::Program | Contents::Data | Contents::CleanShared | Contents::Shared => {
            let existing = Existing {
                range,
                protection,
                mapping,
                contents,
                written,
                fd: file.as_ref().map(|it| it.0),
            };
            // SAFETY: the caller's promise.
            return unsafe { mmap::adopt(guest, existing) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { adopt_in_place(guest, range, protection, mapping) };
    written.iter().for_each(|pages| dump::log_pages(guest, &GuestAddr::range(pages), true));
    Ok(())
}

/// # Safety
/// The range must be the guest's, and have that protection.
unsafe fn adopt_in_place(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    protection: u8,
    mapping: Mapping,
) {
    // SAFETY: the caller's promise. The injector has kept the engine's areas clear of such ranges.
    unsafe { guest.machine.memory.adopt(range.clone(), Area { protection, hidden: false }) };
    change::replace(guest, range, protection, mapping);
}

/// The vDSO reads memory that the kernel changes. So in the log, each of its functions starts with a
/// jump to a stub that makes a system call, and we stop there at a breakpoint.
fn store_vdso(guest: &mut Guest, range: &Range<GuestAddr>, stubs: &Stubs) -> Backing {
    let mut bytes = alloc::vec![0; range.length() as usize];
    crate::memory::alias::read_into(range.start.0, &mut bytes);
    for &(entry, stub) in &stubs.redirects {
        let [a, b, c, d] = (stub.0.wrapping_sub(entry.0 + 5) as u32).to_le_bytes();
        bytes[(entry - range.start) as usize..][..5].copy_from_slice(&[JUMP, a, b, c, d]);
    }
    guest.set_breakpoints(stubs.redirects.iter().map(|&(entry, _)| entry).collect());
    Backing::Vdso(guest.log.store(&bytes))
}

/// Puts the real mappings in the place of the guest's pages, with the rights that the guest gave them.
///
/// # Safety
/// Neither the engine nor any alias may be used again.
pub unsafe fn give_back(guest: &mut Guest, layout: Layout, stack_start: GuestAddr) {
    guest.machine.memory.unprotect_code(&GuestAddr::USER);
    for (mut range, mapping) in guest.map.parts(&GuestAddr::USER) {
        snapshot::write_back(guest, &range, &mapping);
        let alias = mapping.alias().map(|alias| alias.of_range(&range));
        if range.contains(&stack_start) {
            range.start = stack_start;
        }
        // SAFETY: the alias stands for the guest's memory, and the caller's promise.
        unsafe {
            alias.iter().for_each(|alias| _ = sys::move_pages(alias.clone(), range.start.0));
            for (part, Area { protection, hidden }) in guest.machine.memory.areas(&range) {
                if hidden || alias.is_some() || protection & (EXECUTE | READ) != READ {
                    let _ = sys::protect(&part.raw(), protection.into());
                }
            }
        }
    }
    change::drop_shadows(guest);
    let [low, high] = layout.areas();
    // SAFETY: no translated code runs any more. The advice changes nothing in this process, but a
    // thread that has detached can fork before the last has.
    unsafe {
        let _ = sys::unmap(&low);
        let _ = sys::advise(&high, k::MADV_DONTFORK);
    }
}

/// `brk`. The kernel must know where the heap ends when we have gone, so it moves the end itself.
pub fn move_break(guest: &mut Guest, wanted: GuestAddr) -> GuestAddr {
    let old = guest.map.heap.end.round_up_to_page();
    let is_possible = wanted <= old || guest.map.is_free(&(old..wanted.round_up_to_page()));
    // SAFETY: the kernel maps free addresses, or unmaps the guest's.
    let moved = unsafe { sys::call(Sysno::brk, [if is_possible { wanted.0 } else { 0 }]) };
    guest.map.heap.end = moved.map_or(guest.map.heap.end, GuestAddr);
    let new = guest.map.heap.end.round_up_to_page();
    if new > old {
        // SAFETY: the kernel has just mapped it so.
        unsafe { adopt_in_place(guest, old..new, READ | WRITE, Mapping::zeros(b"[heap]")) };
    } else if new < old {
        let _ = change::unmap(guest, &(new..old));
    }
    guest.map.heap.end
}
