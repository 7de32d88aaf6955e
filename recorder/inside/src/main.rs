//! The entry points of the recorder's image. All else is in the library, which the host can test.
#![no_std]
#![no_main]

extern crate alloc;

use pinball_recorder_inside::{report_failure, start_attached, start_program};
use pinball_runtime::entry::create_heap;
use pinball_runtime::start::Start;

#[unsafe(no_mangle)]
fn image_main(start: Start) -> ! {
    // SAFETY: the kernel has just executed the image, so nothing else is in this process.
    unsafe { start_program(start) }
}

/// Keeps the symbol, which only the injector uses.
#[used]
static ATTACH: unsafe extern "C" fn(u64, usize, usize) -> ! = pinball_attach;

/// Where the injector sends thread number `index` of a running process.
///
/// # Safety
/// As for [`start_attached`], except that this makes the heap.
#[unsafe(no_mangle)]
unsafe extern "C" fn pinball_attach(base: u64, length: usize, index: usize) -> ! {
    // SAFETY: the caller's promise. The other threads allocate nothing before the first lets them run.
    unsafe {
        if index == 0 {
            create_heap(base);
        }
        start_attached(base, length, index)
    }
}

#[panic_handler]
fn on_panic(info: &core::panic::PanicInfo) -> ! {
    report_failure(&alloc::format!("{info}"));
    pinball_engine::sys::exit(125)
}
