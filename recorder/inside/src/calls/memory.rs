//! The calls that change the address space.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::layout::{PAGE, USER_END, page_of};
use pinball_engine::memory::{Area, EXECUTE, READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};

use super::{Call, Outcome, Reply};
use crate::kernel;
use crate::raw_memory::RawMemory;
use crate::space::{Backing, Mapping, Request};
use crate::task::Task;

/// The flags that matter to a private mapping of zeros.
const PASSED_ON: u32 = k::MAP_NORESERVE
    | k::MAP_POPULATE
    | k::MAP_LOCKED
    | k::MAP_STACK
    | k::MAP_HUGETLB
    | k::MAP_HUGE_MASK << k::MAP_HUGE_SHIFT;
const LEAST_HINT: u64 = 1 << 16;

fn whole_pages(length: u64) -> sys::Result {
    length.checked_next_multiple_of(PAGE).filter(|&length| length <= USER_END).ok_or(Errno::ENOMEM)
}

fn range_at(start: u64, length: u64) -> sys::Result<Range<u64>> {
    if start != page_of(start) {
        return Err(Errno::EINVAL);
    }
    Ok(start..start.checked_add(whole_pages(length)?).ok_or(Errno::ENOMEM)?)
}

fn address(start: u64) -> Reply {
    Ok(Outcome::Returned(start as i64))
}

impl Task {
    fn may_grow(&self, bytes: u64) -> sys::Result<()> {
        let limit = self.process.limits.address_space();
        if limit != u64::MAX && self.recorder.space.total_bytes() + bytes > limit {
            Err(Errno::ENOMEM)
        } else {
            Ok(())
        }
    }

    fn claim(&mut self, range: &Range<u64>) -> sys::Result<()> {
        match self.recorder.space.is_reserved(range) {
            true => self.deny(
                "a mapping at a fixed address that the engine uses",
                Errno::ENOMEM,
                "see the limits in the manual",
            ),
            false => Ok(()),
        }
    }

    fn choose_place(&mut self, hint: u64, length: u64, flags: u32, is_code: bool) -> sys::Result {
        if flags & (k::MAP_FIXED | k::MAP_FIXED_NOREPLACE) != 0 {
            let range = range_at(hint, length)?;
            let space = &self.recorder.space;
            // Without us, a running process would have found the range free.
            let is_ours = self.recorder.is_visiting() && space.is_reserved(&range);
            if flags & k::MAP_FIXED_NOREPLACE != 0 && !space.vacant.has(&range) && !is_ours {
                return Err(Errno::EEXIST);
            }
            return self.claim(&range).map(|()| hint);
        }
        let (space, hint) = (&mut self.recorder.space, page_of(hint));
        match hint {
            LEAST_HINT.. if space.vacant.has(&(hint..hint.saturating_add(length))) => Some(hint),
            _ if flags & k::MAP_32BIT != 0 => space.place_low(length),
            _ if is_code => space.place_code(length, PAGE),
            _ => space.place(length),
        }
        .ok_or(Errno::ENOMEM)
    }
}

pub fn mmap(task: &mut Task, call: &Call) -> Reply {
    let [hint, length, protection, flags, fd, offset] = call.arguments;
    let (length, protection, flags) = (whole_pages(length)?, protection as u8 & 7, flags as u32);
    let is_private = flags & k::MAP_TYPE == k::MAP_PRIVATE;
    let request = Request::new(protection, flags, fd as i32, offset)?;
    if length == 0
        || offset != page_of(offset)
        || !is_private && flags & k::MAP_TYPE & !2 != k::MAP_SHARED
    {
        return Err(Errno::EINVAL);
    }
    let start = task.choose_place(hint, length, flags, request.is_program)?;
    if task.recorder.space.vacant.has(&(start..start + length)) {
        task.may_grow(length)?;
    }
    if is_private && flags & k::MAP_ANONYMOUS != 0 {
        task.recorder.map_zeros(start..start + length, protection, flags & PASSED_ON, b"")?;
    } else {
        task.recorder.map_request(start..start + length, &request)?;
        task.process.descriptors.forget_writes();
    }
    address(start)
}

