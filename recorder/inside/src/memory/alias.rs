//! The part of the address space that holds our own mappings: aliases and large scratch buffers.
//!
//! Its addresses are plain `u64`s, never [`GuestAddr`]s, and the guest is never given one.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ops::Range;

use pinball_engine::memory::{READ, copy_or_fault};
use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, GuestRange, PAGE, overlap};
use rangemap::RangeSet;

pub const HUGE_PAGE: u64 = 2 << 20;
const LEAST_GROWTH: u64 = 64 << 30;

/// The distance from a guest's mapping to our real mapping of the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alias(u64);

impl Alias {
    pub fn between(guest: GuestAddr, real: u64) -> Self {
        Self(real.wrapping_sub(guest.0))
    }

    #[inline]
    pub fn of(self, address: GuestAddr) -> u64 {
        address.0.wrapping_add(self.0)
    }

    pub fn distance(self) -> u64 {
        self.0
    }

    pub fn of_range(self, range: &Range<GuestAddr>) -> Range<u64> {
        self.of(range.start)..self.of(range.end)
    }

    /// The same alias, for a guest's mapping that has moved `by` bytes.
    pub fn moved(self, by: u64) -> Self {
        Self(self.0.wrapping_sub(by))
    }

    /// As much of `range` as can be read: a file may end before its mapping does.
    pub fn read(self, range: &Range<GuestAddr>) -> Vec<u8> {
        let mut bytes = alloc::vec![0; range.length() as usize];
        let copied = read_into(self.of(range.start), &mut bytes);
        bytes.truncate(copied);
        bytes
    }

    /// The first address of `range` that lies past the end of the file, if any does.
    pub fn end_of_file(self, range: &Range<GuestAddr>) -> Option<GuestAddr> {
        let is_missing = |address: &GuestAddr| read_into(self.of(*address), &mut [0]) == 0;
        let pages = || range.pages().steps(PAGE).map(|page| page.max(range.start));
        is_missing(&(range.end - 1)).then(|| pages().find(is_missing))?
    }

    /// Returns whether all of the bytes were written.
    ///
    /// # Safety
    /// This must be the alias of the mapping that holds those addresses.
    pub unsafe fn write(self, address: GuestAddr, bytes: &[u8]) -> bool {
        // SAFETY: by the caller's promise, the destination stands for the guest's memory.
        unsafe { copy_or_fault(self.of(address), sys::input(bytes), bytes.len()) }.is_ok()
    }

    /// Gives a part of the alias the guest's rights, and the right to read. We never run it, but the
    /// kernel refuses that right for a file on a `noexec` mount.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn protect(self, range: &Range<GuestAddr>, guests: u8) -> sys::Result<()> {
        // SAFETY: the caller's promise, and our own accesses to an alias expect faults.
        unsafe { sys::protect(&self.of_range(range), protection_for(guests)) }.map(drop)
    }
}

pub fn protection_for(guests: u8) -> u32 {
    (guests | READ).into()
}

/// Copies from any address, and returns how many bytes came before a fault.
pub fn read_into(address: u64, buffer: &mut [u8]) -> usize {
    // SAFETY: the buffer is ours to write.
    unsafe { copy_or_fault(sys::output(buffer), address, buffer.len()) }
        .err()
        .unwrap_or(buffer.len())
}

/// Large pages need this alignment, and the kernel gives it too.
pub fn alignment_for(length: u64) -> u64 {
    if length.is_multiple_of(HUGE_PAGE) { HUGE_PAGE } else { PAGE }
}

/// The highest place for `length` bytes among the `free` addresses of a zone.
pub fn find_room(free: &RangeSet<u64>, zone: &Range<u64>, length: u64, align: u64) -> Option<u64> {
    free.overlapping(zone).rev().find_map(|hole| {
        let hole = overlap(hole, zone);
        Some(hole.end.checked_sub(length)? & !(align - 1)).filter(|&start| start >= hole.start)
    })
}

/// Where a pool can get more addresses.
pub trait SpareAddresses {
    /// Gives up some free ones for good.
    fn set_aside(&mut self, length: u64) -> Option<Range<u64>>;
}

/// The addresses of that part which are free.
#[derive(Clone)]
pub struct Pool {
    free: Rc<RefCell<RangeSet<u64>>>,
    /// The addresses that it began with.
    pub first_room: Range<u64>,
}

impl Pool {
    /// # Safety
    /// `room` must be unmapped, and this pool's alone.
    pub unsafe fn new(room: Range<u64>) -> Self {
        Self { free: Rc::new(RefCell::new([room.clone()].into_iter().collect())), first_room: room }
    }

    pub fn reserve(&self, length: u64) -> sys::Result<Reservation> {
        let mut free = self.free.borrow_mut();
        let found = find_room(&free, &(0..u64::MAX), length, alignment_for(length));
        let range = found.map(|start| start..start + length).ok_or(Errno::ENOMEM)?;
        free.remove(range.clone());
        Ok(Reservation { range, pool: self.clone() })
    }

    /// The same for a mapping of the guest's, which can have any size.
    pub fn reserve_or_grow(
        &self,
        spare: &mut impl SpareAddresses,
        length: u64,
    ) -> sys::Result<Reservation> {
        self.reserve(length).or_else(|errno| {
            let room = spare.set_aside(length.next_multiple_of(LEAST_GROWTH)).ok_or(errno)?;
            self.free.borrow_mut().insert(room);
            self.reserve(length)
        })
    }

    /// Unmaps a range, and makes it free again.
    ///
    /// # Safety
    /// The range must have been reserved here, and nothing may use it again.
    pub unsafe fn release(&self, range: Range<u64>) {
        // SAFETY: the caller's promise. If the kernel cannot split a mapping, the next one replaces it.
        let _ = unsafe { sys::unmap(&range) };
        self.free.borrow_mut().insert(range);
    }
}

/// Addresses from a [`Pool`]. Whatever is mapped there is unmapped when this is dropped.
pub struct Reservation {
    range: Range<u64>,
    pool: Pool,
}

impl Reservation {
    pub fn range(&self) -> &Range<u64> {
        &self.range
    }

    /// Maps its first `length` bytes, with the arguments of `mmap`.
    pub fn map(
        &mut self,
        length: u64,
        protection: u32,
        flags: u32,
        file: Option<(i32, u64)>,
    ) -> sys::Result<()> {
        let start = self.range.start..self.range.end.min(self.range.start + length);
        // SAFETY: the range is ours, and nothing borrows from it.
        unsafe { sys::map_over(&start, protection, flags, file) }.map(drop)
    }

    /// Keeps it as the alias of the guest's mapping at `start`, until [`Pool::release`].
    pub fn into_alias(mut self, start: GuestAddr) -> Alias {
        Alias::between(start, core::mem::take(&mut self.range).start)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.range.is_empty() {
            // SAFETY: the range was reserved there, and its owner is going.
            unsafe { self.pool.release(self.range.clone()) };
        }
    }
}
