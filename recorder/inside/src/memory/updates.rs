//! Shows the guest what others have done to its mapped files and shared code, as logged events,
//! before it goes on from anything that can have told it so.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use pinball_format::event::Kind;
use pinball_guest::{GuestAddr, GuestRange, PAGE};
use rangemap::RangeSet;

use super::guest::Guest;
use super::mapped_file::{MappedFile, Role, Stamp};
use super::mapping::Mapping;
use super::snapshot::{self, Part};
use super::watch_list::PACED_LISTS;
use super::{shadow, shared_code};
use crate::host::clock::cycles;

/// Where a time stamp cannot be trusted, each check compares this many pages too.
const COMPARED_PER_CHECK: usize = 8;

/// Must come before the guest runs on.
#[inline]
pub fn catch_up(guest: &mut Guest) {
    if !guest.may_have_news {
        return;
    }
    if shared_code::exists(guest) {
        shared_code::refresh_all(guest);
    }
    if guest.watch_list.has_eager() || guest.watch_list.is_due(guest.log.control, cycles()) {
        check_files(guest);
    }
    guest.may_have_news = false;
}

#[inline(never)]
fn check_files(guest: &mut Guest) {
    for file in guest.watch_list.take_eager() {
        let is_idle = file.checks_left.get() == 0;
        if is_idle && file.can_be_hidden() || has_changed(guest, &file, false) {
            update(guest, &file, is_idle);
        }
        if is_idle && !file.revealed.borrow().is_empty() {
            guest.watch_list.pace(&file);
        }
    }
    for file in guest.watch_list.take_written(guest.log.control) {
        if has_changed(guest, &file, true) {
            update(guest, &file, false);
        }
    }
    for list in 0..PACED_LISTS {
        let Some(due) = guest.watch_list.take_due(list) else { continue };
        for file in &due.files {
            if has_changed(guest, file, false) {
                update(guest, file, false);
            }
        }
        guest.watch_list.charge(&due);
    }
}

/// `is_forced` if a recorded process may have written to it, so that a file that cannot be found
/// counts as changed.
fn has_changed(guest: &Guest, file: &Rc<MappedFile>, is_forced: bool) -> bool {
    if file.is_volatile.get() || file.revealed.borrow().is_empty() {
        return file.is_volatile.get();
    }
    let stamp = file.check_stamp();
    let is_unreachable = stamp == Stamp::Unreachable;
    // An installed file that has gone was replaced, and nobody writes to the old one.
    let cannot_tell =
        is_unreachable && (is_forced || file.role == Role::Data && !file.is_installed);
    let is_mapped_by_writer =
        file.may_be_dirty && guest.log.control.file_flags(file.identity).is_mapped_writable();
    if cannot_tell
        || is_mapped_by_writer && file.role == Role::Data
        || (file.may_be_dirty || is_unreachable) && some_page_differs(guest, file)
    {
        file.note_change();
        return true;
    }
    stamp == Stamp::Changed
}

/// Compares the next few pages that the guest has of a file.
fn some_page_differs(guest: &Guest, file: &Rc<MappedFile>) -> bool {
    let (revealed, next) = (file.revealed.borrow(), file.next_compared.get());
    let ahead = revealed.overlapping(next..GuestAddr::MAX).map(|it| it.start.max(next)..it.end);
    let pages: Vec<_> = ahead.flat_map(|it| it.steps(PAGE)).take(COMPARED_PER_CHECK).collect();
    let last = pages.get(COMPARED_PER_CHECK - 1);
    file.next_compared.set(last.map_or(GuestAddr::NULL, |page| page.page_end()));
    pages.into_iter().any(|page| {
        let part = guest.map.get(page).and_then(Part::of);
        part.is_some_and(|part| {
            Rc::ptr_eq(&part.view.file, file)
                && guest.machine.memory.area(page).is_some_and(|(_, area)| !area.hidden)
                && !shadow::matches_alias(guest, page, part.alias)
                // The alias of an adopted mapping has pages that the guest wrote, and they stay.
                && part.view.is_unwritten(part.mapping.offset_of(page), &contents(guest, page))
        })
    })
}

