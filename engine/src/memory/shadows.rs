//! Memory that others write, which the guest sees only through a *shadow*: a private copy.
//!
//! The guest's own pages there stay hidden, so an instruction that knows nothing of this faults.
//! One that has been translated again finds both the shadow and the real memory in the [`Lookup`].

use alloc::collections::BTreeSet;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use pinball_guest::{GuestAddr, GuestRange, overlap};
use rangemap::{RangeMap, RangeSet};

use crate::lanes::Lanes;

const MOST_SPANS: usize = 256;

/// Where the bytes of a shadowed range are, as distances from the guest's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shadow {
    /// To the memory that others write.
    pub real: u64,
    /// To the private copy.
    pub copy: u64,
}

/// A shadowed range that translated code may use.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Span {
    pub start: GuestAddr,
    pub end: GuestAddr,
    pub real: u64,
    pub copy: u64,
    pub is_writable: bool,
    /// A store must leave translated code, since it may change code.
    pub is_guarded: bool,
}

/// The shadowed ranges that have been used lately. Zeros are an empty one.
#[repr(C)]
pub(crate) struct Lookup {
    /// By bits 16 to 31 of an address: whether a span may hold it.
    pub filter: [bool; 1 << 16],
    pub count: usize,
    /// In order. The first is empty, so that a search always finds one. So are the unused ones,
    /// since translated code first tries the place of its last find.
    pub spans: [Span; 1 + MOST_SPANS],
}

impl Lookup {
    fn used(&self) -> &[Span] {
        &self.spans[1..=self.count]
    }

    fn insert(&mut self, span: Span, lanes: &Lanes) {
        lanes.stop_all();
        self.remove(&(span.start..span.end), lanes);
        if self.count == MOST_SPANS {
            self.truncate(0);
            self.filter.fill(false);
        }
        let at = 1 + self.used().partition_point(|other| other.start < span.start);
        self.count += 1;
        self.spans.copy_within(at..self.count, at + 1);
        self.spans[at] = span;
        let granules = span.start.0 >> 16..=(span.end.0 - 1) >> 16;
        granules.take(1 << 16).for_each(|granule| self.filter[usize::from(granule as u16)] = true);
    }

    fn remove(&mut self, range: &Range<GuestAddr>, lanes: &Lanes) {
        let first = self.used().partition_point(|span| span.end <= range.start);
        let after = self.used().partition_point(|span| span.start < range.end);
        if first < after {
            lanes.stop_all();
            self.spans.copy_within(1 + after..=self.count, 1 + first);
            self.truncate(self.count - (after - first));
        }
    }

    fn truncate(&mut self, count: usize) {
        let empty = self.spans[0];
        self.spans[1 + count..=self.count].fill(empty);
        self.count = count;
    }

    fn holds(&self, address: GuestAddr) -> bool {
        let next = self.used().partition_point(|span| span.end <= address);
        self.used().get(next).is_some_and(|span| span.start <= address)
    }
}

/// The shadowed ranges of an address space.
pub struct Shadows {
    ranges: RangeMap<GuestAddr, Shadow>,
    /// The pages whose code is fetched from the shadow.
    runnable: BTreeSet<GuestAddr>,
    guarded: RangeSet<GuestAddr>,
    released: Vec<Range<u64>>,
    lookup: &'static mut Lookup,
    /// They read the lookup, and run the code.
    lanes: Rc<Lanes>,
}

impl Shadows {
    pub(super) fn new(lookup: &'static mut Lookup, lanes: Rc<Lanes>) -> Self {
        let (ranges, guarded) = (RangeMap::new(), RangeSet::new());
        Self { ranges, runnable: BTreeSet::new(), guarded, released: Vec::new(), lookup, lanes }
    }

    /// Whether there is none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The shadow of an address.
    #[inline]
    pub fn get(&self, address: GuestAddr) -> Option<Shadow> {
        self.ranges.get(&address).copied()
    }

