//! Our own system calls, made without libc, whose `errno` would live in the guest's thread-local
//! storage. A function here is `unsafe` if its arguments can make the kernel write or unmap memory.

use core::arch::asm;
use core::ops::Range;

use linux_raw_sys::general as kernel;
pub use syscalls::{Errno, Sysno};

use crate::layout::{PAGE, page_of};

/// The result of a system call.
pub type Result<T = u64> = core::result::Result<T, Errno>;

/// Makes any system call, and returns `rax` as it is.
///
/// # Safety
/// The call must write only to memory that the caller may write, and must not unmap or replace
/// memory that is still in use.
#[inline]
pub unsafe fn raw(number: u64, arguments: [u64; 6]) -> i64 {
    let result;
    // SAFETY: the caller answers for the call's effects; the clobbers are those of the ABI.
    unsafe {
        asm!("syscall", inlateout("rax") number => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

/// Makes a system call whose remaining arguments are 0.
///
/// # Safety
/// As for [`raw`].
#[inline]
pub unsafe fn call<const N: usize>(number: Sysno, arguments: [u64; N]) -> Result {
    let mut all = [0; 6];
    all[..N].copy_from_slice(&arguments);
    // SAFETY: the caller's promise.
    split(unsafe { raw(number as u64, all) })
}

/// Tells a result from an error number.
#[inline]
pub fn split(raw: i64) -> Result {
    if (-4095..0).contains(&raw) { Err(Errno::new(-raw as i32)) } else { Ok(raw as u64) }
}

/// The inverse of [`split`].
pub fn join(result: Result) -> i64 {
    result.map_or_else(|errno| -i64::from(errno.into_raw()), |value| value as i64)
}

/// A value that the kernel is to read.
pub fn input<T: ?Sized>(value: &T) -> u64 {
    core::ptr::from_ref(value).cast::<u8>() as u64
}

/// A value that the kernel is to write.
pub fn output<T: ?Sized>(value: &mut T) -> u64 {
    core::ptr::from_mut(value).cast::<u8>() as u64
}

/// Readable and writable.
pub const READ_WRITE: u32 = kernel::PROT_READ | kernel::PROT_WRITE;
/// Private zero pages that reserve no swap.
pub const FRESH: u32 = kernel::MAP_PRIVATE | kernel::MAP_ANONYMOUS | kernel::MAP_NORESERVE;

/// Maps `range`, replacing what was there.
///
/// # Safety
/// Nothing of ours may still use the range.
pub unsafe fn map_over(
    range: &Range<u64>,
    protection: u32,
    flags: u32,
    file: Option<(i32, u64)>,
) -> Result {
    let (fd, offset) = file.unwrap_or((-1, 0));
    let (length, flags) = (range.end - range.start, flags | kernel::MAP_FIXED);
    let arguments = [range.start, length, protection.into(), flags.into(), fd as u64, offset];
    // SAFETY: the caller's promise.
    unsafe { call(Sysno::mmap, arguments) }
}

/// # Safety
/// Nothing of ours may still use the range.
pub unsafe fn unmap(range: &Range<u64>) -> Result {
    // SAFETY: the caller's promise.
    unsafe { call(Sysno::munmap, [range.start, range.end - range.start]) }
}

/// # Safety
/// Nothing of ours may rely on a right that is taken away.
pub unsafe fn protect(range: &Range<u64>, protection: u32) -> Result {
    // SAFETY: the caller's promise.
    unsafe { call(Sysno::mprotect, [range.start, range.end - range.start, protection.into()]) }
}

/// # Safety
/// If the advice changes contents, nothing of ours may rely on them.
pub unsafe fn advise(range: &Range<u64>, advice: u32) -> Result {
    // SAFETY: the caller's promise.
    unsafe { call(Sysno::madvise, [range.start, range.end - range.start, advice.into()]) }
}

/// Moves mapped pages over whatever is at `to`. `mremap` takes only one kernel mapping at a time,
/// and we do not know where those end.
///
/// # Safety
/// Nothing of ours may still use either range.
pub unsafe fn move_pages(range: Range<u64>, to: u64) -> Result<()> {
    let length = range.end - range.start;
    let flags = u64::from(kernel::MREMAP_MAYMOVE | kernel::MREMAP_FIXED);
    // SAFETY: the caller's promise.
    unsafe {
        match call(Sysno::mremap, [range.start, length, length, flags, to]) {
            Err(Errno::EFAULT) if length > PAGE => {
                let half = page_of(length / 2);
                move_pages(range.start..range.start + half, to)?;
                move_pages(range.start + half..range.end, to + half)
            }
            result => result.map(drop),
        }
    }
}

/// Closes a descriptor. An error leaves nothing to do.
pub fn close(fd: i32) {
    // SAFETY: no memory is involved.
    let _ = unsafe { call(Sysno::close, [fd as u64]) };
}

/// Writes all of `bytes`.
pub fn write_all(fd: i32, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        // SAFETY: the kernel only reads.
        match unsafe { call(Sysno::write, [fd as u64, input(bytes), bytes.len() as u64]) } {
            Ok(written) => bytes = &bytes[written as usize..],
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// Reads at an offset, and returns how many bytes came.
pub fn read_at(fd: i32, buffer: &mut [u8], offset: u64) -> Result<usize> {
    let arguments = [fd as u64, output(buffer), buffer.len() as u64, offset];
    // SAFETY: the kernel writes inside `buffer`.
    unsafe { call(Sysno::pread64, arguments) }.map(|got| got as usize)
}

/// Writes from any address to an offset, and returns how many bytes went. It stops at a fault.
pub fn write_at(fd: i32, source: u64, length: u64, offset: u64) -> Result<u64> {
    // SAFETY: the kernel only reads our memory.
    unsafe { call(Sysno::pwrite64, [fd as u64, source, length, offset]) }
}

/// Ends the process.
pub fn exit(status: u8) -> ! {
    loop {
        // SAFETY: it does not return.
        let _ = unsafe { call(Sysno::exit_group, [status.into()]) };
    }
}

/// The time stamp counter, which ticks two to four times in a nanosecond.
#[inline]
pub fn cycles() -> u64 {
    // SAFETY: `rdtsc` has no effect.
    unsafe { core::arch::x86_64::_rdtsc() }
}
