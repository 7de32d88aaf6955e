//! Restartable sequences. The kernel would write their area at any moment, so during a visit it
//! knows of none. The area keeps a CPU's number, and we abort a sequence that is preempted.

use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{Assignment, Kind};
use pinball_guest::registers::RIP;
use pinball_link::Rseq;

use crate::calls::{Call, Outcome, Reply};
use crate::table::denied::ASYNCHRONOUS;
use crate::task::Task;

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

impl Task {
    /// Must come before another thread or a signal's handler runs.
    #[inline]
    pub fn abort_sequence(&mut self) {
        let Some(rseq) = self.rseq else { return };
        let rip = self.registers().rip;
        let value = rseq.after_preemption(rip, |address| self.glance(address));
        if value != rip {
            self.recorder.log(Kind::Register(Assignment { register: RIP as u8, value }));
            self.registers().rip = value;
        }
    }
}

/// A C library that has registered one thread takes a failure in the next for fatal.
pub fn rseq(task: &mut Task, call: &Call) -> Reply {
    if !task.recorder.is_visiting() {
        return task.deny("rseq", Errno::ENOSYS, ASYNCHRONOUS);
    }
    let [area, size, flags, signature, ..] = call.arguments;
    let given = Rseq { area, size: size as u32, signature: signature as u32 };
    let mut cpu = 0u32;
    // SAFETY: the kernel writes one number.
    unsafe { sys::call(Sysno::getcpu, [sys::output(&mut cpu)]) }?;
    let (numbers, registered) = match (task.rseq, u64::from(flags as u32)) {
        (Some(known), UNREGISTER) if known == given => ([0, u32::MAX], None),
        (Some(known), 0) if known == given => return Err(Errno::EBUSY),
        (None, 0) if given.size >= LEAST_SIZE && area.is_multiple_of(LEAST_SIZE.into()) => {
            ([cpu, cpu], Some(given))
        }
        _ => return Err(Errno::EINVAL),
    };
    task.recorder.put(area, &numbers)?;
    task.rseq = registered;
    Ok(Outcome::ZERO)
}
