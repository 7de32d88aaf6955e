//! Makes, changes and removes mappings. Each function keeps four things in step: the kernel's
//! mappings, the engine's rights, our map, and the log.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::memory::{Area, READ, Shadow, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::Kind;
use pinball_guest::{GuestAddr, GuestRange, PAGE};

use super::guest::Guest;
use super::map::LARGEST_STACK;
use super::mapping::{Backing, Mapping};
use super::sharing::{share, share_what_is_cut};
use super::view::View;
use super::{shadow, snapshot};
use crate::host::limits;

/// Maps private zeros at the guest's own addresses, to serve `mapping`. `flags` are those of `mmap`.
pub(super) fn install(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    area: Area,
    flags: u32,
    mapping: Mapping,
) -> sys::Result<()> {
    share_what_is_cut(guest, &range);
    let flags = flags | k::MAP_PRIVATE | k::MAP_ANONYMOUS;
    let alias = mapping.alias().filter(|_| mapping.is_shadowed());
    let copy = alias.map(|_| shadow::allocate(guest, &range)).transpose()?;
    guest.machine.memory.map(range.clone(), area, flags, None)?;
    replace(guest, range.clone(), area.protection, mapping);
    if let Some((alias, copy)) = alias.zip(copy) {
        // SAFETY: it is the alias of the new mapping, which is hidden since it is shadowed.
        unsafe { shadow::install(guest, range, alias, copy) };
    }
    Ok(())
}

/// The same for pages that are hidden until they are filled from an alias.
pub(super) fn install_hidden(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    protection: u8,
    mapping: Mapping,
) -> sys::Result<()> {
    install(guest, range, Area { protection, hidden: true }, k::MAP_NORESERVE, mapping)
}

/// The same for pages that have these bytes from the start.
pub(super) fn install_filled(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    (protection, bytes): (u8, &[u8]),
    mapping: Mapping,
) -> sys::Result<()> {
    share_what_is_cut(guest, &range);
    let (memory, area) =
        (&mut guest.machine.memory, Area { protection: READ | WRITE, hidden: false });
    memory.map(range.clone(), area, sys::FRESH | k::MAP_POPULATE, None)?;
    memory.write(range.start, bytes).map_err(|_| Errno::ENOMEM)?;
    let protected = memory.protect(&range, protection);
    replace(guest, range.clone(), protection, mapping);
    guest.log_write(range.start, bytes);
    protected
}

/// Lists and logs a mapping that the engine has already, in place of any that were there.
pub fn replace(guest: &mut Guest, range: Range<GuestAddr>, protection: u8, mapping: Mapping) {
    release_aliases(guest, &range);
    guest.log_mapping(&range, protection, &mapping);
    guest.map.insert(range, mapping);
    guest.has_new_mappings = true;
}

pub fn map_zeros(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    protection: u8,
    flags: u32,
    name: &[u8],
) -> sys::Result<()> {
    let mapping = Mapping::zeros(name).growing_down(flags & k::MAP_GROWSDOWN != 0);
    install(guest, range, Area { protection, hidden: false }, flags & !k::MAP_GROWSDOWN, mapping)
}

/// Maps private zeros that we keep like something of the kernel's, which `mapping` names.
pub fn map_stand_in(
    guest: &mut Guest,
    range: Range<GuestAddr>,
    protection: u8,
    mapping: Mapping,
) -> sys::Result<()> {
    install(guest, range, Area { protection, hidden: false }, 0, mapping)
}

/// Extends a `MAP_GROWSDOWN` mapping to a free address below it, if the kernel would: within the
/// limit on stacks, and no nearer than its guard gap to a mapping that can be used.
pub fn grow_down_to(guest: &mut Guest, address: GuestAddr) -> bool {
    const GUARD_GAP: u64 = 256 * PAGE;
    let start = address.page_start().min(GuestAddr::USER_END);
    let above = guest.map.overlapping(&(start..GuestAddr::USER_END)).next();
    let Some((range, mapping)) = above.filter(|(at, it)| it.grows_down && at.start > start) else {
        return false;
    };
    let (added, mapping) = (start..range.start, mapping.clone());
    let gap = GuestAddr(start.0.saturating_sub(GUARD_GAP))..start;
    let is_blocked = guest.map.overlapping(&gap).last().is_some_and(|(below, it)| {
        let area = guest.machine.memory.area(below.end - 1);
        !it.grows_down && area.is_some_and(|(_, area)| area.protection != 0)
    });
    let fits = !is_blocked && range.end - start <= stack_limit() && guest.map.is_free(&added);
    let area = guest.machine.memory.area(added.end).filter(|_| fits).map(|(_, area)| *area);
    area.is_some_and(|area| install(guest, added, area, 0, mapping).is_ok())
}

