//! The recorder's own system calls, with safe signatures.

use alloc::ffi::CString;
use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::sync::atomic::AtomicU32;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Result, Sysno};
use pinball_link::Identity;

pub const HERE: i32 = k::AT_FDCWD;

/// A descriptor of ours, closed when it is dropped.
pub struct Fd(pub i32);

impl Fd {
    pub fn keep(self) -> i32 {
        core::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        sys::close(self.0);
    }
}

/// A call that has no pointer among its arguments, or only ones that the kernel reads.
pub fn plain<const N: usize>(number: Sysno, arguments: [u64; N]) -> Result {
    // SAFETY: callers pass only calls that leave our memory alone, as the name says.
    unsafe { sys::call(number, arguments) }
}

pub fn text(bytes: &[u8]) -> CString {
    CString::new(bytes).unwrap_or_default()
}

pub fn open(directory: i32, path: &CStr, flags: u32) -> Result<Fd> {
    let flags = flags | k::O_CLOEXEC | k::O_NOCTTY;
    plain(Sysno::openat, [directory as u64, sys::input(path), flags.into()]).map(|fd| Fd(fd as i32))
}

pub fn memory_file(name: &CStr) -> Result<Fd> {
    plain(Sysno::memfd_create, [sys::input(name), k::MFD_CLOEXEC.into()]).map(|fd| Fd(fd as i32))
}

pub fn status_at(directory: i32, path: &CStr, flags: u32) -> Result<k::stat> {
    // SAFETY: the structure is all integers, and the kernel writes just that much.
    unsafe {
        let mut status: k::stat = core::mem::zeroed();
        let arguments =
            [directory as u64, sys::input(path), sys::output(&mut status), flags.into()];
        sys::call(Sysno::newfstatat, arguments).map(|_| status)
    }
}

pub fn status(fd: i32) -> Result<k::stat> {
    if fd < 0 { Err(Errno::EBADF) } else { status_at(fd, c"", k::AT_EMPTY_PATH) }
}

pub fn identity(status: &k::stat) -> Identity {
    (status.st_dev, status.st_ino)
}

pub fn is_regular(status: &k::stat) -> bool {
    status.st_mode & k::S_IFMT == k::S_IFREG
}

/// By way of the thread, since `/proc/self/fd` is empty once the main thread has exited.
pub fn link_to(fd: i32) -> CString {
    text(format!("/proc/thread-self/fd/{fd}").as_bytes())
}

/// The path that a descriptor was opened by; empty without `/proc`.
pub fn path_of(fd: i32) -> Vec<u8> {
    read_link(&link_to(fd))
}

/// Empty if it cannot be read.
pub fn read_link(link: &CStr) -> Vec<u8> {
    let mut path = [0u8; k::PATH_MAX as usize];
    // SAFETY: the kernel writes inside `path`.
    let length = unsafe {
        sys::call(Sysno::readlink, [sys::input(link), sys::output(&mut path), path.len() as u64])
    };
    path[..length.unwrap_or(0) as usize].to_vec()
}

pub fn process_id() -> u32 {
    plain(Sysno::getpid, []).unwrap_or(0) as u32
}

pub fn thread_id() -> u32 {
    plain(Sysno::gettid, []).unwrap_or(0) as u32
}

/// Sleeps while `word` holds `value`, for at most some milliseconds. May wake for no reason.
pub fn wait(word: &AtomicU32, value: u32, milliseconds: Option<u64>) -> Result {
    let timeout = milliseconds.map(|it| [it / 1000, it % 1000 * 1_000_000]);
    let timeout = timeout.as_ref().map_or(0, sys::input);
    plain(Sysno::futex, [sys::input(word), k::FUTEX_WAIT.into(), value.into(), timeout])
}

/// Wakes one thread that waits on an address, in any process.
pub fn wake(address: u64) {
    let _ = plain(Sysno::futex, [address, k::FUTEX_WAKE.into(), 1]);
}

/// The soft and the hard limit.
pub fn limit(resource: u32) -> [u64; 2] {
    let mut limit = [0; 2];
    // SAFETY: the kernel writes two words.
    let _ = unsafe { sys::call(Sysno::getrlimit, [resource.into(), sys::output(&mut limit)]) };
    limit
}

pub fn set_limit(resource: u32, limit: [u64; 2]) -> Result {
    plain(Sysno::setrlimit, [resource.into(), sys::input(&limit)])
}

/// Nanoseconds since 1970.
pub fn now() -> i128 {
    time(k::CLOCK_REALTIME)
}

/// What a clock says, in nanoseconds.
pub fn time(clock: u32) -> i128 {
    let mut time = [0i64; 2];
    // SAFETY: the kernel writes two words.
    let _ = unsafe { sys::call(Sysno::clock_gettime, [clock.into(), sys::output(&mut time)]) };
    i128::from(time[0]) * 1_000_000_000 + i128::from(time[1])
}

/// The bytes of a value that has no padding.
pub fn bytes_of<T: Plain>(value: &T) -> &[u8] {
    // SAFETY: a `Plain` type has no padding.
    unsafe { core::slice::from_raw_parts(core::ptr::from_ref(value).cast(), size_of::<T>()) }
}

/// Types for which any bytes are a value, and which have no padding.
///
/// # Safety
/// That must be so.
pub unsafe trait Plain: Copy {}

// SAFETY: integers, and structures of integers with explicit padding.
unsafe impl Plain for u32 {}
// SAFETY: as above.
unsafe impl Plain for u64 {}
// SAFETY: as above.
unsafe impl Plain for pinball_engine::fault::Action {}
// SAFETY: as above.
unsafe impl Plain for pinball_engine::fault::SignalInfo {}
// SAFETY: as above.
unsafe impl Plain for pinball_engine::fault::UserContext {}
// SAFETY: an array adds no padding.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A value whose bytes `fill` provides.
pub fn filled<T: Plain, E>(
    fill: impl FnOnce(&mut [u8]) -> core::result::Result<(), E>,
) -> core::result::Result<T, E> {
    // SAFETY: any bytes are a `T`.
    unsafe {
        let mut value: T = core::mem::zeroed();
        fill(core::slice::from_raw_parts_mut((&raw mut value).cast(), size_of::<T>()))
            .map(|()| value)
    }
}