pub fn munmap(task: &mut Task, call: &Call) -> Reply {
    let range = range_at(call.arguments[0], call.arguments[1])
        .ok()
        .filter(|it| !it.is_empty() && it.end <= USER_END);
    task.recorder.unmap(&range.ok_or(Errno::EINVAL)?).map(|()| Outcome::ZERO)
}

/// Also `pkey_mprotect`, with no key.
pub fn mprotect(task: &mut Task, call: &Call) -> Reply {
    let [start, length, protection, key, ..] = call.arguments;
    let mut range = range_at(start, length)?;
    let has_key = call.row.number == Sysno::pkey_mprotect && key as i32 != -1;
    if has_key || protection as u32 & !(7 | k::PROT_SEM | k::PROT_GROWSDOWN) != 0 {
        return Err(Errno::EINVAL);
    } else if range.is_empty() {
        return Ok(Outcome::ZERO);
    } else if protection as u32 & k::PROT_GROWSDOWN != 0 {
        let stack = &task.recorder.space.stack;
        range.start = stack.contains(&start).then_some(stack.start).ok_or(Errno::EINVAL)?;
    }
    task.recorder.protect(&range, protection as u8 & 7).map(|()| Outcome::ZERO)
}

pub fn brk(task: &mut Task, call: &Call) -> Reply {
    if task.recorder.is_visiting() {
        return address(task.recorder.move_real_break(call.arguments[0]));
    }
    let (wanted, Range { start, end }) = (call.arguments[0], task.recorder.space.heap.clone());
    let moved = whole_pages(wanted).and_then(|new| {
        let old = end.next_multiple_of(PAGE);
        match new {
            _ if wanted < start || wanted - start > task.process.limits.data() => {
                Err(Errno::ENOMEM)
            }
            _ if new < old => task.recorder.unmap(&(new..old)),
            _ if new == old => Ok(()),
            _ if !task.recorder.space.vacant.has(&(old..new)) => Err(Errno::ENOMEM),
            _ => task
                .may_grow(new - old)
                .and_then(|()| task.recorder.map_zeros(old..new, READ | WRITE, 0, b"[heap]")),
        }
    });
    task.recorder.space.heap.end = moved.map_or(end, |()| wanted);
    address(task.recorder.space.heap.end)
}

pub fn mremap(task: &mut Task, call: &Call) -> Reply {
    let [start, old_length, new_length, flags, target, _] = call.arguments;
    let (mut old, length, flags) =
        (range_at(start, old_length)?, whole_pages(new_length)?, flags as u32);
    let may_move = flags & k::MREMAP_MAYMOVE != 0;
    if length == 0
        || flags & !(k::MREMAP_MAYMOVE | k::MREMAP_FIXED | k::MREMAP_DONTUNMAP) != 0
        || flags != 0 && !may_move
        || flags & k::MREMAP_DONTUNMAP != 0 && old.end - start != length
    {
        return Err(Errno::EINVAL);
    } else if old.is_empty() || flags & k::MREMAP_DONTUNMAP != 0 {
        return remap_and_keep(task, old, length, flags, target);
    } else if !task.recorder.machine.memory.raw_is_mapped(&(start..old.end.min(start + length))) {
        return Err(Errno::EFAULT);
    } else if start + length < old.end {
        task.recorder.unmap(&(start + length..old.end))?;
        old.end = start + length;
    }
    let kept = old.end - start;
    let last = task.recorder.space.mappings.get(&(old.end - 1));
    if length > kept && last.is_some_and(|it| matches!(it.backing, Backing::Object(_))) {
        let what = "mremap that extends a mapping of an ELF file";
        return task.deny(what, Errno::ENOMEM, "the file is no longer open");
    }
    task.may_grow(length - kept)?;
    let to = if flags & k::MREMAP_FIXED != 0 {
        let new = range_at(target, length)?;
        if new.start < old.end && old.start < new.end {
            return Err(Errno::EINVAL);
        }
        task.claim(&new).and_then(|()| task.recorder.unmap(&new)).map(|()| target)?
    } else if length == kept || task.recorder.space.vacant.has(&(old.end..start + length)) {
        start
    } else {
        // What has grown once will grow again, so it gets room to do that in place.
        task.recorder.space.place(2 * length).filter(|_| may_move).ok_or(Errno::ENOMEM)?
    };
    if to != start {
        task.recorder.relocate(&old, to)?;
    }
    if length > kept
        && let Err(errno) = task.recorder.extend(&(to..to + kept), to + length)
    {
        return (to != start)
            .then(|| task.recorder.relocate(&(to..to + kept), start))
            .transpose()
            .and(Err(errno));
    }
    address(to)
}

