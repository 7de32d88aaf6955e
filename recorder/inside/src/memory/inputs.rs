//! Shows the kernel the guest's memory that it is to read, although some of that is hidden.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::READ;
use pinball_engine::sys;
use pinball_guest::{GuestAddr, GuestRange, PAGE};

use super::alias::Reservation;
use super::buffers::{Vector, read_vectors};
use super::guest::Guest;

/// The bytes that are copied for one call. Beyond them, the kernel finds a fault.
const MOST_COPIED: usize = 256 << 20;

pub struct Inputs<'a> {
    pub guest: &'a mut Guest,
    /// Copies that must live until the call ends.
    pub copies: &'a mut Vec<Vec<u8>>,
    pub pages: &'a mut Vec<Reservation>,
}

impl Inputs<'_> {
    /// Where the kernel finds all of `range`.
    #[inline]
    pub fn pointer_to(&mut self, range: Range<GuestAddr>) -> u64 {
        let pointer = self.guest.for_kernel(range.clone());
        if pointer == range.start.0 && !self.guest.map.is_scattered(&range) {
            return pointer;
        }
        let readable = range.start..self.guest.extent(&range, READ).end;
        match readable.end < range.end {
            // Without a copy, the kernel finds a fault at once.
            true => self.copy_up_to_fault(readable).unwrap_or(0),
            false => self.copy_if_scattered(range).unwrap_or(pointer),
        }
    }

    /// An alias can be read where the guest's memory cannot, so a buffer that runs into a fault is
    /// copied to just before one of ours.
    #[cold]
    fn copy_up_to_fault(&mut self, readable: Range<GuestAddr>) -> Option<u64> {
        if readable.is_empty() {
            return None;
        }
        let length = readable.pages().length();
        let mut pages = self.guest.pool.reserve(length + PAGE).ok()?;
        pages.map(length, sys::READ_WRITE, sys::FRESH, None).ok()?;
        let start = pages.range().start + readable.start.page_offset();
        // SAFETY: that much has just been mapped there, and nothing else points to it.
        let copy = unsafe {
            core::slice::from_raw_parts_mut(start as *mut u8, readable.length() as usize)
        };
        self.guest.read(readable.start, copy).ok()?;
        self.pages.push(pages);
        Some(start)
    }

    /// An alias has other neighbours than the guest's mapping, so what runs over its edge is copied.
    #[inline]
    pub fn copy_if_scattered(&mut self, range: Range<GuestAddr>) -> Option<u64> {
        if !self.guest.map.is_scattered(&range) || !self.guest.can_use(&range, READ) {
            return None;
        }
        let length = range.length() as usize;
        if self.copies.iter().map(Vec::len).sum::<usize>() + length > MOST_COPIED {
            return Some(0);
        }
        let mut copy = alloc::vec![0u8; length];
        self.guest.read(range.start, &mut copy).ok()?;
        Some(sys::input(&**self.copies.push_mut(copy)))
    }

    /// An array of `iovec`, as the kernel must get it.
    pub fn gather(&mut self, address: GuestAddr, count: u64) -> sys::Result<Vec<[u64; 2]>> {
        let vectors = read_vectors(self.guest, address, count)?;
        Ok(vectors
            .iter()
            .map(|it| [self.pointer_to(it.start.span(it.length)), it.length])
            .collect())
    }
}

/// As much as can be read from the start of some vectors, up to `most` bytes.
pub fn read_gathered(guest: &mut Guest, vectors: &[Vector], most: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &Vector { start, length } in vectors {
        let (done, wanted) = (bytes.len(), start.span(length.min(most - bytes.len() as u64)));
        bytes.resize(done + (guest.extent(&wanted, READ).end - start) as usize, 0);
        if guest.read(start, &mut bytes[done..]).is_err() {
            bytes.truncate(done);
        }
        if ((bytes.len() - done) as u64) < length {
            break;
        }
    }
    bytes
}

/// The non-empty parts of `vectors` that hold `length` bytes from `skipped` on.
pub fn slice(vectors: &[Vector], mut skipped: u64, mut length: u64) -> Vec<Vector> {
    let cut = |vector: &Vector| {
        let passed = vector.length.min(skipped);
        let taken = (vector.length - passed).min(length);
        (skipped, length) = (skipped - passed, length - taken);
        Vector { start: vector.start.wrapping_add(passed), length: taken }
    };
    vectors.iter().map(cut).filter(|it| it.length != 0).collect()
}
