//! Code that runs from memory that others write.
//!
//! A page that has run is translated from its shadow like any code. It is compared with the real
//! memory whenever the guest may have learnt of a change. The guest's own stores to it, through any
//! mapping, leave translated code, and the page is then compared before it runs again.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::EXECUTE;
use pinball_guest::{GuestAddr, GuestRange, overlap};

use super::guest::Guest;
use super::shadow;

/// A change to one page may announce one to a page that was compared just before it.
const MOST_ROUNDS: usize = 4;

#[inline]
pub fn exists(guest: &Guest) -> bool {
    !guest.machine.memory.shadows.runnable().is_empty()
}

/// The pages that show the same memory as a part of one mapping, its own included.
fn views_of(guest: &Guest, part: &Range<GuestAddr>) -> Vec<Range<GuestAddr>> {
    let Some(source) = guest.map.get(part.start) else { return Vec::new() };
    let all = guest.map.overlapping(&GuestAddr::USER);
    let views =
        all.filter(|(_, it)| it.is_shadowed() && it.file == source.file).map(|(range, it)| {
            let address = |at| it.address_of(source.offset_of(at));
            overlap(&(address(part.start)..address(part.end)).pages(), range)
        });
    views.filter(|pages| !pages.is_empty()).collect()
}

/// Lets the page of an address run, if it is shadowed code. Returns whether it could not before.
pub fn let_run(guest: &mut Guest, address: GuestAddr) -> bool {
    let (memory, page) = (&guest.machine.memory, address.page());
    let is_new = memory.shadows.get(address).is_some()
        && memory.area(address).is_some_and(|(_, area)| area.protection & EXECUTE != 0)
        && shadow::refresh(guest, &page).is_ok()
        && guest.machine.memory.shadows.let_run(page.start);
    for view in if is_new { views_of(guest, &page) } else { Vec::new() } {
        guest.machine.memory.shadows.set_guarded(&view, true);
    }
    is_new
}

/// Must follow each store of the guest's to shadowed memory that translated code has left for.
pub fn note_store(guest: &mut Guest, written: &Range<GuestAddr>) {
    if written.is_empty() || !guest.machine.memory.shadows.is_guarded(written) {
        return;
    }
    for (part, _) in guest.map.shadowed_parts(written) {
        for view in views_of(guest, &part) {
            guest.machine.memory.stop_running(&view);
            guest.machine.memory.shadows.set_guarded(&view, false);
        }
    }
}

/// Brings every page that may run up to date.
pub fn refresh_all(guest: &mut Guest) {
    let pages = guest.machine.memory.shadows.runnable().clone();
    for _ in 0..MOST_ROUNDS {
        guest.may_have_news = false;
        for page in &pages {
            if shadow::refresh(guest, &page.page()).is_err() {
                guest.machine.memory.stop_running(&page.page());
            }
        }
        if !guest.may_have_news {
            break;
        }
    }
}
