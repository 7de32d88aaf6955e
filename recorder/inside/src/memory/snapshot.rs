//! Fills the guest's pages of a mapped file when they are first used, and logs them.
//!
//! What the guest has in a page is always what a replay has there. A hidden page holds nothing that
//! the guest has written, so it can be filled again at any time.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::MADV_DONTNEED;
use pinball_engine::memory::WRITE;
use pinball_engine::sys;
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use pinball_link::{Identity, PIECE};

use super::alias::Alias;
use super::guest::Guest;
use super::mapped_file::Stamp;
use super::mapping::{Backing, Mapping};
use super::shadow;
use super::view::View;
use crate::host::hidden;
use crate::host::limits::RaisedLimits;

/// The most that is copied of a data file at once.
const LONGEST_RUN: u64 = 256 << 10;
/// Each time data files have been touched in this many scattered places, twice as much is copied
/// at once. That keeps the kernel's mappings well under `vm.max_map_count`.
const TOUCHES_PER_DOUBLING: u32 = 2048;

/// A part of one snapshot mapping.
pub(super) struct Part<'a> {
    pub mapping: &'a Mapping,
    pub alias: Alias,
    pub view: &'a Rc<View>,
}

impl<'a> Part<'a> {
    pub fn of(mapping: &'a Mapping) -> Option<Self> {
        Some(Self { mapping, alias: mapping.alias()?, view: mapping.view()? })
    }
}

/// Reveals the hidden pages of snapshots in `range`. Returns whether there were any.
pub fn reveal(guest: &mut Guest, range: &Range<GuestAddr>) -> bool {
    let mut revealed = false;
    let areas = guest.machine.memory.areas(&range.pages());
    for (hidden, _) in areas.into_iter().filter(|(_, area)| area.hidden) {
        for (pages, mapping) in guest.map.parts(&hidden) {
            let Some(part) = Part::of(&mapping) else { continue };
            revealed |= reveal_from_copy(guest, &pages, &part) || reveal_run(guest, &pages, &part);
            // Old and new pages of a shared mapping must never be seen together.
            if mapping.is_shared && part.view.file.check_stamp() == Stamp::Changed {
                shadow_file(guest, mapping.file, |it| it.is_shared);
            }
        }
    }
    revealed
}

/// For a system call that has followed a pointer that we know nothing of.
pub fn reveal_all_objects(guest: &mut Guest) -> bool {
    let mut objects = guest.map.parts(&GuestAddr::USER);
    objects.retain(|(range, mapping)| mapping.source_at(range.start).is_some());
    objects.iter().fold(false, |revealed, (range, _)| reveal(guest, range) | revealed)
}

/// The hidden run of one mapping that holds an address.
fn hidden_around(guest: &Guest, address: GuestAddr) -> Option<Range<GuestAddr>> {
    let (area, _) = guest.machine.memory.area(address).filter(|(_, area)| area.hidden)?;
    Some(overlap(area, guest.map.around(address)?.0))
}

/// Reveals whole pieces of an object's copy. A replay has them from the page store, with no event.
fn reveal_from_copy(guest: &mut Guest, pages: &Range<GuestAddr>, part: &Part) -> bool {
    let Part { mapping, view, .. } = *part;
    let (Some(object), Some(copy), Some(hidden), false) =
        (&view.object, view.copy, hidden_around(guest, pages.start), view.file.has_changed.get())
    else {
        return false;
    };
    let wanted = mapping.offsets_of(pages);
    let end = wanted.end.next_multiple_of(PIECE).min(copy.size.next_multiple_of(PAGE));
    let offsets = overlap(&(wanted.start / PIECE * PIECE..end), &mapping.offsets_of(&hidden));
    let run = mapping.address_of(offsets.start)..mapping.address_of(offsets.end);
    if !offsets.contains(&wanted.start)
        || fill_copy(guest, &run, part).is_err()
        || guest.machine.memory.set_hidden(&run, false).is_err()
    {
        return false;
    }
    for piece in (offsets.start / PIECE * PIECE..offsets.end).step_by(PIECE as usize) {
        guest.log.store_piece(object.id, piece);
    }
    accept_from_copy(guest, &run, part);
    true
}

/// Makes sure that an object's copy has the pages that the guest has mapped at `run`.
pub(super) fn fill_copy(guest: &Guest, run: &Range<GuestAddr>, part: &Part) -> sys::Result<()> {
    let (offsets, fd) = (part.mapping.offsets_of(run), hidden::control());
    part.view.copy.filter(|copy| !copy.has(fd, &offsets)).map_or(Ok(()), |copy| {
        let _raised = RaisedLimits::new();
        copy.fill((guest.log.control, fd), &offsets, part.alias.of(run.start))
    })
}

/// Takes note of pages that now show the copy. If the file may have changed without a trace since
/// the copy was made, they are compared with it.
pub(super) fn accept_from_copy(guest: &mut Guest, run: &Range<GuestAddr>, part: &Part) {
    note_revealed(guest, run, part.view);
    for page in run.steps(PAGE).take_while(|_| part.view.file.may_be_dirty) {
        if !shadow::matches_alias(guest, page, part.alias) {
            fill(guest, page, &part.alias.read(&page.page()), part);
        }
    }
}

