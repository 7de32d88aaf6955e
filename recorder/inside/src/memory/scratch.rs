//! Memory of ours that the kernel writes in place of a buffer of the guest's.
//!
//! The kernel must not be able to tell the difference. Scratch is aligned as the guest's buffer is,
//! as far as `O_DIRECT` cares, and it stops being writable, and then readable, at the same bytes.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::PROT_READ;
use pinball_engine::sys;
use pinball_guest::{GuestAddr, PAGE};

use super::alias::{Pool, Reservation};

/// Larger scratch is mapped for each call, so that its pages are given back.
const LARGEST_ON_HEAP: u64 = 64 << 20;
/// So is all that comes on top of this much, since many calls can be in progress.
const MOST_ON_HEAP: u64 = 256 << 20;
static ON_HEAP: AtomicU64 = AtomicU64::new(0);
/// The least alignment and size that `O_DIRECT` takes.
pub const SECTOR: u64 = 512;

enum Storage {
    Heap(Vec<u8>),
    Mapped(Reservation),
}

pub struct Scratch {
    storage: Storage,
    start: *mut u8,
    length: usize,
}

impl Scratch {
    /// Scratch of `length` bytes for the buffer at `like`. If it `has_edge`, the guest's buffer goes
    /// on into memory that it may not use, and so this ends at a page that is not mapped.
    pub fn new(pool: &Pool, like: GuestAddr, length: u64, has_edge: bool) -> sys::Result<Self> {
        let (storage, start) =
            if has_edge || length > LARGEST_ON_HEAP || ON_HEAP.load(Relaxed) > MOST_ON_HEAP {
                let pages = (like.page_offset() + length).next_multiple_of(PAGE);
                let mut room = pool.reserve(pages + PAGE)?;
                room.map(pages, sys::READ_WRITE, sys::FRESH, None)?;
                let start = room.range().start + like.page_offset();
                (Storage::Mapped(room), start)
            } else {
                // A buffer that is not aligned must not become so by chance.
                let period = if length >= SECTOR { PAGE } else { 8 };
                let mut bytes = Vec::<u8>::with_capacity((length + period) as usize);
                ON_HEAP.fetch_add(bytes.capacity() as u64, Relaxed);
                let first = bytes.as_mut_ptr() as u64;
                (Storage::Heap(bytes), first + like.0.wrapping_sub(first) % period)
            };
        Ok(Self { storage, start: start as *mut u8, length: length as usize })
    }

    /// The address for the kernel.
    pub fn pointer(&self) -> u64 {
        self.start as u64
    }

    /// Gives it its first contents, of which only the first `writable` bytes may be changed.
    pub fn fill(&mut self, bytes: &[u8], writable: u64) {
        let length = bytes.len().min(self.length);
        // SAFETY: that much lies inside our storage, which nothing else points to.
        unsafe { self.start.copy_from_nonoverlapping(bytes.as_ptr(), length) };
        if let (Storage::Mapped(room), true) = (&self.storage, writable < length as u64) {
            let rest = (self.pointer() + writable) / PAGE * PAGE..room.range().end - PAGE;
            // SAFETY: the pages are ours, and from now on we only read them.
            let _ = unsafe { sys::protect(&rest, PROT_READ) };
        }
    }

    /// # Safety
    /// The first `length` bytes must have been filled, by us or by the kernel.
    pub unsafe fn written(&self, length: u64) -> &[u8] {
        // SAFETY: they lie inside our storage, and the caller's promise.
        unsafe { core::slice::from_raw_parts(self.start, self.length.min(length as usize)) }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Storage::Heap(bytes) = &self.storage {
            ON_HEAP.fetch_sub(bytes.capacity() as u64, Relaxed);
        }
    }
}
