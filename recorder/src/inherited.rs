//! Which of stdin, stdout and stderr were closed when this process started.
//!
//! Rust's runtime opens `/dev/null` in place of each before `main`. The recorded program must find
//! them closed, as it would natively, so they are looked at before that.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// A bit for each descriptor.
static CLOSED: AtomicU8 = AtomicU8::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_closed;

extern "C" fn note_closed() {
    // SAFETY: the call only asks.
    let closed = (0..3).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == -1);
    CLOSED.store(closed.map(|fd| 1 << fd).sum(), Relaxed);
}

/// Those that were closed, and still lead to the runtime's `/dev/null`.
pub fn closed_standard_descriptors() -> Vec<i32> {
    let is_null = |fd: &i32| {
        std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|it| it == *"/dev/null")
    };
    (0..3).filter(|fd| CLOSED.load(Relaxed) >> fd & 1 != 0).filter(is_null).collect()
}