/// Shared memory gets a second view. Private memory moves, and leaves zeros behind.
fn remap_and_keep(task: &mut Task, old: Range<u64>, length: u64, flags: u32, target: u64) -> Reply {
    task.recorder.share(&(old.start..old.start.saturating_add(1)));
    let recorder = &*task.recorder;
    let (whole, mapping) =
        recorder.space.mappings.get_key_value(&old.start).ok_or(Errno::EFAULT)?;
    let (area, Area { protection, .. }) = recorder
        .machine
        .memory
        .raw_area(old.start)
        .map(|(at, it)| (at.end, *it))
        .ok_or(Errno::EFAULT)?;
    let (mapping, is_fixed) = (mapping.clone(), flags & k::MREMAP_FIXED != 0);
    if old.end > whole.end || mapping.backing == Backing::Zeros && old.end > area {
        return Err(Errno::EFAULT);
    } else if old.is_empty() && !mapping.is_shared
        || is_fixed && target < old.end && old.start < target.saturating_add(length)
    {
        return Err(Errno::EINVAL);
    } else if flags & k::MREMAP_MAYMOVE == 0 {
        return Err(Errno::ENOMEM);
    } else if !mapping.is_shared && mapping.backing != Backing::Zeros {
        let what = "mremap that keeps a private mapping of a file";
        return task.deny(what, Errno::EINVAL, "the file is no longer open");
    }
    task.may_grow(length)?;
    let (hint, placing) = if is_fixed { (target, k::MAP_FIXED) } else { (0, 0) };
    let to = task.choose_place(hint, length, placing, false)?;
    if mapping.is_shared {
        task.recorder.map_second_view(old.start, to..to + length, protection, &mapping)?;
    } else {
        task.recorder.unmap(&(to..to + length))?;
        task.recorder.relocate(&old, to)?;
        task.recorder.map_zeros(old, protection, 0, &mapping.name)?;
    }
    address(to)
}

/// Like the kernel, does every mapped part, and reports a hole only at the end.
fn for_each_part(
    task: &mut Task,
    call: &Call,
    mut work: impl FnMut(&mut Task, Range<u64>, Mapping) -> sys::Result<()>,
) -> Reply {
    let range = range_at(call.arguments[0], call.arguments[1])?;
    if range.is_empty() {
        return Ok(Outcome::ZERO);
    }
    task.recorder
        .space
        .parts(&range)
        .into_iter()
        .try_for_each(|(part, mapping)| work(task, part, mapping))?;
    if task.recorder.machine.memory.raw_is_mapped(&range) {
        Ok(Outcome::ZERO)
    } else {
        Err(Errno::ENOMEM)
    }
}

/// Makes a call that changes no contents on the memory that really stands behind a part.
fn pass_on(call: &Call, part: Range<u64>, mapping: &Mapping) -> sys::Result<()> {
    let real = mapping.alias_of(&part).unwrap_or(part);
    kernel::plain(call.row.number, [real.start, real.end - real.start, call.arguments[2]]).map(drop)
}