fn contents(guest: &Guest, page: GuestAddr) -> [u8; PAGE as usize] {
    let mut bytes = [0; PAGE as usize];
    // A page that is mapped can always be peeked at.
    let _ = guest.machine.memory.peek(page, &mut bytes);
    bytes
}

/// Makes the guest's pages show the file as it is now. `is_idle` if it has not changed, and is
/// only being hidden so that it needs no more checks.
fn update(guest: &mut Guest, file: &Rc<MappedFile>, is_idle: bool) {
    if file.is_volatile.get() && !file.can_be_hidden() {
        guest.watch_list.note_revealed(file, 1);
    }
    let is_its = |it: &Mapping| it.view().is_some_and(|view| Rc::ptr_eq(&view.file, file));
    let revealed = file.revealed.take();
    let mut parts: Vec<_> = revealed.iter().flat_map(|run| guest.map.parts(run)).collect();
    parts.retain(|(_, mapping)| is_its(mapping));
    // Pages that are filled later are logged as of the last event, which must not be an earlier one.
    if !parts.is_empty() && guest.log.count() != guest.count() {
        guest.log_event(Kind::Progress);
    }
    if (!is_idle || file.has_changed.get()) && parts.iter().any(|(_, it)| it.is_shared) {
        snapshot::shadow_file(guest, file.identity, |it| it.is_shared);
        parts.retain(|(_, mapping)| !mapping.is_shared);
    }
    let views = parts.iter().filter_map(|(_, mapping)| mapping.view());
    let truncated: Vec<_> = views.filter(|view| view.take_truncation()).collect();
    for (range, mapping) in &parts {
        let Some(part) = Part::of(mapping) else { continue };
        let is_truncated = truncated.contains(&part.view);
        let areas = guest.machine.memory.areas(range);
        for (pages, _) in areas.into_iter().filter(|(_, area)| !area.hidden) {
            let mut hidden = RangeSet::new();
            if file.can_be_hidden() && !part.view.was_writable.get() {
                hidden.insert(pages.clone());
            } else {
                // The kernel drops even a written page if the file no longer reaches it.
                let is_cut =
                    is_truncated || part.alias.read(&(pages.end - 1..pages.end)).is_empty();
                let offsets = mapping.offsets_of(&pages);
                let runs =
                    if is_cut { [offsets].into() } else { part.view.not_known_written(&offsets) };
                for offset in runs.into_iter().flat_map(|run| run.step_by(PAGE as usize)) {
                    let page = mapping.address_of(offset);
                    if !update_page(guest, page, &part, is_truncated) {
                        hidden.insert(page.page());
                    }
                }
            }
            file.revealed.borrow_mut().extend(hidden.gaps(&pages));
            hidden.iter().for_each(|run: &Range<GuestAddr>| snapshot::hide(guest, run));
        }
    }
}

/// Returns whether the page is now right; otherwise it is to be hidden.
fn update_page(guest: &mut Guest, page: GuestAddr, part: &Part, is_truncated: bool) -> bool {
    let (offset, old) = (part.mapping.offset_of(page), contents(guest, page));
    let new = part.alias.read(&page.page());
    let exists = new.len() == old.len();
    if exists && !is_truncated && !part.view.is_unwritten(offset, &old) {
        return true;
    } else if !exists || part.view.file.can_be_hidden() {
        part.view.note_filled(offset, &old);
        return false;
    }
    for changed in shadow::differing_runs(&new, &old) {
        let at = page + changed.start as u64;
        if guest.machine.memory.poke(at, &new[changed.clone()]).is_ok() {
            guest.log_write(at, &new[changed]);
        }
    }
    part.view.note_filled(offset, &new);
    true
}
