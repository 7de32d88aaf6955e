//! Where functions begin and end, in the pages that have been translated. Only the caller has the
//! symbols, so it is asked about each page.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use crate::layout::{PAGE, page_of};

/// By page: the bounds of the functions that reach into it, in rising order.
#[derive(Default)]
pub(crate) struct Functions(BTreeMap<u64, Vec<u64>>);

impl Functions {
    pub fn learn(&mut self, page: u64, bounds: Vec<u64>) {
        self.0.insert(page, bounds);
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.0.extract_if(page_of(range.start)..range.end, |_, _| true).for_each(drop);
    }

    /// The function that holds `pc`, if its page is known. Without a bound it ends with the page.
    pub fn at(&self, pc: u64) -> Option<Range<u64>> {
        let (page, bounds) = self.0.get_key_value(&page_of(pc))?;
        let (before, after) = bounds.split_at(bounds.partition_point(|&bound| bound <= pc));
        Some(*before.last().unwrap_or(page)..after.first().copied().unwrap_or(page + PAGE))
    }
}
