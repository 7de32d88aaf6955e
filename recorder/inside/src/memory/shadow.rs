//! Keeps the shadow of memory that others write up to date, and logs each difference.
//!
//! A shadowed page is hidden, with one exception. A page that the guest may run but not write is
//! left *open* once it has been used, so that a JIT with two views of its code runs at full speed.
//! Open pages are compared whenever the guest may have learnt of a change, and are hidden again when
//! this process writes to them through another view.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::{Area, Denied, EXECUTE, WRITE};
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};

use super::alias::{Alias, read_into};
use super::guest::Guest;
use super::mapping::Mapping;

pub const COMPARED_AT_ONCE: u64 = 64 << 10;
/// A change to one page may announce one to a page that was compared just before it.
const MOST_ROUNDS: usize = 4;

/// Brings the shadowed parts of `range` up to date, as far as their file goes.
pub fn refresh(guest: &mut Guest, range: &Range<GuestAddr>) -> Result<(), Denied> {
    for (part, alias) in guest.map.shadowed_parts(range) {
        for start in part.steps(COMPARED_AT_ONCE) {
            let chunk = overlap(&start.span(COMPARED_AT_ONCE), &part);
            let real = alias.read(&chunk);
            let mut shadow = alloc::vec![0; real.len()];
            guest.machine.memory.peek(start, &mut shadow)?;
            if let Some(changed) = differing_span(&real, &shadow) {
                let at = start + changed.start as u64;
                guest.machine.memory.poke(at, &real[changed.clone()])?;
                guest.log_write(at, &real[changed]);
                guest.may_have_news = true;
            }
            if (real.len() as u64) < chunk.length() {
                return Err(Denied::PastEnd(start + real.len() as u64));
            }
        }
    }
    Ok(())
}

/// From the first byte in which two slices differ to the last.
pub fn differing_span(one: &[u8], other: &[u8]) -> Option<Range<usize>> {
    let differs = |(one, other): (&u8, &u8)| one != other;
    let first = (one != other).then(|| one.iter().zip(other).position(differs))??;
    Some(first..one.iter().zip(other).rposition(differs)? + 1)
}

pub fn can_be_open(area: &Area) -> bool {
    area.protection & (EXECUTE | WRITE) == EXECUTE
}

/// Opens the page of a hidden address, if it is shadowed code. Returns whether it was.
pub fn open_code(guest: &mut Guest, address: GuestAddr) -> bool {
    let is_opened = guest.machine.memory.area(address).is_some_and(|(_, area)| can_be_open(area))
        && guest.map.shadow_alias(address).is_some()
        && refresh(guest, &address.page()).is_ok()
        && guest.machine.memory.set_hidden(&address.page(), false).is_ok();
    guest.has_open_code |= is_opened;
    is_opened
}

/// Hides the open pages that show what the guest has just written to a part of one mapping.
pub fn close_views_of(guest: &mut Guest, written: &Range<GuestAddr>) {
    let Some(source) = guest.map.get(written.start).filter(|_| guest.has_open_code) else { return };
    let views = guest.map.overlapping(&GuestAddr::USER);
    let views = views.filter(|(_, it)| it.is_shadowed() && it.file == source.file);
    let in_view = |(range, view): (&Range<GuestAddr>, &Mapping)| {
        let address = |at| view.address_of(source.offset_of(at));
        let pages = overlap(&(address(written.start)..address(written.end)).pages(), range);
        (!pages.is_empty()).then(|| guest.machine.memory.areas(&pages))
    };
    let areas: Vec<_> = views.filter_map(in_view).flatten().collect();
    for (pages, _) in areas.iter().filter(|(_, area)| !area.hidden && can_be_open(area)) {
        hide(guest, pages);
    }
}

/// Brings every open page up to date.
pub fn refresh_open_code(guest: &mut Guest) {
    (0..MOST_ROUNDS).find(|_| !refresh_open_code_once(guest));
}

/// Returns whether any page had changed.
fn refresh_open_code_once(guest: &mut Guest) -> bool {
    let mut has_changed = false;
    for (range, alias) in guest.map.shadowed_parts(&GuestAddr::USER) {
        for (part, area) in guest.machine.memory.areas(&range) {
            if !area.hidden && !can_be_open(&area) {
                hide(guest, &part);
            } else if !area.hidden {
                part.steps(PAGE).for_each(|page| has_changed |= refresh_page(guest, page, alias));
            }
        }
    }
    has_changed
}

fn refresh_page(guest: &mut Guest, page: GuestAddr, alias: Alias) -> bool {
    let is_same = matches_alias(guest, page, alias);
    if !is_same && refresh(guest, &page.page()).is_err() {
        hide(guest, &page.page());
    }
    !is_same
}

/// Whether a page lies inside its file, and the guest's page has the same contents.
pub fn matches_alias(guest: &Guest, page: GuestAddr, alias: Alias) -> bool {
    let (mut real, mut own) = ([0u8; PAGE as usize], [0u8; PAGE as usize]);
    read_into(alias.of(page), &mut real) == real.len()
        && guest.machine.memory.peek(page, &mut own).is_ok()
        // This form is compiled to vector code, unlike a call of our `memcmp`.
        && real.iter().zip(&own).fold(0, |bits, (real, own)| bits | real ^ own) == 0
}

/// Hides pages, and drops their translations.
pub fn hide(guest: &mut Guest, pages: &Range<GuestAddr>) {
    guest.machine.memory.release_code(pages);
    // Without room for one more mapping they stay as they are, which is still exact in a replay.
    let _ = guest.machine.memory.set_hidden(pages, true);
}
