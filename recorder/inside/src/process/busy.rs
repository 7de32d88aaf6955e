//! `ETXTBSY`: nobody may write to a program that runs, or run one that is open for writing.
//!
//! The kernel takes our image for the program, so it enforces neither. Each recorded process
//! therefore holds a read lock on one byte of the control file, which stands for its program. The
//! kernel releases that lock however the process ends.

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::ObjectId;
use pinball_link::RUNNING_PROGRAMS;
use pinball_link::files::lock_bytes;
use zerocopy::IntoBytes;

use crate::host::files::{self, Fcntl, fcntl};
use crate::host::hidden;

fn byte_for(status: &k::stat) -> u64 {
    let hash = ObjectId::of([status.st_dev, status.st_ino].as_bytes()).0 as u64;
    RUNNING_PROGRAMS.start + hash % (RUNNING_PROGRAMS.end - RUNNING_PROGRAMS.start)
}

/// Says that this process runs the program at `fd`, and no other. Children do not inherit that.
pub fn mark_running(fd: i32) {
    let Ok(byte) = files::status(fd).map(|status| byte_for(&status)) else { return };
    // Without the lock, a write succeeds where it should fail. The guest has its own copy.
    let _ = lock_bytes(hidden::control(), k::F_SETLK, k::F_UNLCK, &RUNNING_PROGRAMS)
        .and_then(|_| lock_bytes(hidden::control(), k::F_SETLK, k::F_RDLCK, &(byte..byte + 1)));
}

/// Whether a recorded process runs this file.
pub fn is_running(status: &k::stat) -> bool {
    files::is_regular(status) && status.st_mode & 0o111 != 0 && {
        // This form of the question also finds the locks of our own process.
        let byte = byte_for(status);
        lock_bytes(hidden::control(), k::F_OFD_GETLK, k::F_WRLCK, &(byte..byte + 1))
            .is_ok_and(|held| held != k::F_UNLCK)
    }
}

/// Whether anyone has the program at `fd` open for writing.
pub fn is_open_for_writing(fd: i32) -> bool {
    // Since Linux 6.8, `execve` opens the file before it finds that its arguments cannot be read.
    let doomed = [fd as u64, sys::input(c""), u64::MAX, 0, k::AT_EMPTY_PATH.into()];
    // SAFETY: with that list of arguments, the call always fails.
    if unsafe { sys::call(Sysno::execveat, doomed) } == Err(Errno::ETXTBSY) {
        return true;
    }
    // Older kernels tell the file's owner, by refusing a lease. Should a writer come just now, the
    // kernel sends a signal, so we choose one that does no harm.
    let leased = fcntl(fd, Fcntl::SetSig, k::SIGWINCH)
        .and_then(|_| fcntl(fd, Fcntl::SetLease, k::F_RDLCK))
        .and_then(|_| fcntl(fd, Fcntl::SetLease, k::F_UNLCK));
    // A network file system refuses a lease for reasons of its own.
    leased == Err(Errno::EAGAIN) && files::status(fd).is_ok_and(|it| it.st_dev >> 8 & 0xfff != 0)
}
