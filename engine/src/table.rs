//! A growing array at a fixed address. The code cache keeps all its metadata in these, so that they
//! hold no pointer and another process can map them as they are.

use core::ops::{Deref, DerefMut, Range};

use zerocopy::FromBytes;

pub(crate) struct Table<T> {
    start: *mut T,
    length: usize,
    capacity: usize,
}

impl<T: Copy + FromBytes> Table<T> {
    /// # Safety
    /// While the table lives, `memory` must stay mapped and writable, and be used for nothing else.
    /// It must start on a page.
    pub unsafe fn new(memory: Range<u64>) -> Self {
        let capacity = (memory.end - memory.start) as usize / size_of::<T>();
        Self { start: memory.start as *mut T, length: 0, capacity }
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

    /// New elements hold whatever the memory does.
    #[inline]
    pub fn set_length(&mut self, length: usize) {
        assert!(length <= self.capacity, "the cache is flushed before a table fills");
        self.length = length;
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
        // SAFETY: `length` never exceeds the memory promised to `new`.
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
            self.length = length;
        }
        fits
    }
}
