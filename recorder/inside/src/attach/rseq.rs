//! Restartable sequences. The kernel would write their area at any moment, so while we are attached
//! it knows of none. The area keeps one CPU's number, and we abort a sequence that is preempted.

use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::Rseq;

use crate::host::ids;
use crate::state::Task;
use crate::syscalls::reply::{Reply, zero_or_error};
use crate::syscalls::row::Call;

const UNREGISTER: u64 = 1;
/// The least size of an area, and its alignment.
const LEAST_SIZE: u32 = 32;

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

/// A C library that has registered one thread takes a failure in the next for fatal.
pub fn rseq(Task { thread, space }: &mut Task, call: &Call) -> Reply {
    let [area, size, flags, signature, ..] = call.arguments;
    let given = Rseq { area, size: size as u32, signature: signature as u32 };
    let (numbers, registered) = match (thread.rseq, u64::from(flags as u32)) {
        (Some(known), UNREGISTER) if known == given => ([0, u32::MAX], None),
        (Some(known), 0) if known == given => return Err(Errno::EBUSY.into()),
        (None, 0) if given.size >= LEAST_SIZE && area.is_multiple_of(LEAST_SIZE.into()) => {
            ([ids::cpu_number(); 2], Some(given))
        }
        _ => return Err(Errno::EINVAL.into()),
    };
    zero_or_error(space.guest.put(call.address(0), &numbers).map(|()| thread.rseq = registered))
}
