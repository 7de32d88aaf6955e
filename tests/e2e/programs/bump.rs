// A Rust program whose allocator never calls malloc. It loses 5,000 bytes.
use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering};

struct Bump(AtomicUsize);
static mut ARENA: [u128; 1 << 16] = [0; 1 << 16];

unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let at = self.0.fetch_add(layout.size().div_ceil(16) + 1, Ordering::Relaxed);
        unsafe { (&raw mut ARENA).cast::<u128>().add(at).cast() }
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

#[global_allocator]
static ALLOCATOR: Bump = Bump(AtomicUsize::new(0));

fn main() {
    let mut grown = Vec::<u8>::with_capacity(100);
    grown.reserve_exact(9000);
    std::mem::forget(vec![0_u8; 5000]);
}
