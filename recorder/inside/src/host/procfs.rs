//! What we ask the real `/proc`.

use alloc::format;
use alloc::vec::Vec;
use core::fmt::Display;
use core::ops::Range;

use linux_raw_sys::general::{O_RDONLY, stat};
use pinball_engine::pagemap::written_pages;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::{GuestAddr, GuestRange, PAGE};

use super::files::{self, CWD, Fd};
use super::limits::RaisedLimits;

/// An entry of some process's folder.
pub struct Entry {
    /// The process or thread, as that `/proc` numbers it.
    pub id: u32,
    pub name: Vec<u8>,
}

fn number(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// The entry that a descriptor is open for, if it is for one.
pub fn entry_of(fd: i32) -> Option<Entry> {
    let path = files::path_of(fd);
    let parts: Vec<_> = path.strip_prefix(b"/proc/")?.split(|&byte| byte == b'/').collect();
    let ([id, name] | [_, b"task", id, name]) = parts[..] else { return None };
    Some(Entry { id: number(id)?, name: name.to_vec() })
}

/// This process, as `/proc` numbers it. In a new namespace, that may still be as the old one does.
pub fn own_number() -> Option<u32> {
    number(&files::read_link(CWD, c"/proc/self"))
}

/// The status of what an entry of a process's or thread's folder leads to.
pub fn status_of(id: impl Display, entry: &str) -> sys::Result<stat> {
    files::status_at(CWD, &files::c_string(format!("/proc/{id}/{entry}").as_bytes()), 0)
}

/// The letter for a thread's state.
pub fn state_of(tid: u32) -> Option<u8> {
    let (path, mut text) = (files::c_string(format!("/proc/{tid}/stat").as_bytes()), [0; 128]);
    let opened = files::open(CWD, &path, O_RDONLY);
    let length = opened.and_then(|file| sys::read_at(file.0, &mut text, 0)).ok()?;
    text[..length].iter().rposition(|&byte| byte == b')').and_then(|end| text.get(end + 2)).copied()
}

/// Whether a thread exists, and is neither dead nor stopped.
pub fn can_run(tid: u32) -> bool {
    matches!(state_of(tid), Some(b'R' | b'S' | b'D'))
}

/// Whether a thread has ended, even if nobody has waited for it yet.
pub fn has_ended(tid: u32) -> bool {
    match state_of(tid) {
        Some(state) => matches!(state, b'Z' | b'X'),
        // SAFETY: signal 0 has no effect.
        None => (unsafe { sys::call(Sysno::tkill, [tid.into()]) }) == Err(Errno::ESRCH),
    }
}

/// Whether the kernel hands core files to a program, which it does whatever the limit on their size.
pub fn pipes_core_files() -> bool {
    let (opened, mut first) = (files::open(CWD, c"/proc/sys/kernel/core_pattern", O_RDONLY), [0]);
    opened.and_then(|file| sys::read_at(file.0, &mut first, 0)).is_ok() && b"|@".contains(&first[0])
}

/// The kernel's list of this process's pages. A process that is not dumpable may not read it.
pub struct Pagemap(sys::Result<Fd>);

/// `PAGEMAP_SCAN`, from Linux 6.7 on, and the kinds of page that it knows.
const SCAN: u64 = 0xc060_6610;
const FILE: u64 = 1 << 2;
const PRESENT: u64 = 1 << 3;
const SWAPPED: u64 = 1 << 4;

impl Pagemap {
    pub fn open() -> Self {
        let _raised = RaisedLimits::new();
        Self(files::open(CWD, c"/proc/thread-self/pagemap", O_RDONLY))
    }

    /// Otherwise [`Self::written`] also gives pages that have not been written.
    pub fn is_exact(&self) -> bool {
        self.0.is_ok()
    }

    /// Of so many mapped bytes, how many [`Self::written`] looks at although they were never used.
    pub fn bytes_to_walk(&self, mapped: u64) -> u64 {
        if self.scan(&(0..PAGE)).is_ok() { 0 } else { mapped }
    }

    /// The private pages of `range` that have been written.
    pub fn written(&self, range: Range<GuestAddr>) -> Vec<Range<GuestAddr>> {
        let read = |buffer: &mut [u8], offset| {
            let got = sys::read_at(self.fd()?, buffer, offset)?;
            if got == buffer.len() { Ok(()) } else { Err(Errno::EIO) }
        };
        let raw = range.raw();
        match self.scan(&raw).or_else(|_| written_pages(&raw, read)).or_else(|_| resident(&raw)) {
            Ok(runs) => runs.iter().map(GuestAddr::range).collect(),
            Err(_) => [range].into(),
        }
    }

    fn fd(&self) -> sys::Result<i32> {
        self.0.as_ref().map(|file| file.0).map_err(|errno| *errno)
    }

    /// Unlike a read, this takes no time over terabytes that were only reserved.
    fn scan(&self, range: &Range<u64>) -> sys::Result<Vec<Range<u64>>> {
        let (mut runs, mut found, mut start) = (Vec::new(), [[0u64; 3]; 128], range.start);
        while start < range.end {
            let (list, room) = (sys::output(&mut found), found.len() as u64);
            // A `pm_scan_arg`, for pages that are no file's, and are present or swapped.
            let mut request =
                [96, 0, start, range.end, 0, list, room, 0, FILE, FILE, PRESENT | SWAPPED, 0];
            // SAFETY: the kernel writes to `found`, and where it has stopped to `request`.
            let count = unsafe {
                sys::call(Sysno::ioctl, [self.fd()? as u64, SCAN, sys::output(&mut request)])
            }?;
            let found = &found[..count as usize];
            runs.extend(found.iter().map(|&[start, end, _]| start..end));
            start = found.last().filter(|_| count == room).map_or(range.end, |&[_, end, _]| end);
        }
        Ok(runs)
    }
}

/// The pages of `range` that are in memory. They include all written ones, unless swap is in use.
fn resident(range: &Range<u64>) -> sys::Result<Vec<Range<u64>>> {
    let (mut runs, mut states) = (Vec::<Range<u64>>::new(), [0u8; 4096]);
    for start in range.clone().step_by(states.len() * PAGE as usize) {
        let states = &mut states[..((range.end - start) / PAGE).min(4096) as usize];
        // SAFETY: the kernel writes one byte for each page.
        unsafe {
            sys::call(Sysno::mincore, [start, states.len() as u64 * PAGE, sys::output(states)])
        }?;
        for (page, _) in
            (start..).step_by(PAGE as usize).zip(states).filter(|(_, it)| **it & 1 != 0)
        {
            match runs.last_mut() {
                Some(run) if run.end == page => run.end += PAGE,
                _ => runs.push(page..page + PAGE),
            }
        }
    }
    // SAFETY: the structure is all integers, and the kernel writes just that much.
    let system = unsafe {
        let mut system: linux_raw_sys::system::sysinfo = core::mem::zeroed();
        sys::call(Sysno::sysinfo, [sys::output(&mut system)]).map(|_| system)
    }?;
    if system.freeswap == system.totalswap { Ok(runs) } else { Err(Errno::EAGAIN) }
}
