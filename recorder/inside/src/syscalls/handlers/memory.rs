//! The calls that make, protect, advise on and remove mappings. Each checks its arguments as the
//! kernel does, since the kernel never sees them.

use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::memory::{EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::{GuestAddr, GuestRange, PAGE};

use super::{locking, uring};
use crate::host::files;
use crate::host::outcome::Outcome;
use crate::memory::alias::HUGE_PAGE;
use crate::memory::map::Map;
use crate::memory::{Backing, Guest, Mapping, change, mmap as mapping, sharing, snapshot};
use crate::state::{AddressSpace, Task, Thread};
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Failure, Reply, deny, zero_or_error};
use crate::syscalls::row::Call;

/// The flags that matter to a private mapping of zeros.
const PASSED_ON: u32 = k::MAP_NORESERVE
    | k::MAP_POPULATE
    | k::MAP_LOCKED
    | k::MAP_STACK
    | k::MAP_GROWSDOWN
    | k::MAP_HUGETLB
    | k::MAP_HUGE_MASK << k::MAP_HUGE_SHIFT;
const ALL_RIGHTS: u8 = READ | WRITE | EXECUTE;
const LEAST_HINT: u64 = 1 << 16;

pub(super) fn whole_pages(length: u64) -> sys::Result {
    length
        .checked_next_multiple_of(PAGE)
        .filter(|&it| it <= GuestAddr::USER_END.0)
        .ok_or(Errno::ENOMEM)
}

pub(super) fn range_at(start: GuestAddr, length: u64) -> sys::Result<Range<GuestAddr>> {
    if start.page_offset() != 0 {
        return Err(Errno::EINVAL);
    }
    start.checked_span(whole_pages(length)?).ok_or(Errno::ENOMEM)
}

/// Fails if so many more bytes would pass `RLIMIT_AS`.
pub(super) fn may_grow(space: &AddressSpace, bytes: u64) -> sys::Result<()> {
    let limit = space.process.limits.address_space();
    let fits = limit == u64::MAX || space.guest.map.total_bytes() + bytes <= limit;
    if fits { Ok(()) } else { Err(Errno::ENOMEM) }
}

/// Fails if so many more bytes of private, writable memory would pass `RLIMIT_DATA`.
fn may_grow_data(space: &AddressSpace, bytes: u64) -> sys::Result<()> {
    let (limit, Guest { map, machine, .. }) = (space.process.limits.data(), &space.guest);
    let used = || {
        let private = map
            .overlapping(&GuestAddr::USER)
            .filter(|(at, it)| !it.is_shared && !map.stack.contains(&at.start));
        let areas = private.flat_map(|(range, _)| machine.memory.areas(range));
        areas
            .filter(|(_, area)| area.protection & WRITE != 0)
            .map(|(part, _)| part.length())
            .sum::<u64>()
    };
    if limit == u64::MAX || used() + bytes <= limit { Ok(()) } else { Err(Errno::ENOMEM) }
}

/// The rights that a thread gets when it asks for `protection`.
fn rights(thread: &Thread, protection: u64) -> u8 {
    let asked = protection as u8 & ALL_RIGHTS;
    if thread.reads_imply_exec && asked & READ != 0 { asked | EXECUTE } else { asked }
}

pub fn personality(task: &mut Task, call: &Call) -> Reply {
    const QUERY: u32 = u32::MAX;
    const READ_IMPLIES_EXEC: u32 = 0x40_0000;
    let (outcome, wanted) = (perform(task, call)?, call.arguments[0] as u32);
    if wanted != QUERY && outcome.value().is_some() {
        task.thread.reads_imply_exec = wanted & READ_IMPLIES_EXEC != 0;
    }
    Ok(outcome)
}

