//! The pages of a checkpoint: those that differ from what they were mapped with, as a replay has them.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::sys;
use pinball_format::checkpoint::Part;
use pinball_format::event::{ObjectId, Span};
use pinball_format::is_zero;
use pinball_format::wire;
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};

use super::outbox::{BODY_BYTES, Outbox};
use crate::host::procfs::Pagemap;
use crate::memory::{Guest, dump};

/// So much is copied and hashed at once, which stays in the CPU's cache.
const READ_AT_ONCE: u64 = 64 << 10;
const RANGES_PER_BODY: usize = 8192;

/// The hash of each page that the last checkpoint restores, in ascending order.
#[derive(Default)]
pub struct StoredPages(Vec<(GuestAddr, [u64; 2])>);

/// The pages that may have been written, in ascending order. With each run comes whether zeros there
/// need not be stored.
pub struct Candidates(Vec<(Range<GuestAddr>, bool)>);

impl Candidates {
    pub fn list(guest: &Guest, pagemap: &Pagemap) -> Self {
        let mut runs = Vec::new();
        // The kernel's clocks, in a process that we attached to, are zeros in a replay.
        let mappings =
            guest.map.overlapping(&GuestAddr::USER).filter(|it| !it.1.name.starts_with(b"[vvar"));
        for (range, mapping) in mappings {
            let is_object = mapping.source_at(range.start).is_some();
            // A debugger takes the zeros that a file was mapped with for data that was never read.
            let is_zeros = !is_object && !mapping.name.starts_with(b"/");
            let mut parts = Vec::from([range.clone()]);
            if is_object && !pagemap.is_exact() {
                // A hidden page holds nothing of the guest's, and perhaps not the object's bytes yet.
                let areas = guest.machine.memory.areas(range).into_iter();
                let is_file = mapping.view().is_some();
                parts = areas
                    .filter(|(_, area)| is_file && !area.hidden)
                    .map(|(part, _)| part)
                    .collect();
            }
            let written =
                parts.into_iter().flat_map(|part| dump::written_pages(guest, pagemap, part));
            runs.extend(written.map(|run| (run, is_zeros)));
        }
        Self(runs)
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(run, _)| run.length()).sum()
    }
}

/// Sends the pages that differ from the `known` ones, or all of them, and then the list of all that
/// the checkpoint restores. Returns their hashes if any were given, and their size.
pub fn send(
    guest: &mut Guest,
    candidates: &Candidates,
    known: Option<StoredPages>,
    outbox: &mut Outbox,
) -> sys::Result<(Option<StoredPages>, u64)> {
    let mut earlier = known.as_ref().map(|known| known.0.iter().peekable());
    let (mut hashes, mut written) = (Vec::new(), Vec::new());
    let (mut runs, mut body) = (Vec::new(), Vec::with_capacity(BODY_BYTES));
    let mut buffer = alloc::vec![0; READ_AT_ONCE as usize];
    for (run, is_zeros) in &candidates.0 {
        for start in run.steps(READ_AT_ONCE) {
            let chunk = overlap(&start.span(READ_AT_ONCE), run);
            let bytes = &mut buffer[..chunk.length() as usize];
            let is_read = guest.machine.memory.peek(start, bytes).is_ok();
            for (page, bytes) in chunk.steps(PAGE).zip(bytes.chunks_mut(PAGE as usize)) {
                // Only a page past the end of its file cannot be read, and the guest cannot use it either.
                if !is_read && guest.machine.memory.peek(page, bytes).is_err()
                    || *is_zeros && is_zero(bytes)
                {
                    continue;
                }
                add_page(&mut written, page);
                if let Some(earlier) = &mut earlier {
                    let entry = (page, zerocopy::transmute!(ObjectId::of(bytes).0));
                    hashes.push(entry);
                    while earlier.next_if(|it| it.0 < page).is_some() {}
                    if earlier.peek() == Some(&&entry) {
                        continue;
                    }
                }
                add_page(&mut runs, page);
                body.extend_from_slice(bytes);
                if body.len() >= BODY_BYTES {
                    outbox.put(guest, Part::Pages(core::mem::take(&mut runs)), &body)?;
                    body.clear();
                }
            }
        }
    }
    outbox.put(guest, Part::Pages(runs), &body)?;
    for ranges in written.chunks(RANGES_PER_BODY) {
        body.clear();
        wire::encode(&ranges, &mut body);
        outbox.put(guest, Part::Written, &body)?;
    }
    Ok((known.is_some().then_some(StoredPages(hashes)), written.iter().map(|run| run.length).sum()))
}

fn add_page(runs: &mut Vec<Span>, page: GuestAddr) {
    match runs.last_mut() {
        Some(last) if last.range().end == page.0 => last.length += PAGE,
        _ => runs.push(page.page().into()),
    }
}
