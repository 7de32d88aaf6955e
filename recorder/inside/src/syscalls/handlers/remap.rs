//! `mremap`.

use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::sys::Errno;
use pinball_guest::{GuestAddr, GuestRange, overlap};

use super::memory::{choose_place, may_grow, range_at, whole_pages};
use crate::host::outcome::Outcome;
use crate::memory::{Backing, change, mmap, sharing};
use crate::state::{AddressSpace, Task};
use crate::syscalls::reply::{Reply, deny};
use crate::syscalls::row::Call;

pub fn mremap(task: &mut Task, call: &Call) -> Reply {
    let ([_, old_length, new_length, flags, ..], space) = (call.arguments, &mut *task.space);
    let (old, length, flags) =
        (range_at(call.address(0), old_length)?, whole_pages(new_length)?, flags as u32);
    let (may_move, keeps_old) = (flags & k::MREMAP_MAYMOVE != 0, flags & k::MREMAP_DONTUNMAP != 0);
    let target =
        (flags & k::MREMAP_FIXED != 0).then(|| range_at(call.address(4), length)).transpose()?;
    if length == 0
        || flags & !(k::MREMAP_MAYMOVE | k::MREMAP_FIXED | k::MREMAP_DONTUNMAP) != 0
        || flags != 0 && !may_move
        || keeps_old && old.length() != length
        || target.as_ref().is_some_and(|new| !overlap(new, &old).is_empty())
    {
        return Err(Errno::EINVAL.into());
    }
    let target = target
        .map(|new| choose_place(&mut space.guest.map, new.start, length, k::MAP_FIXED, false));
    match old.is_empty() || keeps_old {
        true => copy_mapping(space, old, length, may_move, target.transpose()?),
        false => resize(space, old, length, may_move, target.transpose()?),
    }
}

fn resize(
    space: &mut AddressSpace,
    old: Range<GuestAddr>,
    length: u64,
    may_move: bool,
    target: Option<Range<GuestAddr>>,
) -> Reply {
    let (start, kept) = (old.start, length.min(old.length()));
    if !space.guest.machine.memory.is_mapped(&start.span(kept)) {
        return Err(Errno::EFAULT.into());
    }
    may_grow(space, length - kept)?;
    let guest = &mut space.guest;
    if kept < old.length() {
        change::unmap(guest, &(start + kept..old.end))?;
    }
    let to = match target {
        Some(new) => change::unmap(guest, &new).map(|()| new.start)?,
        None if length == kept || guest.map.is_free(&(old.end..start + length)) => start,
        // What has grown once will grow again, so it gets room to do that in place.
        None => guest.map.place(2 * length).filter(|_| may_move).ok_or(Errno::ENOMEM)?,
    };
    if to != start {
        change::relocate(guest, &start.span(kept), to)?;
    }
    if length > kept
        && let Err(errno) = change::extend(guest, &to.span(kept), to + length)
    {
        if to != start {
            change::relocate(guest, &to.span(kept), start)?;
        }
        return Err(errno.into());
    }
    Ok(Outcome::of(to.0))
}

/// Shared memory gets a second view. Private memory moves, and leaves zeros behind.
fn copy_mapping(
    space: &mut AddressSpace,
    old: Range<GuestAddr>,
    length: u64,
    may_move: bool,
    target: Option<Range<GuestAddr>>,
) -> Reply {
    sharing::share(&mut space.guest, &old.start.span(1));
    let (whole, mapping) = space.guest.map.around(old.start).ok_or(Errno::EFAULT)?;
    let (run, area) = space.guest.machine.memory.area(old.start).ok_or(Errno::EFAULT)?;
    let (mapping, protection) = (mapping.clone(), area.protection);
    if old.end > whole.end || mapping.backing == Backing::Zeros && old.end > run.end {
        return Err(Errno::EFAULT.into());
    } else if old.is_empty() && !mapping.is_shared
        || target.as_ref().is_some_and(|it| it.contains(&old.start) && it.start != old.start)
    {
        return Err(Errno::EINVAL.into());
    } else if !may_move {
        return Err(Errno::ENOMEM.into());
    } else if !mapping.is_shared && mapping.backing != Backing::Zeros {
        let what = "mremap that keeps a private mapping of a file";
        return deny(what, Errno::EINVAL, "the file is no longer open");
    }
    may_grow(space, length)?;
    let guest = &mut space.guest;
    let new = target
        .map_or_else(|| choose_place(&mut guest.map, GuestAddr::NULL, length, 0, false), Ok)?;
    if mapping.is_shared {
        mmap::map_second_view(guest, old.start, new.clone(), protection, &mapping)?;
    } else {
        change::unmap(guest, &new)?;
        change::relocate(guest, &old, new.start)?;
        change::map_zeros(guest, old, protection, 0, &mapping.name)?;
    }
    Ok(Outcome::of(new.start.0))
}
