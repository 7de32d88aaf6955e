//! Files and descriptors.

use alloc::ffi::CString;
use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general as k;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::{SO_TYPE, SOL_SOCKET};
use pinball_engine::sys::{self, Errno, Result, Sysno};
use pinball_link::Identity;
use pinball_link::transfer::Continuation;

/// The directory argument for a path that is relative to the working directory.
pub const CWD: i32 = k::AT_FDCWD;

/// A descriptor of ours, closed when it is dropped.
pub struct Fd(pub i32);

impl Fd {
    /// Leaves the descriptor open for good.
    pub fn keep(self) -> i32 {
        core::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        sys::close(self.0);
    }
}

/// The `fcntl` commands that we use. Each takes a number, not a pointer.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Fcntl {
    DupFd = k::F_DUPFD,
    GetFd = k::F_GETFD,
    SetFd = k::F_SETFD,
    GetFl = k::F_GETFL,
    SetFl = k::F_SETFL,
    SetOwn = k::F_SETOWN,
    SetSig = k::F_SETSIG,
    SetLease = k::F_SETLEASE,
    GetPipeSize = k::F_GETPIPE_SZ,
}

pub fn fcntl(fd: i32, command: Fcntl, value: u32) -> Result<u32> {
    // SAFETY: none of these commands uses memory.
    unsafe { sys::call(Sysno::fcntl, [fd as u64, command as u64, value.into()]) }
        .map(|result| result as u32)
}

pub fn is_read_only(fd: i32) -> Result<bool> {
    fcntl(fd, Fcntl::GetFl, 0).map(|flags| flags & k::O_ACCMODE == k::O_RDONLY)
}

pub fn set_close_on_exec(fd: i32, closes: bool) {
    // It fails only for a descriptor that is closed already.
    let _ = fcntl(fd, Fcntl::SetFd, closes.into());
}

/// Empty if the bytes hold a zero.
pub fn c_string(bytes: &[u8]) -> CString {
    CString::new(bytes).unwrap_or_default()
}

pub fn open(directory: i32, path: &CStr, flags: u32) -> Result<Fd> {
    let flags = flags | k::O_CLOEXEC | k::O_NOCTTY;
    // SAFETY: the kernel only reads the path.
    unsafe { sys::call(Sysno::openat, [directory as u64, sys::input(path), flags.into()]) }
        .map(|fd| Fd(fd as i32))
}