pub fn madvise(task: &mut Task, call: &Call) -> Reply {
    let advice = call.arguments[2] as u32;
    // One acts on the real memory, and the other would cut a sole mapping in parts.
    if matches!(advice, k::MADV_REMOVE | k::MADV_DONTFORK) {
        task.recorder.share(&range_at(call.arguments[0], call.arguments[1])?);
    }
    for_each_part(task, call, |task, part, mut mapping| {
        match advice {
            k::MADV_FREE | k::MADV_WIPEONFORK if mapping.backing != Backing::Zeros => {
                return Err(Errno::EINVAL);
            }
            // The kernel would free the pages at a moment of its own; at once is one of those.
            k::MADV_DONTNEED | k::MADV_DONTNEED_LOCKED | k::MADV_FREE => {
                return task.recorder.discard(&part, &mapping);
            }
            k::MADV_DONTFORK | k::MADV_DOFORK => mapping.on_fork.drops = advice == k::MADV_DONTFORK,
            k::MADV_WIPEONFORK | k::MADV_KEEPONFORK => {
                mapping.on_fork.wipes = advice == k::MADV_WIPEONFORK
            }
            // A C library tries it for each new thread, and does as well without.
            k::MADV_GUARD_INSTALL if task.recorder.is_visiting() => return Err(Errno::EINVAL),
            k::MADV_POPULATE_READ | k::MADV_POPULATE_WRITE => return Ok(()),
            k::MADV_NORMAL..=k::MADV_WILLNEED
            | k::MADV_REMOVE
            | k::MADV_MERGEABLE..=k::MADV_DODUMP
            | k::MADV_COLD
            | k::MADV_PAGEOUT
            | k::MADV_COLLAPSE => return pass_on(call, part, &mapping),
            _ => {
                return task.deny(
                    &alloc::format!("madvise advice {advice}"),
                    Errno::EINVAL,
                    "its effects are not known",
                );
            }
        }
        if task.recorder.is_visiting() {
            pass_on(call, part.clone(), &mapping)?;
        }
        task.recorder.change_on_fork(part, mapping);
        Ok(())
    })
}

/// `msync` and the calls that lock pages, which take any address.
pub fn on_each_part(task: &mut Task, call: &Call) -> Reply {
    let mut arguments = call.arguments;
    if call.row.number != Sysno::msync {
        (arguments[0], arguments[1]) =
            (page_of(arguments[0]), arguments[1].saturating_add(arguments[0] % PAGE));
    }
    for_each_part(
        task,
        &Call { arguments, path: Default::default(), ..*call },
        |task, part, mapping| {
            if matches!(mapping.backing, Backing::Object(_)) {
                task.recorder.reveal(&part);
            }
            pass_on(call, part, &mapping)
        },
    )
}

fn residence(range: &Range<u64>) -> sys::Result<Vec<u8>> {
    let length = range.end - range.start;
    let mut pages = alloc::vec![0u8; (length / PAGE) as usize];
    // SAFETY: the kernel writes a byte for each page.
    unsafe { sys::call(Sysno::mincore, [range.start, length, sys::output(&mut *pages)]) }?;
    Ok(pages)
}

pub fn mincore(task: &mut Task, call: &Call) -> Reply {
    let [start, _, vector, ..] = call.arguments;
    for_each_part(task, call, |task, part, mapping| {
        let mut resident = residence(&mapping.alias_of(&part).unwrap_or(part.clone()))?;
        // Its alias has the pages that are locked, and the guest those that are used.
        if mapping.is_sole() {
            resident.iter_mut().zip(residence(&part)?).for_each(|(page, used)| *page |= used);
        }
        task.recorder.write(vector.wrapping_add((part.start - start) / PAGE), &resident)
    })
}