/// Where a mapping goes, given the hint and the flags of `mmap`.
pub(super) fn choose_place(
    map: &mut Map,
    hint: GuestAddr,
    length: u64,
    flags: u32,
    is_code: bool,
) -> Result<Range<GuestAddr>, Failure> {
    if flags & (k::MAP_FIXED | k::MAP_FIXED_NOREPLACE) != 0 {
        let range = range_at(hint, length)?;
        // Without us, a process that was running already would have found the range free.
        let is_taken = !(map.is_free(&range) || map.is_adopted && map.is_reserved(&range));
        if flags & k::MAP_FIXED_NOREPLACE != 0 && is_taken {
            return Err(Errno::EEXIST.into());
        } else if map.is_reserved(&range) {
            let what = "a mapping at a fixed address that the engine uses";
            return deny(what, Errno::ENOMEM, "see the limits in the manual");
        }
        return Ok(range);
    }
    let start = match hint.page_start() {
        hint @ GuestAddr(LEAST_HINT..) if map.is_free(&hint.span(length)) => Some(hint),
        _ if flags & k::MAP_32BIT != 0 => map.place_low(length),
        _ if is_code => map.place_code(length, PAGE),
        _ => map.place(length),
    };
    Ok(start.ok_or(Errno::ENOMEM)?.span(length))
}

fn is_served_here(task: &mut Task, fd: i32) -> bool {
    let serves_fuse = task.thread.descriptors().serves_fuse;
    // SAFETY: the call does not use the heap.
    serves_fuse
        && unsafe { task.with_turn_lent(|| files::file_system_of(fd)) }.f_type
            == i64::from(k::FUSE_SUPER_MAGIC)
}

pub fn mmap(task: &mut Task, call: &Call) -> Reply {
    let [_, length, protection, flags, _, offset] = call.arguments;
    let (length, protection, flags) =
        (whole_pages(length)?, rights(task.thread, protection), flags as u32);
    let is_anonymous = flags & k::MAP_ANONYMOUS != 0;
    if !is_anonymous && task.thread.descriptors().is_hidden(call.fd(4)) {
        return Err(Errno::EBADF.into());
    }
    if !is_anonymous && is_served_here(task, call.fd(4)) {
        let what = "a mapping of a FUSE file, in a process that serves such a file system";
        return deny(
            what,
            Errno::ENODEV,
            "its pages could be read only while the server waits for a turn",
        );
    }
    let (request, kind) = (
        mapping::Request::new(task.guest(), protection, flags, call.fd(4), offset)?,
        flags & k::MAP_TYPE,
    );
    if length == 0
        || offset % PAGE != 0
        || !(k::MAP_SHARED..=k::MAP_SHARED_VALIDATE).contains(&kind)
        || flags & k::MAP_GROWSDOWN != 0 && !(kind == k::MAP_PRIVATE && is_anonymous)
    {
        return Err(Errno::EINVAL.into());
    }
    let range =
        choose_place(&mut task.guest().map, call.address(0), length, flags, request.is_code())?;
    if task.space.guest.map.is_free(&range) {
        may_grow(&task.space, length)?;
        if kind == k::MAP_PRIVATE && protection & WRITE != 0 {
            may_grow_data(&task.space, length)?;
        }
    }
    let ring = uring::ring_at(task, call.fd(4)).filter(|_| !is_anonymous);
    if let Some((ring, guest)) = ring {
        ring.map(guest, range.clone(), protection, offset)?;
        return Ok(Outcome::of(range.start.0));
    }
    match kind == k::MAP_PRIVATE && is_anonymous {
        true => change::map_zeros(task.guest(), range.clone(), protection, flags & PASSED_ON, b""),
        false => mapping::map(task.guest(), range.clone(), &request),
    }?;
    locking::lock_if_asked(task.guest(), &range, flags & k::MAP_LOCKED != 0)?;
    Ok(Outcome::of(range.start.0))
}