/// An anonymous file of `size` bytes.
pub fn memory_file(name: &CStr, size: u64) -> Result<Fd> {
    // SAFETY: the kernel only reads the name, and nothing maps the new file.
    unsafe {
        let fd = sys::call(Sysno::memfd_create, [sys::input(name), k::MFD_CLOEXEC.into()])?;
        let file = Fd(fd as i32);
        sys::call(Sysno::ftruncate, [fd, size]).map(|_| file)
    }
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

/// The type, mode, size and identity of a file, without asking a server for the latest of them.
pub fn cached_status(fd: i32) -> Result<k::stat> {
    let flags = k::AT_EMPTY_PATH | k::AT_STATX_DONT_SYNC;
    let wanted = k::STATX_TYPE | k::STATX_MODE | k::STATX_INO | k::STATX_SIZE;
    // SAFETY: both structures are all integers, and the kernel writes just one `statx`.
    let (found, empty) = unsafe {
        let mut found: k::statx = core::mem::zeroed();
        let arguments =
            [fd as u64, sys::input(c""), flags.into(), wanted.into(), sys::output(&mut found)];
        if fd < 0 || sys::call(Sysno::statx, arguments).is_err() {
            return status(fd);
        }
        (found, core::mem::zeroed())
    };
    Ok(k::stat {
        st_dev: device_number(found.stx_dev_major, found.stx_dev_minor),
        st_rdev: device_number(found.stx_rdev_major, found.stx_rdev_minor),
        st_ino: found.stx_ino,
        st_mode: found.stx_mode.into(),
        st_size: found.stx_size as i64,
        ..empty
    })
}

pub const fn device_number(major: u32, minor: u32) -> u64 {
    (minor & 0xff | major << 8 | (minor & !0xff) << 12) as u64
}

pub fn identity(status: &k::stat) -> Identity {
    (status.st_dev, status.st_ino)
}

pub fn is_regular(status: &k::stat) -> bool {
    status.st_mode & k::S_IFMT == k::S_IFREG
}

/// All zeros if it cannot be read.
pub fn file_system_of(fd: i32) -> k::statfs {
    // SAFETY: the structure is all integers, and the kernel writes just that much.
    unsafe {
        let mut status: k::statfs = core::mem::zeroed();
        let _ = sys::call(Sysno::fstatfs, [fd as u64, sys::output(&mut status)]);
        status
    }
}

/// The `ST_` flags of the mount that holds a file.
pub fn mount_flags(fd: i32) -> u64 {
    file_system_of(fd).f_flags as u64
}

/// Makes a file reach the byte at `offset`, which nobody uses. It never cuts the file short.
pub fn extend_to(fd: i32, offset: u64) -> Result<()> {
    sys::write_at(fd, sys::input(&0u8), 1, offset).map(drop)
}

/// Checks `X_OK` or `W_OK` for the effective user, as `execve` and `open` do.
pub fn check_access(directory: i32, path: &CStr, mode: u32) -> Result<()> {
    let arguments = [directory as u64, sys::input(path), mode.into(), k::AT_EACCESS.into()];
    // SAFETY: the kernel only reads the path.
    unsafe {
        match sys::call(Sysno::faccessat2, arguments) {
            // Before Linux 5.8, and in some containers, only the real user can be checked.
            Err(Errno::ENOSYS | Errno::EPERM) => sys::call(Sysno::faccessat, arguments),
            checked => checked,
        }
    }
    .map(drop)
}

pub fn has_attribute(fd: i32, name: &CStr) -> bool {
    // SAFETY: with a size of 0, the kernel only reads the name.
    unsafe { sys::call(Sysno::fgetxattr, [fd as u64, sys::input(name)]) }.is_ok()
}

/// A path that opens the file of a descriptor again. It goes by way of the thread, since
/// `/proc/self/fd` is empty once the main thread has exited.
pub fn link_to(fd: i32) -> CString {
    c_string(format!("/proc/thread-self/fd/{fd}").as_bytes())
}

/// The path that a descriptor was opened by; empty without `/proc`.
pub fn path_of(fd: i32) -> Vec<u8> {
    read_link(CWD, &link_to(fd))
}

/// Empty if the link cannot be read.
pub fn read_link(directory: i32, link: &CStr) -> Vec<u8> {
    let mut path = [0u8; k::PATH_MAX as usize];
    let arguments = [directory as u64, sys::input(link), sys::output(&mut path), path.len() as u64];
    // SAFETY: the kernel writes inside `path`.
    let length = unsafe { sys::call(Sysno::readlinkat, arguments) };
    path[..length.unwrap_or(0) as usize].to_vec()
}

/// The entries that `getdents` has returned, each with its name if it has one. An entry has its
/// length at byte 16 and its name at `name_at`. A malformed one is `None`, and the last.
pub fn entries(
    mut listed: &[u8],
    name_at: usize,
) -> impl Iterator<Item = Option<(&[u8], Option<&CStr>)>> {
    core::iter::from_fn(move || {
        let &[low, high] = listed.get(16..18)? else { return None };
        let split = listed.split_at_checked(u16::from_le_bytes([low, high]).max(24).into());
        listed = split.map_or(&[], |(_, rest)| rest);
        Some(split.map(|(entry, _)| (entry, CStr::from_bytes_until_nul(&entry[name_at..]).ok())))
    })
}

/// Moves a file's position forwards, and returns it.
pub fn advance(fd: i32, by: u64) -> Result {
    // SAFETY: no memory is involved.
    unsafe { sys::call(Sysno::lseek, [fd as u64, by, k::SEEK_CUR.into()]) }
}

/// Sets a file's position.
pub fn seek(fd: i32, to: u64) -> Result {
    // SAFETY: no memory is involved.
    unsafe { sys::call(Sysno::lseek, [fd as u64, to, k::SEEK_SET.into()]) }
}

pub fn close_range(first: u32, last: u32, flags: u32) -> Result<()> {
    // SAFETY: no memory is involved.
    unsafe { sys::call(Sysno::close_range, [first, last, flags].map(u64::from)) }.map(drop)
}

/// Gives the calling thread a table of descriptors that no other task shares.
pub fn unshare_descriptors() -> Result<()> {
    // SAFETY: no memory is involved.
    unsafe { sys::call(Sysno::unshare, [k::CLONE_FILES.into()]) }.map(drop)
}

pub fn is_stream_socket(fd: i32) -> bool {
    let (mut kind, mut size) = (0u32, 4u32);
    let arguments = [
        fd as u64,
        SOL_SOCKET.into(),
        SO_TYPE.into(),
        sys::output(&mut kind),
        sys::output(&mut size),
    ];
    // SAFETY: the kernel writes one integer to each.
    unsafe { sys::call(Sysno::getsockopt, arguments) }.is_ok() && kind == Continuation::STREAM
}

/// The bytes that wait in a pipe.
pub fn unread_bytes(fd: i32) -> Result<u32> {
    let mut count = 0u32;
    // SAFETY: the kernel writes one integer.
    unsafe { sys::call(Sysno::ioctl, [fd as u64, FIONREAD.into(), sys::output(&mut count)]) }?;
    Ok(count)
}

/// Whether one of `events`, a hang-up or an error holds for a descriptor now.
pub fn is_ready(fd: i32, events: u32) -> bool {
    let mut polled = k::pollfd { fd, events: events as i16, revents: 0 };
    // SAFETY: the kernel writes inside `polled`.
    unsafe { sys::call(Sysno::poll, [sys::output(&mut polled), 1, 0]) != Ok(0) }
}
