//! Where functions begin and end, in the pages that have been translated. Only the caller has the
//! symbols, so it is asked about each page.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::GuestAddr;

/// By page: the bounds of the functions that reach into it, in rising order.
#[derive(Default)]
pub(crate) struct Functions(BTreeMap<GuestAddr, Vec<GuestAddr>>);

impl Functions {
    pub fn learn(&mut self, page: GuestAddr, bounds: Vec<GuestAddr>) {
        self.0.insert(page, bounds);
    }

    pub fn forget(&mut self, range: &Range<GuestAddr>) {
        self.0.extract_if(range.start.page_start()..range.end, |_, _| true).for_each(drop);
    }

    /// The function that holds `pc`, if its page is known. Without a bound it ends with the page.
    pub fn at(&self, pc: GuestAddr) -> Option<Range<GuestAddr>> {
        let (page, bounds) = self.0.get_key_value(&pc.page_start())?;
        let (before, after) = bounds.split_at(bounds.partition_point(|&bound| bound <= pc));
        Some(*before.last().unwrap_or(page)..after.first().copied().unwrap_or(page.page_end()))
    }
}
