//! The signal that has a recorded process look at what other recorded processes ask of it. The guest
//! never sees it.

use linux_raw_sys::general::SI_QUEUE;
use pinball_engine::fault::SignalInfo;
use pinball_engine::sys::{self, Sysno};

use super::detach_signal::SIGNAL;
use super::signals::{bare_info, bit};

/// The value that tells it from a signal of the guest's.
const MARK: u64 = u64::from_le_bytes(*b"pb-bell\x01");

pub fn matches(info: &SignalInfo) -> bool {
    info.signal == SIGNAL && info.code == SI_QUEUE && info.fields[1] == MARK
}

/// Takes our signal out of a set that a call is to block or wait for. `None` if it is not in there.
pub fn leave_out_of(set: u64) -> Option<u64> {
    (set & bit(SIGNAL) != 0).then_some(set & !bit(SIGNAL))
}

/// Rings a process, or one of its threads. It must be recorded, since any other would be killed.
pub fn ring(pid: u32, tid: Option<u32>) {
    let mut info = bare_info(SIGNAL, SI_QUEUE);
    info.fields[1] = MARK;
    let (pid, signal, info) = (u64::from(pid), u64::from(SIGNAL), sys::input(&info));
    // SAFETY: the kernel only reads. A caller that gets no answer finds out why.
    let _ = unsafe {
        match tid {
            Some(tid) => sys::call(Sysno::rt_tgsigqueueinfo, [pid, tid.into(), signal, info]),
            None => sys::call(Sysno::rt_sigqueueinfo, [pid, signal, info]),
        }
    };
}