pub(super) fn note_revealed(guest: &mut Guest, run: &Range<GuestAddr>, view: &View) {
    view.file.revealed.borrow_mut().insert(run.clone());
    guest.watch_list.note_revealed(&view.file, run.length() / PAGE);
}

/// Reveals pages from the alias. It takes more than is asked for when the guest reads on from a used
/// part, or all over its files.
fn reveal_run(guest: &mut Guest, pages: &Range<GuestAddr>, part: &Part) -> bool {
    let Some(hidden) = hidden_around(guest, pages.start) else { return true };
    let first = guest.map.around(pages.start).map_or(pages.start, |(whole, _)| whole.start);
    let before = guest.machine.memory.area(pages.start.wrapping_sub(1));
    let used_before =
        before.filter(|(_, it)| !it.hidden).map_or(0, |(it, _)| pages.start - it.start.max(first));
    let is_known = part.view.is_filled(part.mapping.offset_of(pages.start));
    guest.scattered_touches += u32::from(used_before == 0 && !is_known);
    let grain = PAGE << (guest.scattered_touches / TOUCHES_PER_DOUBLING).min(16);
    let end = pages.end.max(pages.start + used_before.min(LONGEST_RUN));
    let wanted = pages.start.0 & !(grain - 1)..end.0.next_multiple_of(grain);
    let wanted = overlap(&GuestAddr::range(&wanted), &hidden);
    for start in wanted.steps(LONGEST_RUN) {
        let chunk = overlap(&start.span(LONGEST_RUN), &wanted);
        let bytes = part.alias.read(&chunk);
        let run = start..(start + bytes.len() as u64).page_start();
        if run.is_empty() || guest.machine.memory.set_hidden(&run, false).is_err() {
            return start > pages.start;
        }
        fill(guest, start, &bytes[..run.length() as usize], part);
        note_revealed(guest, &run, part.view);
        guest.small_mappings.note_use(&run);
        if !part.view.is_adopted {
            // SAFETY: nothing has been written to this alias. The file's pages would count twice.
            let _ = unsafe { sys::advise(&part.alias.of_range(&run), MADV_DONTNEED) };
        }
        if run.end < chunk.end {
            return run.end > pages.start;
        }
    }
    true
}

/// Puts the file's bytes into whole pages that the guest has not used since the last event.
fn fill(guest: &mut Guest, start: GuestAddr, bytes: &[u8], part: &Part) {
    // A replay's object may not have the page, or have it from another moment.
    let is_object = part.view.object.is_some();
    let has_changed = part.view.note_filled(part.mapping.offset_of(start), bytes);
    if (has_changed || is_object) && guest.machine.memory.poke(start, bytes).is_ok() {
        let load = guest.store_pages(start, bytes);
        guest.log.early_event(&guest.machine.cpu, load);
    }
}

/// Shadows those snapshots of a file that are `chosen`, from now on.
pub(super) fn shadow_file(guest: &mut Guest, file: Identity, chosen: impl Fn(&Mapping) -> bool) {
    let all = guest.map.overlapping(&GuestAddr::USER);
    let found = all.filter(|(_, it)| it.file == file && it.view().is_some() && chosen(it));
    for (range, mapping) in Vec::from_iter(found.map(|(range, it)| (range.clone(), it.clone()))) {
        let Some(alias) = mapping.alias() else { continue };
        // Only differences are logged from now on, so a replay must start from the same bytes.
        let is_object = mapping.source_at(range.start).is_some();
        if is_object {
            reveal(guest, &range);
        }
        write_back(guest, &range, &mapping);
        // SAFETY: it is the alias of the range.
        unsafe { shadow::convert(guest, &range, alias, is_object) }
            .expect("too many mappings to follow a file's changes; raise vm.max_map_count");
        guest.map.insert(range, mapping.with_backing(Backing::Shadowed(alias)));
    }
}

/// Hides pages, and drops their translations.
pub(super) fn hide(guest: &mut Guest, pages: &Range<GuestAddr>) {
    guest.machine.memory.release_code(pages);
    // Without room for one more mapping they stay as they are, which is still exact in a replay.
    let _ = guest.machine.memory.set_hidden(pages, true);
}

/// Copies the pages that the guest has written in a private snapshot to its alias, which is about to
/// become the guest's real memory.
pub fn write_back(guest: &Guest, range: &Range<GuestAddr>, mapping: &Mapping) {
    let Some(Part { alias, view, .. }) = Part::of(mapping) else { return };
    let (memory, mut bytes) = (&guest.machine.memory, [0; PAGE as usize]);
    let areas = memory.areas(range).into_iter();
    for (part, area) in areas.filter(|(_, area)| !area.hidden && view.was_writable.get()) {
        let mut is_unprotected = false;
        for page in part.steps(PAGE) {
            if memory.peek(page, &mut bytes).is_ok()
                && !view.is_unwritten(mapping.offset_of(page), &bytes)
            {
                // SAFETY: it is the alias of `range`, and private.
                unsafe {
                    is_unprotected = is_unprotected || alias.protect(&part, WRITE).is_ok();
                    alias.write(page, &bytes);
                }
            }
        }
        if is_unprotected {
            // SAFETY: as above.
            let _ = unsafe { alias.protect(&part, area.protection) };
        }
    }
}
