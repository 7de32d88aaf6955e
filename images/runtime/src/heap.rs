//! The heap. It has no lock: only the thread whose turn it is allocates, and no signal handler does.

use core::alloc::{GlobalAlloc, Layout};
use core::ops::Range;

use linux_raw_sys::general::MADV_POPULATE_WRITE;
use pinball_engine::sys;
use talc::TalcCell;
use talc::source::Manual;

/// Address space, not memory: pages count once they are used.
const SIZE: u64 = 1 << 30;
/// The decoder's tables alone take this much. Populating it costs half as much as its faults.
const SURELY_USED: u64 = 512 << 10;

struct Heap(TalcCell<Manual>);

// SAFETY: see the module's comment.
unsafe impl Sync for Heap {}

#[global_allocator]
static HEAP: Heap = Heap(TalcCell::new(Manual));

// SAFETY: every call goes to an allocator, with the caller's own promises.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { self.0.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { self.0.realloc(block, layout, size) }
    }
}

/// # Safety
/// `room` must be free, and this must be called once.
pub unsafe fn create(room: Range<u64>) -> sys::Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        sys::map_over(&(room.start..room.start + SIZE), sys::READ_WRITE, sys::FRESH, None)?;
        // Before Linux 5.14 it fails, and the pages fault.
        let _ = sys::advise(&(room.start..room.start + SURELY_USED), MADV_POPULATE_WRITE);
        HEAP.0.claim(room.start as *mut u8, SIZE as usize).map(drop).ok_or(sys::Errno::ENOMEM)
    }
}