pub fn munmap(task: &mut Task, call: &Call) -> Reply {
    let range = range_at(call.address(0), call.arguments[1]).ok();
    let range = range.filter(|it| !it.is_empty() && it.end <= GuestAddr::USER_END);
    zero_or_error(change::unmap(task.guest(), &range.ok_or(Errno::EINVAL)?))
}

/// Also `pkey_mprotect`, with no key.
pub fn mprotect(task: &mut Task, call: &Call) -> Reply {
    let [_, length, protection, key, ..] = call.arguments;
    let (mut range, guest) = (range_at(call.address(0), length)?, &mut task.space.guest);
    let has_key = call.row.number == Sysno::pkey_mprotect && key as i32 != -1;
    let both_ways = k::PROT_GROWSDOWN | k::PROT_GROWSUP;
    let known = u32::from(ALL_RIGHTS) | k::PROT_SEM | k::PROT_GROWSDOWN;
    if range.is_empty() && protection as u32 & both_ways != both_ways {
        return Ok(Outcome::ZERO);
    } else if has_key || protection & !u64::from(known) != 0 {
        return Err(Errno::EINVAL.into());
    } else if protection as u32 & k::PROT_GROWSDOWN != 0 {
        let stack = &guest.map.stack;
        range.start = stack.contains(&range.start).then_some(stack.start).ok_or(Errno::EINVAL)?;
    }
    zero_or_error(change::protect(guest, &range, rights(task.thread, protection)))
}

/// Returns the end of the heap, which stays where it is if it cannot be moved.
pub fn brk(task: &mut Task, call: &Call) -> Reply {
    let (wanted, space) = (call.address(0), &mut *task.space);
    let Range { start, end } = space.guest.map.heap;
    let (old, new) = (end.round_up_to_page(), wanted.round_up_to_page());
    let has_moved = wanted >= start
        && wanted - start <= space.process.limits.data()
        && match new {
            _ if new < old => change::unmap(&mut space.guest, &(new..old)).is_ok(),
            _ if new == old => true,
            _ => {
                space.guest.map.is_free(&(old..new))
                    && may_grow(space, new - old).and(may_grow_data(space, new - old)).is_ok()
                    && change::map_zeros(&mut space.guest, old..new, READ | WRITE, 0, b"[heap]")
                        .is_ok()
                    && locking::lock_if_asked(&mut space.guest, &(old..new), false).is_ok()
            }
        };
    space.guest.map.heap.end = if has_moved { wanted } else { end };
    Ok(Outcome::of(space.guest.map.heap.end.0))
}

/// Like the kernel, does every mapped part, and reports a hole only at the end.
fn for_each_part(
    guest: &mut Guest,
    range: &Range<GuestAddr>,
    mut work: impl FnMut(&mut Guest, Range<GuestAddr>, Mapping) -> sys::Result<()>,
) -> Reply {
    if range.is_empty() {
        return Ok(Outcome::ZERO);
    }
    guest
        .map
        .parts(range)
        .into_iter()
        .try_for_each(|(part, mapping)| work(guest, part, mapping))?;
    zero_or_error(guest.machine.memory.is_mapped(range).then_some(()).ok_or(Errno::ENOMEM))
}

/// Makes a call, which takes a range and one more number, on the memory that stands behind a part.
///
/// # Safety
/// The call must change no contents, unless they are shadowed.
unsafe fn pass_on(call: &Call, part: &Range<GuestAddr>, mapping: &Mapping) -> sys::Result<()> {
    let real = mapping.real_memory(part);
    // SAFETY: the caller's promise, and the memory stands for the guest's.
    unsafe { sys::call(call.row.number, [real.start, real.end - real.start, call.arguments[2]]) }
        .map(drop)
}

