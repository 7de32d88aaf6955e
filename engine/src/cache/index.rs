//! Finds the entries to a guest address: a hash table whose chains run through the entries.
//!
//! The translator asks about every branch, and mostly finds nothing. In a large program each such
//! question would miss the CPU's caches twice. So near addresses have near buckets, and a bucket
//! has a filter that answers most questions without a look at the chain.

use alloc::vec::Vec;

use pinball_guest::{GuestAddr, PAGE};
use zerocopy::FromBytes;

use super::metadata::{Entry, NONE};
use crate::layout::low;
use crate::table::Table;

const FIRST_BUCKETS: usize = 1 << 12;
/// Neighbouring addresses that share a bucket. Each has a bit of its own in the filter.
const BUCKET_SPAN: u64 = 8;

/// The index of a chain's first entry, and below that the filter: a bit for each address that the
/// chain has had. Without any, the chain is empty.
#[derive(Clone, Copy, FromBytes)]
#[repr(transparent)]
pub(super) struct Bucket(u32);

const MOST_ENTRIES: u64 = (low::ENTRIES.end - low::ENTRIES.start) / size_of::<Entry>() as u64;
const _: () = assert!(MOST_ENTRIES << BUCKET_SPAN <= u32::MAX as u64);

impl Bucket {
    const EMPTY: Self = Self(0);
    const FILTER: u32 = (1 << BUCKET_SPAN) - 1;

    fn new(first: u32, filter: u32) -> Self {
        if first == NONE { Self::EMPTY } else { Self(first << BUCKET_SPAN | filter) }
    }

    fn filter(self) -> u32 {
        self.0 & Self::FILTER
    }

    /// The chain's first entry, if it can have an address with one of these bits.
    fn first(self, bits: u32) -> u32 {
        if self.0 & bits == 0 { NONE } else { self.0 >> BUCKET_SPAN }
    }
}

pub(super) struct Index(pub Table<Bucket>);

#[inline]
fn chain(entries: &[Entry], first: u32) -> impl Iterator<Item = u32> {
    let listed = |index: u32| (index != NONE).then_some(index);
    core::iter::successors(listed(first), move |&at| listed(entries[at as usize].next_in_bucket))
}

impl Index {
    /// The bucket of an address, and its bit in the filter.
    #[inline]
    fn place(&self, pc: GuestAddr) -> (usize, u32) {
        let page_hash = (pc.0 / PAGE).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 36;
        let spot = page_hash + pc.page_offset();
        ((spot / BUCKET_SPAN) as usize & (self.0.len() - 1), 1 << (spot % BUCKET_SPAN))
    }

    pub fn clear(&mut self) {
        self.reset(FIRST_BUCKETS);
    }

    fn reset(&mut self, buckets: usize) {
        self.0.set_length(buckets);
        self.0.fill(Bucket::EMPTY);
    }

    /// The entries to an address, the newest first.
    #[inline]
    pub fn find(&self, entries: &[Entry], pc: GuestAddr) -> impl Iterator<Item = u32> {
        let (at, bit) = self.place(pc);
        chain(entries, self.0[at].first(bit)).filter(move |&it| entries[it as usize].pc == pc)
    }

    #[inline]
    pub fn add(&mut self, entries: &mut [Entry], index: u32) {
        if entries.len() > self.0.len() && self.0.room() >= self.0.len() * 3 {
            self.grow(entries);
        }
        self.insert(entries, index);
    }

    #[inline]
    fn insert(&mut self, entries: &mut [Entry], index: u32) {
        let entry = &mut entries[index as usize];
        let (at, bit) = self.place(entry.pc);
        let bucket = &mut self.0[at];
        entry.next_in_bucket = bucket.first(Bucket::FILTER);
        *bucket = Bucket::new(index, bucket.filter() | bit);
    }

    #[cold]
    fn grow(&mut self, entries: &mut [Entry]) {
        let mut is_listed: Vec<bool> = alloc::vec![false; entries.len()];
        let listed = self.0.iter().flat_map(|bucket| chain(entries, bucket.first(Bucket::FILTER)));
        listed.for_each(|index| is_listed[index as usize] = true);
        self.reset(self.0.len() * 4);
        (0..).zip(is_listed).filter(|it| it.1).for_each(|(index, _)| self.insert(entries, index));
    }

    /// Does nothing if the entry is not listed.
    pub fn remove(&mut self, entries: &mut [Entry], index: u32) {
        let Entry { pc, next_in_bucket: next, .. } = entries[index as usize];
        let (at, bit) = self.place(pc);
        let first = self.0[at].first(bit);
        let before = chain(entries, first).find(|&it| entries[it as usize].next_in_bucket == index);
        if let Some(before) = before {
            entries[before as usize].next_in_bucket = next;
        } else if first == index {
            self.0[at] = Bucket::new(next, self.0[at].filter());
        }
    }
}