    /// The shadowed parts of `range`.
    pub fn parts(
        &self,
        range: &Range<GuestAddr>,
    ) -> impl Iterator<Item = (Range<GuestAddr>, Shadow)> + use<'_> {
        let range = range.clone();
        let found = self.ranges.overlapping(range.clone());
        found.map(move |(each, it)| (overlap(each, &range), *it)).filter(|it| !it.0.is_empty())
    }

    /// Shadows a range, or says that its real memory has moved.
    ///
    /// # Safety
    /// The range must be mapped and hidden. The real memory must stand for it, with the guest's
    /// rights and the right to read. The copy must be writable, and used for nothing else until it
    /// has been [released](Self::take_released).
    pub unsafe fn insert(&mut self, range: Range<GuestAddr>, shadow: Shadow) {
        self.unlist(&range);
        self.ranges.insert(range, shadow);
    }

    /// The copies of ranges that are no longer mapped.
    pub fn take_released(&mut self) -> Vec<Range<u64>> {
        core::mem::take(&mut self.released)
    }

    /// Ends the shadowing of `range`, and returns what it had.
    pub(super) fn take(&mut self, range: &Range<GuestAddr>) -> Vec<(Range<GuestAddr>, Shadow)> {
        let parts: Vec<_> = self.parts(range).collect();
        if !parts.is_empty() {
            self.ranges.remove(range.clone());
            self.set_guarded(range, false);
            self.stop_running(range);
        }
        parts
    }

    pub(super) fn release(&mut self, range: &Range<GuestAddr>) {
        for (part, Shadow { copy, .. }) in self.take(range) {
            self.released.push(part.start.0.wrapping_add(copy)..part.end.0.wrapping_add(copy));
        }
    }

    /// Lets code be fetched from the shadow of a page, which the caller then keeps up to date.
    /// Returns false if it could be already.
    pub fn let_run(&mut self, page: GuestAddr) -> bool {
        self.runnable.insert(page)
    }

    /// The pages that may run.
    #[inline]
    pub fn runnable(&self) -> &BTreeSet<GuestAddr> {
        &self.runnable
    }

    pub(super) fn stop_running(&mut self, range: &Range<GuestAddr>) -> Vec<GuestAddr> {
        self.runnable
            .extract_if(range.pages(), |_| true)
            .inspect(|_| self.lanes.stop_all())
            .collect()
    }

    /// Chooses whether a store to `range` stops the guest with [`Stop::Hidden`](crate::Stop::Hidden).
    pub fn set_guarded(&mut self, range: &Range<GuestAddr>, is_guarded: bool) {
        self.unlist(range);
        match is_guarded {
            true => self.guarded.insert(range.clone()),
            false => self.guarded.remove(range.clone()),
        }
    }

    /// Whether any of `range` is guarded.
    #[inline]
    pub fn is_guarded(&self, range: &Range<GuestAddr>) -> bool {
        self.guarded.overlaps(range)
    }

    /// Must follow a change of the guest's rights.
    pub(super) fn unlist(&mut self, range: &Range<GuestAddr>) {
        self.lookup.remove(range, &self.lanes);
    }

    pub(super) fn is_listed(&self, address: GuestAddr) -> bool {
        self.lookup.holds(address)
    }

    /// Lets translated code use what lies around `address` within `area`, which it can read.
    pub(super) fn list(&mut self, address: GuestAddr, area: &Range<GuestAddr>, is_writable: bool) {
        let Some((range, &Shadow { real, copy })) = self.ranges.get_key_value(&address) else {
            return;
        };
        let (range, guarded) = (overlap(range, area), self.guarded.get(&address));
        let Range { start, end } = match guarded {
            Some(guarded) => overlap(guarded, &range),
            None => self.guarded.gaps(&range).find(|gap| gap.contains(&address)).unwrap_or(range),
        };
        let is_guarded = guarded.is_some();
        self.lookup.insert(Span { start, end, real, copy, is_writable, is_guarded }, &self.lanes);
    }

    /// The guest's address for one in the real memory that translated code has used.
    pub(crate) fn guest_address_of(&self, real: u64) -> Option<GuestAddr> {
        self.lookup.used().iter().find_map(|span| {
            let address = GuestAddr(real.wrapping_sub(span.real));
            (span.start..span.end).contains(&address).then_some(address)
        })
    }
}

#[cfg(test)]
mod tests {
    use alloc::boxed::Box;

    use pinball_guest::PAGE;

    use super::*;

    #[test]
    fn a_span_ends_where_the_rights_the_guard_or_the_shadow_do() {
        // SAFETY: zeros are an empty lookup.
        let lookup = Box::leak(unsafe { Box::new_zeroed().assume_init() });
        let mut shadows = Shadows::new(lookup, Lanes::new(crate::layout::Layout::USUAL).into());
        let page = |number: u64| GuestAddr(0x7_0000_0000 + number * PAGE);
        // SAFETY: nothing here runs or touches memory.
        unsafe { shadows.insert(page(0)..page(40), Shadow { real: 1 << 40, copy: 2 << 40 }) };
        shadows.set_guarded(&(page(10)..page(11)), true);
        for used in [20, 10, 3] {
            shadows.list(page(used), &(page(2)..page(50)), true);
        }
        let listed = |it: &Shadows| {
            Vec::from_iter(it.lookup.used().iter().map(|it| (it.start..it.end, it.is_guarded)))
        };
        let expected = [(2, 10, false), (10, 11, true), (11, 40, false)];
        assert_eq!(listed(&shadows), expected.map(|(from, to, is)| (page(from)..page(to), is)));
        assert_eq!(shadows.lookup.filter[..4], [true, true, true, false]);

        shadows.release(&(page(9)..page(11)));
        assert_eq!(listed(&shadows), [(page(11)..page(40), false)]);
        let released = page(9).0 + (2 << 40)..page(11).0 + (2 << 40);
        assert_eq!(shadows.take_released(), [released]);
    }
}