pub fn madvise(task: &mut Task, call: &Call) -> Reply {
    let (guest, advice) = (task.guest(), call.arguments[2] as u32);
    let range = range_at(call.address(0), call.arguments[1]).map_err(|_| Errno::EINVAL)?;
    // The first acts on the real memory, and the second would cut a mapping in parts.
    if matches!(advice, k::MADV_REMOVE | k::MADV_DONTFORK) {
        sharing::share(guest, &range);
    }
    match advice {
        // For `MADV_FREE` the kernel would drop the pages at a moment of its own; at once is one.
        k::MADV_DONTNEED | k::MADV_DONTNEED_LOCKED | k::MADV_FREE => {
            for_each_part(guest, &range, |guest, part, mapping| match mapping.backing {
                Backing::Zeros => change::discard(guest, &part, &mapping),
                _ if advice == k::MADV_FREE => Err(Errno::EINVAL),
                _ => change::discard(guest, &part, &mapping),
            })
        }
        k::MADV_DONTFORK | k::MADV_DOFORK | k::MADV_WIPEONFORK | k::MADV_KEEPONFORK => {
            for_each_part(guest, &range, |guest, part, mapping| advise_on_fork(guest, call, part, mapping))
        }
        k::MADV_POPULATE_READ | k::MADV_POPULATE_WRITE => for_each_part(guest, &range, |guest, part, _| {
            let right = if advice == k::MADV_POPULATE_READ { READ } else { WRITE };
            let areas = guest.machine.memory.areas(&part);
            areas.iter().all(|(_, area)| area.protection & right != 0).then_some(()).ok_or(Errno::EINVAL)
        }),
        k::MADV_NORMAL..=k::MADV_WILLNEED
        | k::MADV_REMOVE
        | k::MADV_MERGEABLE..=k::MADV_DODUMP
        | k::MADV_COLD
        | k::MADV_PAGEOUT
        // SAFETY: only `MADV_REMOVE` changes contents, and only of shared memory that can be written.
        | k::MADV_COLLAPSE => for_each_part(guest, &range, |_, part, it| unsafe { pass_on(call, &part, &it) }),
        _ => deny(&format!("madvise advice {advice}"), Errno::EINVAL, "its effects are not known"),
    }
}

fn advise_on_fork(
    guest: &mut Guest,
    call: &Call,
    part: Range<GuestAddr>,
    mut mapping: Mapping,
) -> sys::Result<()> {
    match call.arguments[2] as u32 {
        k::MADV_WIPEONFORK if mapping.backing != Backing::Zeros => return Err(Errno::EINVAL),
        advice @ (k::MADV_DONTFORK | k::MADV_DOFORK) => {
            mapping.on_fork.drops = advice == k::MADV_DONTFORK
        }
        advice => mapping.on_fork.wipes = advice == k::MADV_WIPEONFORK,
    }
    // The kernel must know too, for the time after we have given the mapping back.
    if guest.map.is_adopted {
        // SAFETY: the advice changes nothing in this process.
        unsafe { pass_on(call, &part, &mapping) }?;
    }
    guest.map.insert(part, mapping);
    Ok(())
}

/// `msync`, and the calls that lock pages, which take any address.
pub fn on_each_part(task: &mut Task, call: &Call) -> Reply {
    let (start, length) = (call.address(0), call.arguments[1]);
    // As in the kernel, a length near the largest wraps round to a small one.
    let rounded = length.wrapping_add(start.page_offset() + PAGE - 1) & !(PAGE - 1);
    let is_aligned = call.row.number == Sysno::msync;
    let range = range_at(if is_aligned { start } else { start.page_start() }, rounded)?;
    if range.is_empty() || !task.guest().machine.memory.is_mapped(&range) {
        // SAFETY: with no length, the kernel only checks the flags.
        unsafe { sys::call(call.row.number, [0, 0, call.arguments[2]]) }?;
    }
    for_each_part(task.guest(), &range, |guest, part, mapping| {
        if mapping.source_at(part.start).is_some() {
            snapshot::reveal(guest, &part);
        }
        // SAFETY: none of these calls changes contents.
        unsafe { pass_on(call, &part, &mapping) }
    })
}

