//! Lets anonymous shared memory run at full speed for as long as nothing shares it.
//!
//! Until then it is ordinary private memory, and its alias stays empty. Before anything else can
//! reach the real memory, the contents are copied there, and the mapping is shadowed from then on.
//! Such a mapping is always whole, as `mmap` made it, so no other mapping leads to the same memory.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::WRITE;
use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, GuestRange, PAGE};

use super::alias::Alias;
use super::guest::Guest;
use super::mapping::{Backing, Mapping};
use super::{robust, shadow};
use crate::host::procfs::Pagemap;

/// Starts to shadow, as a whole, each such mapping that overlaps `range`.
#[inline]
pub fn share(guest: &mut Guest, range: &Range<GuestAddr>) {
    if !guest.map.may_have_unshared() {
        return;
    }
    let unshared = guest.map.overlapping(range).filter(|(_, it)| it.is_not_yet_shared());
    let unshared: Vec<_> = unshared.map(|(whole, it)| (whole.clone(), it.clone())).collect();
    for (whole, mapping) in unshared {
        start_shadowing(guest, whole, &mapping)
            .expect("too many mappings to share anonymous memory; raise vm.max_map_count");
    }
}

/// Must come before `range` is unmapped or moved, since `mremap` can make what is left of a mapping
/// show the rest again.
pub(super) fn share_what_is_cut(guest: &mut Guest, range: &Range<GuestAddr>) {
    for cut in [range.start, range.end] {
        if guest.map.may_have_unshared()
            && guest.map.around(cut).is_some_and(|(whole, _)| whole.start < cut)
        {
            share(guest, &cut.span(1));
        }
    }
}

#[cold]
fn start_shadowing(guest: &mut Guest, range: Range<GuestAddr>, it: &Mapping) -> sys::Result<()> {
    let alias = it.alias().ok_or(Errno::EINVAL)?;
    robust::publish_for_lanes(guest);
    fill_alias(guest, &range, alias)?;
    // SAFETY: it is the alias of the range.
    unsafe { shadow::convert(guest, &range, alias, false) }?;
    guest.map.insert(range, it.with_backing(Backing::Shadowed(alias)));
    Ok(())
}

/// Leaves out zeros, so that a large and sparse mapping stays sparse.
fn fill_alias(guest: &Guest, range: &Range<GuestAddr>, alias: Alias) -> sys::Result<()> {
    let (pagemap, mut bytes) = (Pagemap::open(), [0; PAGE as usize]);
    for (part, area) in guest.machine.memory.areas(range) {
        // SAFETY: it is the alias of `range`, here and below.
        unsafe { alias.protect(&part, WRITE) }?;
        for page in pagemap.written(part.clone()).iter().flat_map(|run| run.steps(PAGE)) {
            guest.machine.memory.peek(page, &mut bytes).map_err(|_| Errno::EFAULT)?;
            // SAFETY: as above.
            if bytes.iter().any(|&byte| byte != 0) && !unsafe { alias.write(page, &bytes) } {
                return Err(Errno::EFAULT);
            }
        }
        // SAFETY: as above.
        unsafe { alias.protect(&part, area.protection) }?;
    }
    Ok(())
}