/// Without `MCL_ONFAULT` it would fill the engine's reserved gigabytes.
pub fn mlockall(task: &mut Task, call: &Call) -> Reply {
    if task.decline("mlockall") {
        return Ok(Outcome::NotStarted);
    }
    kernel::plain(Sysno::mlockall, [call.arguments[0] | u64::from(k::MCL_ONFAULT)])
        .map(|_| Outcome::ZERO)
}

pub fn shmat(task: &mut Task, call: &Call) -> Reply {
    const READ_ONLY: u64 = 0o10000;
    const ROUND: u64 = 0o20000;
    const REPLACE: u64 = 0o40000;
    const EXECUTABLE: u64 = 0o100000;
    let [id, wanted, flags, ..] = call.arguments;
    let mut status = [0u64; 14];
    // SAFETY: the kernel writes one `shmid64_ds`, whose seventh word is the size.
    unsafe { sys::call(Sysno::shmctl, [id, 2, sys::output(&mut status)]) }?;
    let length = whole_pages(status[6])?;
    let fixed = match (wanted, flags & REPLACE != 0) {
        _ if wanted != page_of(wanted) && flags & ROUND == 0 => return Err(Errno::EINVAL),
        (0, false) => 0,
        (_, false) => k::MAP_FIXED_NOREPLACE,
        (..PAGE, true) => return Err(Errno::EINVAL),
        (_, true) => k::MAP_FIXED,
    };
    let start =
        task.choose_place(page_of(wanted), length, fixed, false).map_err(|_| Errno::EINVAL)?;
    let protection = READ
        | if flags & READ_ONLY == 0 { WRITE } else { 0 }
        | if flags & EXECUTABLE != 0 { EXECUTE } else { 0 };
    // SAFETY: the address is that of a vacant alias.
    let attach = |at| unsafe { sys::call(Sysno::shmat, [id, at, flags & READ_ONLY]) };
    task.recorder.map_segment(start..start + length, protection, id, attach).and(address(start))
}

/// Removes whatever is left of the segment that was attached at an address.
pub fn shmdt(task: &mut Task, call: &Call) -> Reply {
    let start = call.arguments[0];
    let mut parts = task.recorder.space.parts(&(start.min(USER_END)..USER_END));
    parts.retain(|(_, it)| it.name.starts_with(b"/SYSV") && it.offset_of(start) == 0);
    let segment = parts.first().ok_or(Errno::EINVAL)?.1.file;
    for (part, _) in parts.iter().filter(|(_, it)| it.file == segment) {
        task.recorder.unmap(part)?;
    }
    Ok(Outcome::ZERO)
}

/// `process_vm_readv` and `process_vm_writev`.
pub fn process_vm(task: &mut Task, call: &Call) -> Reply {
    let [pid, local, local_count, remote, remote_count, _] = call.arguments;
    let is_writing = call.row.number == Sysno::process_vm_writev;
    match (pid as u32 == kernel::process_id() || pid as u32 == task.tid, is_writing) {
        (false, false) => return task.perform(call),
        (false, true) => {
            return task.deny(
                "process_vm_writev to another process",
                Errno::EPERM,
                "that process could not log the change",
            );
        }
        (true, _) => {}
    }
    let (local, remote) = (task.vectors(local, local_count)?, task.vectors(remote, remote_count)?);
    let (from, to) = if is_writing { (local, remote) } else { (remote, local) };
    let (mut bytes, mut done) = (task.read_vectors_of(&from, u64::MAX), 0);
    for [start, length] in to {
        let part: Vec<u8> = bytes.drain(..bytes.len().min(length as usize)).collect();
        if task.recorder.write(start, &part).is_err() {
            break;
        }
        done += part.len();
    }
    if done == 0 && from.iter().any(|[_, length]| *length != 0) {
        Err(Errno::EFAULT)
    } else {
        address(done as u64)
    }
}
