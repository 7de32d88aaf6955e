//! The ranges that a stream has mapped, as they stood at each fork.

use std::ops::Range;

use rangemap::RangeSet;

/// A moment in a [`RangeHistory`].
#[derive(Clone, Copy, Default)]
pub struct Mark(usize);

/// Keeps what is new between marks, so that a thousand forks do not cost a thousand copies.
#[derive(Default)]
pub struct RangeHistory {
    all: RangeSet<u64>,
    marked: Vec<Range<u64>>,
    since_mark: RangeSet<u64>,
}

impl RangeHistory {
    pub fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() && self.all.gaps(&range).next().is_some() {
            self.all.insert(range.clone());
            self.since_mark.insert(range);
        }
    }

    pub fn mark(&mut self) -> Mark {
        self.marked.extend(std::mem::take(&mut self.since_mark));
        Mark(self.marked.len())
    }

    pub fn all(&self) -> &RangeSet<u64> {
        &self.all
    }

    pub fn until(&self, mark: Mark) -> &[Range<u64>] {
        &self.marked[..mark.0]
    }
}