fn release_aliases(guest: &mut Guest, range: &Range<GuestAddr>) {
    shadow::free_released(guest);
    for (part, mapping) in guest.map.parts(range) {
        if let Some(alias) = mapping.alias() {
            // SAFETY: this part of the alias served only the range that is going.
            unsafe { guest.pool.release(alias.of_range(&part)) };
        }
    }
}

pub fn unmap(guest: &mut Guest, range: &Range<GuestAddr>) -> sys::Result<()> {
    share_what_is_cut(guest, range);
    guest.machine.memory.unmap(range)?;
    release_aliases(guest, range);
    guest.map.remove(range);
    guest.log_event(Kind::Unmap(range.clone().into()));
    Ok(())
}

/// Frees every shadow, when the guest is about to have the real memory instead.
pub fn drop_shadows(guest: &mut Guest) {
    for (part, _) in guest.map.shadowed_parts(&GuestAddr::USER) {
        guest.machine.memory.forget(&part);
    }
    shadow::free_released(guest);
}

/// Like the kernel, changes what comes before the first hole, and then fails.
pub fn protect(guest: &mut Guest, range: &Range<GuestAddr>, protection: u8) -> sys::Result<()> {
    let mut next = range.start;
    for (part, mapping) in guest.map.parts(range) {
        if part.start != next {
            break;
        }
        // SAFETY: it is this mapping's alias.
        mapping.alias().map(|alias| unsafe { alias.protect(&part, protection) }).transpose()?;
        mapping.view().filter(|_| protection & WRITE != 0).inspect(|it| it.was_writable.set(true));
        guest.machine.memory.protect(&part, protection)?;
        if mapping.is_shadowed() {
            guest.machine.memory.stop_running(&part);
        }
        guest.log_event(Kind::Protect { range: part.clone().into(), protection });
        next = part.end;
    }
    if next == range.end { Ok(()) } else { Err(Errno::ENOMEM) }
}

pub fn relocate(guest: &mut Guest, range: &Range<GuestAddr>, to: GuestAddr) -> sys::Result<()> {
    let target = to.span(range.length());
    share_what_is_cut(guest, range);
    guest.machine.memory.relocate(range, to)?;
    // Code may now be changed through addresses that are not guarded.
    guest.machine.memory.stop_running(&GuestAddr::USER);
    release_aliases(guest, &target);
    guest.map.relocate(range, to);
    for (part, mapping) in guest.map.parts(&target) {
        mapping.view().inspect(|view| snapshot::note_revealed(guest, &part, view));
    }
    guest.log_event(Kind::Move { range: range.clone().into(), to: to.0 });
    Ok(())
}

/// Extends the mapping that is `range` into the free addresses up to `end`.
pub fn extend(guest: &mut Guest, range: &Range<GuestAddr>, end: GuestAddr) -> sys::Result<()> {
    share(guest, range);
    let (last, tail) = (range.end - 1, range.end..end);
    let found = guest.map.get(last).cloned().zip(guest.machine.memory.area(last));
    let (mapping, protection) =
        found.map(|(it, (_, area))| (it, area.protection)).ok_or(Errno::EFAULT)?;
    let Some(old) = mapping.alias().map(|alias| alias.of_range(range)) else {
        return match mapping.backing {
            Backing::Zeros => install(guest, tail, Area { protection, hidden: false }, 0, mapping),
            _ => Err(Errno::EFAULT),
        };
    };
    let length = end - range.start;
    let new = guest.pool.reserve_or_grow(&mut guest.map, length)?;
    let flags = u64::from(k::MREMAP_MAYMOVE | k::MREMAP_FIXED);
    // SAFETY: both ranges are aliases, and the old one is not used again.
    unsafe {
        sys::call(Sysno::mremap, [old.start, range.length(), length, flags, new.range().start])?;
        guest.pool.release(old);
    }
    let alias = new.into_alias(range.start);
    for (part, old) in Vec::from_iter(guest.machine.memory.shadows.parts(range)) {
        // SAFETY: the same real memory lies at the new alias.
        unsafe {
            guest.machine.memory.shadows.insert(part, Shadow { real: alias.distance(), ..old })
        };
    }
    let (kept, added) = match mapping.view() {
        None => (Backing::Shadowed(alias), Backing::Shadowed(alias)),
        // The new pages are zeros in a replay, and hold nothing that the view has seen.
        Some(view) => {
            let mut added = View::new(Rc::clone(&view.file), None, protection & WRITE != 0);
            added.is_adopted = view.is_adopted;
            (Backing::Snapshot(alias, Rc::clone(view)), Backing::Snapshot(alias, Rc::new(added)))
        }
    };
    for (part, each) in guest.map.parts(range) {
        let own = each.view().map(|view| Backing::Snapshot(alias, Rc::clone(view)));
        guest.map.insert(part, each.with_backing(own.unwrap_or(kept.clone())));
    }
    install_hidden(guest, tail, protection, mapping.with_backing(added))
}

