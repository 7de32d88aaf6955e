//! Tracks where the executable's memory differs from the recording's, and brings it up to date.
//!
//! A page is loaded before the guest starts, with what it holds when a segment first uses it.
//! Afterwards only its stale bytes are copied, and only when a segment is about to use the page.

use std::collections::BTreeSet;
use std::ops::Range;

use pinball_guest::{GuestAddr, PAGE};
use pinball_replayer::{Error, Session};
use rangemap::RangeSet;

use crate::patch::STUB_REACH;
use crate::script::Script;

/// The numbers of the pages that any Linux lets a program map.
const MAPPABLE: Range<u64> = 0x10..0x7_ffff_ffff;
/// Loaded pages that are fewer than this apart share a mapping.
const MAPPING_GAP_PAGES: u64 = 256;

#[derive(Default)]
pub struct Memory {
    /// The numbers of the pages that the executable maps.
    loaded: BTreeSet<u64>,
    stale: RangeSet<u64>,
    /// Each holds stubs, and the page after it their counters: a write near code would slow it down.
    stub_pages: Vec<u64>,
}

impl Memory {
    pub fn mark_stale(&mut self, bytes: Range<u64>) {
        if !bytes.is_empty() {
            self.stale.insert(bytes);
        }
    }

    /// Makes the pages with these numbers what they are in `session`.
    pub fn refresh(
        &mut self,
        pages: &BTreeSet<u64>,
        session: &mut Session,
        script: &mut Script,
    ) -> Result<(), Error> {
        for &page in pages.range(MAPPABLE) {
            let (whole, is_new) = (page * PAGE..(page + 1) * PAGE, self.loaded.insert(page));
            if !is_new && !self.stale.overlaps(&whole) {
                continue;
            }
            // What cannot be read is never used either: a masked access or a patch lies there.
            let mut bytes = [0; PAGE as usize];
            session.read_memory(GuestAddr(whole.start), &mut bytes)?;
            if is_new {
                script.load(whole.start, &bytes);
            } else {
                for stale in self.stale.overlapping(&whole) {
                    let (start, end) = (stale.start.max(whole.start), stale.end.min(whole.end));
                    script.write(
                        start,
                        &bytes[(start - whole.start) as usize..(end - whole.start) as usize],
                    );
                }
            }
            self.stale.remove(whole);
        }
        Ok(())
    }

    /// Writes what is not the guest's.
    pub fn overwrite(&mut self, address: u64, bytes: &[u8], script: &mut Script) {
        script.write(address, bytes);
        self.mark_stale(address..address + bytes.len() as u64);
    }

    /// The address of two pages within reach of `address` that are not among those in `used`.
    pub fn stub_near(&mut self, address: u64, used: &BTreeSet<u64>) -> Option<u64> {
        let (origin, reach) = (address / PAGE, STUB_REACH / PAGE - 2);
        let is_free =
            |page: &u64, taken: &BTreeSet<u64>| taken.range(*page..page + 2).next().is_none();
        let fits = |page: &u64| {
            page.abs_diff(origin) < reach
                && MAPPABLE.contains(page)
                && MAPPABLE.contains(&(page + 1))
                && is_free(page, used)
        };
        if let Some(page) = self.stub_pages.iter().copied().find(fits) {
            return Some(page * PAGE);
        }
        let mut nearby =
            (1..reach).flat_map(|apart| [origin.saturating_sub(apart), origin + apart]);
        let page = nearby.find(|page| fits(page) && is_free(page, &self.loaded))?;
        self.stub_pages.push(page);
        self.loaded.extend([page, page + 1]);
        self.mark_stale(page * PAGE..(page + 2) * PAGE);
        Some(page * PAGE)
    }

    /// The addresses to map, in few ranges, since Linux limits their number.
    pub fn mappings(&self) -> Vec<Range<u64>> {
        let pages = Vec::from_iter(self.loaded.iter().copied());
        let runs = pages.chunk_by(|one, next| next - one < MAPPING_GAP_PAGES);
        runs.map(|run| run[0] * PAGE..(run[run.len() - 1] + 1) * PAGE).collect()
    }
}
