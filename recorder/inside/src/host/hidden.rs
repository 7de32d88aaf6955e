//! The few descriptors of ours that share a table with the guest's.
//!
//! They move when the guest wants their numbers, and each table of descriptors has its own. The
//! statics always hold those of the thread whose turn it is, so that even a panic can be reported.

use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::RLIMIT_NOFILE;
use pinball_engine::sys::Result;
use pinball_link::{Descriptors, places};

use super::files::{Fcntl, Fd, fcntl};
use super::limits::{self, RaisedLimits};

static SOCKET: AtomicI32 = AtomicI32::new(-1);
static CONTROL: AtomicI32 = AtomicI32::new(-1);

pub fn make_current(descriptors: &Descriptors) {
    SOCKET.store(descriptors.socket, Relaxed);
    CONTROL.store(descriptors.control, Relaxed);
}

/// The socket to the supervisor.
pub fn socket() -> i32 {
    SOCKET.load(Relaxed)
}

/// The file that all processes of the recording share.
pub fn control() -> i32 {
    CONTROL.load(Relaxed)
}

/// A copy of a descriptor that survives `execve`, at a number that the guest is unlikely to want.
pub fn duplicate(fd: i32) -> Result<Fd> {
    let _raised = RaisedLimits::new();
    let [high, any] = places::hidden_descriptors(limits::get(RLIMIT_NOFILE)[0]);
    let copy = |least: u64| fcntl(fd, Fcntl::DupFd, least as u32);
    copy(high).or_else(|_| copy(any)).map(|copy| Fd(copy as i32))
}

/// Whether one more descriptor can be opened, if need be past the guest's soft limit.
pub fn has_room() -> bool {
    let copy = fcntl(socket(), Fcntl::DupFd, 0).map(|copy| Fd(copy as i32));
    copy.is_ok() || duplicate(socket()).is_ok()
}
