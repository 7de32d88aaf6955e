//! Logs memory as it is, for a log that starts, or starts again, in the middle of a run.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::WRITE;
use pinball_guest::{GuestAddr, GuestRange, overlap};

use super::guest::Guest;
use crate::host::procfs::Pagemap;

const LOGGED_AT_ONCE: u64 = 256 << 10;

/// Logs whole pages, whatever their rights. `skips_zeros` if a replay has zeros there already.
pub fn log_pages(guest: &mut Guest, range: &Range<GuestAddr>, skips_zeros: bool) {
    let mut buffer = alloc::vec![0; range.length().min(LOGGED_AT_ONCE) as usize];
    for start in range.steps(LOGGED_AT_ONCE) {
        let bytes = &mut buffer[..overlap(&start.span(LOGGED_AT_ONCE), range).length() as usize];
        if guest.log.channel.is_on()
            && guest.machine.memory.peek(start, bytes).is_ok()
            && !(skips_zeros && bytes.iter().all(|&byte| byte == 0))
        {
            let load = guest.store_pages(start, bytes);
            guest.log_event(load);
        }
    }
}

/// The pages of `range` that may differ from what they were mapped with.
pub fn written_pages(
    guest: &Guest,
    pagemap: &Pagemap,
    mut range: Range<GuestAddr>,
) -> Vec<Range<GuestAddr>> {
    let mut written = Vec::new();
    while !range.is_empty() {
        let (part, host) = guest.machine.memory.locate(&range);
        let back = |it: GuestAddr| part.start + (it.0 - host);
        let runs = pagemap.written(GuestAddr(host).span(part.length()));
        written.extend(runs.into_iter().map(|run| back(run.start)..back(run.end)));
        range.start = part.end;
    }
    written
}

/// Logs every mapping, with the pages that differ from what it was mapped with.
pub fn log_all(guest: &mut Guest) {
    let pagemap = Pagemap::open();
    for (range, mapping) in guest.map.parts(&GuestAddr::USER) {
        let is_zeros = mapping.source_at(range.start).is_none();
        for (part, area) in guest.machine.memory.areas(&range) {
            guest.log_mapping(&part, area.protection, &mapping);
            written_pages(guest, &pagemap, part)
                .iter()
                .for_each(|pages| log_pages(guest, pages, is_zeros));
        }
    }
}

/// Logs every page that the guest can have stored to.
pub fn log_writable(guest: &mut Guest) {
    let pagemap = Pagemap::open();
    for (part, area) in guest.machine.memory.areas(&GuestAddr::USER) {
        if area.protection & WRITE != 0 {
            written_pages(guest, &pagemap, part)
                .iter()
                .for_each(|pages| log_pages(guest, pages, false));
        }
    }
}
