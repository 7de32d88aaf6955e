//! A growing array at a fixed address. The code cache keeps all its metadata in these, so that they
//! hold no pointer and another process can map them as they are.

use core::ops::{Deref, DerefMut, Range};

use linux_raw_sys::general::{MADV_POPULATE_WRITE, PROT_EXEC};
use zerocopy::FromBytes;

use crate::layout::{PAGE, pages_of};
use crate::sys;

pub(crate) struct Table<T> {
    start: *mut T,
    length: usize,
    /// How many elements lie in memory that can be accessed.
    accessible: usize,
    /// How many have been mapped in, which costs half as much as a fault for each page.
    populated: usize,
    /// How many have come from a snapshot.
    adopted: usize,
    capacity: usize,
    protection: u32,
}

/// Memory is made accessible in multiples of this.
const LEAST_STEP: usize = 256 << 10;
/// A table that grows is populated ahead by this share of its growth, and at most by [`LEAST_STEP`].
const POPULATED_SHARE: usize = 8;
const HUGE_PAGE: usize = 2 << 20;

impl<T: Copy + FromBytes> Table<T> {
    /// # Safety
    /// While the table lives, `memory` must stay mapped, with any protection, and be used for nothing else.
    /// It must start on a page.
    pub unsafe fn new(memory: Range<u64>) -> Self {
        let capacity = (memory.end - memory.start) as usize / size_of::<T>();
        let start = memory.start as *mut T;
        Self {
            start,
            length: 0,
            accessible: 0,
            populated: 0,
            adopted: 0,
            capacity,
            protection: sys::READ_WRITE,
        }
    }

    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn executable(memory: Range<u64>) -> Self {
        // SAFETY: the caller's promise.
        Self { protection: sys::READ_WRITE | PROT_EXEC, ..unsafe { Self::new(memory) } }
    }

    /// For a table that translated code writes beyond its length.
    pub fn make_all_accessible(&mut self) {
        self.make_accessible(self.capacity);
    }

    #[cold]
    fn make_accessible(&mut self, length: usize) {
        assert!(length <= self.capacity, "the cache is flushed before a table fills");
        let bytes = length * size_of::<T>();
        let bytes = bytes.next_multiple_of(if bytes > HUGE_PAGE { HUGE_PAGE } else { LEAST_STEP });
        self.accessible = self.capacity.min(bytes / size_of::<T>());
        let end = self.address() + (self.accessible * size_of::<T>()) as u64;
        // SAFETY: the memory is ours, and gains rights.
        unsafe { sys::protect(&pages_of(&(self.address()..end)), self.protection) }
            .expect("no memory for translations; raise vm.max_map_count, or ulimit -d");
    }

    /// Appends a value and returns its index.
    #[inline]
    pub fn push(&mut self, value: T) -> u32 {
        let index = self.length;
        self.set_length(index + 1);
        self[index] = value;
        index as u32
    }

    #[inline]
    pub fn extend(&mut self, values: &[T]) {
        let start = self.length;
        self.set_length(start + values.len());
        self[start..].copy_from_slice(values);
    }

    /// Appends the first `count` values. Copying all of them takes no branch and no call of `memcpy`.
    #[inline(always)]
    pub fn extend_with_first<const N: usize>(&mut self, count: usize, values: &[T; N]) {
        let start = self.length;
        self.set_length(start + N);
        self[start..].copy_from_slice(values);
        self.length = start + count.min(N);
    }

    /// New elements hold whatever the memory does.
    #[inline]
    pub fn set_length(&mut self, length: usize) {
        if length > self.populated {
            self.populate(length);
        }
        self.length = length;
    }

    #[cold]
    fn populate(&mut self, length: usize) {
        if length > self.accessible {
            self.make_accessible(length);
        }
        let ahead = (length.saturating_sub(self.adopted) / POPULATED_SHARE)
            .min(LEAST_STEP / size_of::<T>());
        let address_of = |index: usize| self.address() + (index * size_of::<T>()) as u64;
        let end = pages_of(&(0..address_of(self.accessible.min(length + ahead)))).end;
        let start = address_of(self.populated).next_multiple_of(PAGE);
        // SAFETY: the contents stay as they are. Before Linux 5.14 it fails, and the pages fault.
        let _ = unsafe { sys::advise(&(start..end), MADV_POPULATE_WRITE) };
        self.populated = self.accessible.min((end - self.address()) as usize / size_of::<T>());
    }

    /// Whether it is longer than the snapshot had it.
    pub fn has_grown(&self) -> bool {
        self.length > self.adopted
    }

    pub fn room(&self) -> usize {
        self.capacity - self.length
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `length` never exceeds the part of the memory that is accessible.
        unsafe { core::slice::from_raw_parts(self.start, self.length) }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the memory is ours alone.
        unsafe { core::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

/// A table of any type, as bytes.
pub(crate) trait RawTable {
    /// The addresses of the elements in use.
    fn used(&self) -> Range<u64>;
    /// Takes `bytes` bytes to be in use. False if they would not fit.
    fn set_used(&mut self, bytes: u64) -> bool;
}

impl<T: Copy + FromBytes> RawTable for Table<T> {
    fn used(&self) -> Range<u64> {
        self.address()..self.address() + size_of_val::<[T]>(self) as u64
    }

    fn set_used(&mut self, bytes: u64) -> bool {
        let length = bytes as usize / size_of::<T>();
        let fits = length <= self.capacity;
        if fits {
            // A snapshot is about to be mapped there.
            if length > self.accessible {
                self.make_accessible(length);
            }
            (self.length, self.adopted, self.populated) =
                (length, length, self.populated.max(length));
        }
        fits
    }
}
