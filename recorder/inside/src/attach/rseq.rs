//! Takes a thread's restartable sequences from the kernel, and gives them back.

use pinball_engine::sys::{self, Sysno};
use pinball_link::Rseq;

use crate::state::rseq::{LEAST_SIZE, UNREGISTER};

/// # Safety
/// The kernel writes to the area, from now on or for the last time.
unsafe fn tell_kernel(rseq: Rseq, flags: u64) -> sys::Result {
    // SAFETY: the caller's promise.
    unsafe { sys::call(Sysno::rseq, [rseq.area, rseq.size.into(), flags, rseq.signature.into()]) }
}

/// # Safety
/// The area must be registered for the calling thread, and not yet be in the log.
pub unsafe fn take_from_kernel(rseq: Rseq) {
    let area = rseq.area as *mut [u8; LEAST_SIZE as usize];
    // SAFETY: the kernel has just written the area, on this thread's way out of its stop.
    unsafe {
        let contents = area.read_volatile();
        let _ = tell_kernel(rseq, UNREGISTER);
        area.write_volatile(contents);
    }
}

/// # Safety
/// The log must have ended.
pub unsafe fn give_to_kernel(rseq: Rseq) {
    // SAFETY: the area is the guest's.
    let _ = unsafe { tell_kernel(rseq, 0) };
}