/// Drops the guest's changes to a part of one mapping.
pub fn discard(guest: &mut Guest, part: &Range<GuestAddr>, mapping: &Mapping) -> sys::Result<()> {
    if let Some(alias) = mapping.alias() {
        // SAFETY: the alias stands for the guest's memory.
        let advised = unsafe { sys::advise(&alias.of_range(part), k::MADV_DONTNEED) };
        if mapping.view().is_none() {
            return advised.map(drop);
        }
    }
    let outcome = guest.machine.memory.discard(part);
    let done = if outcome.is_ok() { part.clone() } else { discardable_start_of(guest, part) };
    if !done.is_empty() {
        guest.log_event(Kind::Discard(done.clone().into()));
        if let Some(view) = mapping.view() {
            view.note_discarded(mapping.offsets_of(&done));
            guest.machine.memory.set_hidden(&done, true)?;
        }
    }
    outcome
}

/// The kernel stops at the first locked page, and does not say where that is.
fn discardable_start_of(guest: &mut Guest, part: &Range<GuestAddr>) -> Range<GuestAddr> {
    let (mut good, mut bad) = (part.start, part.end);
    while bad - good > PAGE {
        let middle = (good + (bad - good) / 2).page_start();
        match guest.machine.memory.discard(&(good..middle)) {
            Ok(()) => good = middle,
            Err(_) => bad = middle,
        }
    }
    part.start..good
}

/// In a new child: does what the guest has asked `fork` to do with its mappings.
pub fn apply_fork_advice(guest: &mut Guest) {
    guest.map.locks_new_mappings = false;
    let all = guest.map.overlapping(&GuestAddr::USER);
    let advised = all.filter(|(_, it)| it.on_fork.drops || it.on_fork.wipes);
    let advised: Vec<_> = advised.map(|(at, it)| (at.clone(), it.clone())).collect();
    for (range, mapping) in advised {
        // `fork` has succeeded, so there is nobody to tell of a failure.
        let _ = match mapping.on_fork.drops {
            true => unmap(guest, &range),
            false => discard(guest, &range, &mapping),
        };
    }
}

/// The size that the main stack may grow to.
pub fn stack_limit() -> u64 {
    limits::get(k::RLIMIT_STACK)[0].clamp(32 * PAGE, LARGEST_STACK) / PAGE * PAGE
}

/// The whole main stack is mapped from the start, so it must follow its limit. An adopted stack is
/// the kernel's, which grows by itself.
pub fn fit_stack(guest: &mut Guest) {
    if guest.map.is_adopted {
        return;
    }
    let (Range { start, end }, sp) = (guest.map.stack.clone(), guest.registers().sp());
    let in_use = if (start..end).contains(&sp) { sp.page_start() - PAGE } else { start };
    let wanted = (end - stack_limit()).min(in_use.max(start));
    let protection = guest.machine.memory.area(start).map_or(READ | WRITE, |(_, it)| it.protection);
    let changed = match wanted {
        _ if wanted > start => unmap(guest, &(start..wanted)),
        _ if wanted < start && guest.map.is_free(&(wanted..start)) => {
            map_zeros(guest, wanted..start, protection, k::MAP_NORESERVE, b"[stack]")
        }
        _ => return,
    };
    if changed.is_ok() {
        guest.map.stack.start = wanted;
    }
}
