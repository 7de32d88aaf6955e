//! Questions about files that both the image and the supervisor ask the kernel.

use core::ops::Range;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};

/// The kernel writes a dirty page back within about 35 seconds, unless it has been told otherwise.
const DIRTY_SECONDS: u64 = 120;

/// Locks, unlocks or asks about a range of bytes, with a command of `fcntl` that takes a `flock`.
/// Returns the kind of lock that the kernel leaves in that.
pub fn lock_bytes(fd: i32, command: u32, kind: u32, bytes: &Range<u64>) -> sys::Result<u32> {
    let (l_start, l_len) = (bytes.start as i64, (bytes.end - bytes.start) as i64);
    let mut lock = k::flock { l_type: kind as i16, l_whence: 0, l_start, l_len, l_pid: 0 };
    loop {
        // SAFETY: no command writes more through its argument than a `flock`.
        match unsafe {
            sys::call(Sysno::fcntl, [fd as u64, command.into(), sys::output(&mut lock)])
        } {
            Err(Errno::EINTR) => {}
            result => return result.map(|_| lock.l_type as u32),
        }
    }
}

/// Whether a store through someone's mapping could change a file, and leave its time stamps as they
/// are. Only the first store to a clean page sets them. `changed` is the file's change time.
pub fn may_have_dirty_pages(fd: i32, changed: u64) -> bool {
    let (mut system, mut pages, mut now) = ([0u64; 15], [0u64; 5], [0u64; 2]);
    // SAFETY: the kernel writes a `statfs`, a `cachestat` and a `timespec`, of these sizes.
    unsafe {
        let _ = sys::call(Sysno::fstatfs, [fd as u64, sys::output(&mut system)]);
        let is_counted = match system[0] as u32 {
            // Pages that live only in memory are never cleaned.
            k::TMPFS_MAGIC | k::RAMFS_MAGIC | k::HUGETLBFS_MAGIC => return true,
            // An overlay's pages belong to the file below it.
            k::OVERLAYFS_SUPER_MAGIC => false,
            // This needs Linux 6.5, and the right to write to the file.
            _ => sys::call(
                Sysno::cachestat,
                [fd as u64, sys::input(&[0u64; 2]), sys::output(&mut pages)],
            )
            .is_ok(),
        };
        if is_counted {
            return pages[1] != 0;
        }
        let _ = sys::call(Sysno::clock_gettime, [k::CLOCK_REALTIME.into(), sys::output(&mut now)]);
    }
    now[0].abs_diff(changed) < DIRTY_SECONDS
}