fn residence(real: Range<u64>) -> sys::Result<Vec<u8>> {
    let length = real.end - real.start;
    let mut pages = alloc::vec![0u8; (length / PAGE) as usize];
    // SAFETY: the kernel writes a byte for each page.
    unsafe { sys::call(Sysno::mincore, [real.start, length, sys::output(&mut *pages)]) }?;
    Ok(pages)
}

pub fn mincore(task: &mut Task, call: &Call) -> Reply {
    let range = range_at(call.address(0), call.arguments[1])?;
    if call.address(2) > GuestAddr::USER_END {
        return Err(Errno::EFAULT.into());
    }
    for_each_part(task.guest(), &range, |guest, part, mapping| {
        let mut resident = residence(mapping.real_memory(&part))?;
        // Its alias has the pages that are locked, and the guest those that are used.
        if mapping.is_not_yet_shared() {
            resident.iter_mut().zip(residence(part.raw())?).for_each(|(page, used)| *page |= used);
        }
        guest.write(call.address(2).wrapping_add((part.start - range.start) / PAGE), &resident)
    })
}

pub fn shmat(task: &mut Task, call: &Call) -> Reply {
    const READ_ONLY: u64 = 0o10000;
    const ROUND: u64 = 0o20000;
    const REPLACE: u64 = 0o40000;
    const EXECUTABLE: u64 = 0o100000;
    let ([id, _, flags, ..], wanted) = (call.arguments, call.address(1));
    let mut status = [0u64; 14];
    // SAFETY: the kernel writes one `shmid64_ds`, whose seventh word is the size.
    unsafe { sys::call(Sysno::shmctl, [id, 2, sys::output(&mut status)]) }?;
    let placing = match (wanted.0, flags & REPLACE != 0) {
        _ if wanted.page_offset() != 0 && flags & ROUND == 0 => return Err(Errno::EINVAL.into()),
        (0, false) => 0,
        (_, false) => k::MAP_FIXED_NOREPLACE,
        (..PAGE, true) => return Err(Errno::EINVAL.into()),
        (_, true) => k::MAP_FIXED,
    };
    let protection = READ
        | if flags & READ_ONLY == 0 { WRITE } else { 0 }
        | if flags & EXECUTABLE != 0 { EXECUTE } else { 0 };
    let length = whole_pages(status[6])?;
    may_grow(&task.space, length)?;
    let guest = task.guest();
    let mut attach = |length: u64| -> Reply {
        let range = match choose_place(&mut guest.map, wanted.page_start(), length, placing, false)
        {
            Err(Failure::Errno(_)) => Err(Errno::EINVAL.into()),
            placed => placed,
        }?;
        // SAFETY: the segment goes to addresses that have been reserved for it.
        mapping::map_segment(guest, range.clone(), protection, id, |room| unsafe {
            sys::call(Sysno::shmat, [id, room.range().start, flags & READ_ONLY])
        })?;
        Ok(Outcome::of(range.start.0))
    };
    match attach(length) {
        // Only this failure shows that a segment consists of huge pages.
        Err(Failure::Errno(Errno::EINVAL)) => attach(length.next_multiple_of(HUGE_PAGE)),
        attached => attached,
    }
}

/// Removes whatever is left of the segment that was attached at an address.
pub fn shmdt(task: &mut Task, call: &Call) -> Reply {
    let (start, guest) = (call.address(0), task.guest());
    let mut parts = guest.map.parts(&(start.min(GuestAddr::USER_END)..GuestAddr::USER_END));
    parts.retain(|(_, it)| it.name.starts_with(b"/SYSV") && it.offset_of(start) == 0);
    let segment = parts.first().ok_or(Errno::EINVAL)?.1.file;
    let mut its = parts.iter().filter(|(_, it)| it.file == segment);
    zero_or_error(its.try_for_each(|(part, _)| change::unmap(guest, part)))
}
