//! Which instructions and accesses a trace holds.

use std::ops::Range;

use pinball_replayer::tool::{Guest, Symbol};

/// An empty list lets all through.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// If `None`, a format that holds one thread takes the one that runs first.
    pub thread: Option<u32>,
    pub images: Vec<String>,
    pub functions: Vec<String>,
    /// Of the data in a memory trace, and of the instruction in any other.
    pub addresses: Option<Range<u64>>,
}

impl Filter {
    pub(super) fn admits_code(&self, guest: &Guest, address: u64) -> bool {
        if self.images.is_empty() && self.functions.is_empty() {
            return true;
        }
        let admits = |symbol: Symbol| {
            let is_image = |name: &String| name.rsplit('/').next() == Some(symbol.image());
            let is_function = |name: &String| symbol.is_of(name);
            (self.images.is_empty() || self.images.iter().any(is_image))
                && (self.functions.is_empty() || self.functions.iter().any(is_function))
        };
        guest.symbol(address).is_some_and(admits)
    }

    #[inline]
    pub(super) fn admits_bytes(&self, start: u64, size: u64) -> bool {
        let overlaps = |it: &Range<u64>| start < it.end && it.start < start.saturating_add(size);
        self.addresses.as_ref().is_none_or(overlaps)
    }
}
