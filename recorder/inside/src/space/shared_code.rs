//! Lets code in shared memory run at full speed, as that of a JIT with two views of its code must.
//!
//! A live page that the guest may run but not write is *open* once it has been used: it is not
//! hidden, and its shadow is compared with the real memory whenever the guest may have learnt of a
//! change. That is after a system call, a signal, or news or a lock in other live memory, and now and
//! then. A write through another view in this process closes the page.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::layout::{PAGE, overlap, page_of, pages_of};
use pinball_engine::memory::{Area, EXECUTE, WRITE};

use super::Mapping;
use super::files::{Page, alias_holds};
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;

/// A change to one page may announce one to a page that was compared just before it.
const MOST_ROUNDS: usize = 4;

#[derive(Default)]
pub struct SharedCode {
    has_open_pages: bool,
    /// The guest may have learnt of a change since the last comparison.
    pub is_doubted: bool,
}

pub(super) fn can_be_open(area: &Area) -> bool {
    area.protection & (EXECUTE | WRITE) == EXECUTE
}

impl Recorder {
    /// Opens the page of a hidden address, if it is such a one.
    pub(super) fn open_shared_code(&mut self, address: u64) -> bool {
        let page = page_of(address)..page_of(address) + PAGE;

        let is_opened =
            self.machine.memory.raw_area(address).is_some_and(|(_, area)| can_be_open(area))
                && self.space.mappings.get(&address).is_some_and(|mapping| mapping.is_live())
                && self.refresh(&page).is_ok()
                && self.machine.memory.raw_set_hidden(&page, false).is_ok();
        self.space.shared_code.has_open_pages |= is_opened;
        is_opened
    }

    /// Closes the pages that show what the guest has just written to a part of one live mapping.
    pub(super) fn close_views_of(&mut self, written: &Range<u64>) {
        let source = self.space.mappings.get(&written.start);
        let Some(source) = source.filter(|_| self.space.shared_code.has_open_pages) else { return };
        let views =
            self.space.mappings.iter().filter(|(_, it)| it.is_live() && it.file == source.file);
        let in_view = |(range, view): (&Range<u64>, &Mapping)| {
            let address = |at: u64| source.offset_of(at).wrapping_sub(view.shift);
            let pages = overlap(&pages_of(&(address(written.start)..address(written.end))), range);
            (!pages.is_empty()).then(|| self.machine.memory.raw_areas(&pages))
        };
        let areas: Vec<_> = views.filter_map(in_view).flatten().collect();
        for (pages, _) in areas.iter().filter(|(_, area)| !area.hidden && can_be_open(area)) {
            self.close_pages(pages);
        }
    }

    /// Must come before the guest runs on.
    #[inline]
    pub fn settle_shared_code(&mut self) {
        if self.space.shared_code.has_open_pages && self.space.shared_code.is_doubted {
            (0..MOST_ROUNDS).find(|_| !self.refresh_open_pages());
            self.space.shared_code.is_doubted = false;
        }
    }

    /// Returns whether any had changed.
    fn refresh_open_pages(&mut self) -> bool {
        let mut has_changed = false;
        for (range, alias) in self.live_parts(&(0..u64::MAX)) {
            for (part, area) in self.machine.memory.raw_areas(&range) {
                if !area.hidden && !can_be_open(&area) {
                    self.close_pages(&part);
                } else if !area.hidden {
                    for page in part.step_by(PAGE as usize) {
                        has_changed |= self.refresh_page(page, alias + (page - range.start));
                    }
                }
            }
        }
        has_changed
    }

    fn refresh_page(&mut self, page: u64, alias: u64) -> bool {
        // SAFETY: an open shadow is readable, private and backed by no file, and no guest code is
        // running.
        let is_same = alias_holds(alias, unsafe { &*(page as *const Page) });
        if !is_same && self.refresh(&(page..page + PAGE)).is_err() {
            self.close_pages(&(page..page + PAGE));
        }
        !is_same
    }

    fn close_pages(&mut self, pages: &Range<u64>) {
        self.machine.memory.raw_release_code(pages);
        let _ = self.machine.memory.raw_set_hidden(pages, true);
    }
}
