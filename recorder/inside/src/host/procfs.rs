//! What we ask the real `/proc`.

use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::O_RDONLY;
use pinball_engine::pagemap::written_pages;
use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, GuestRange};

use super::files::{self, CWD, Fd};
use super::limits::RaisedLimits;

/// An entry of some process's folder.
pub struct Entry {
    /// The process is this one.
    pub is_own: bool,
    pub name: Vec<u8>,
}

/// The entry that a descriptor is open for, if it is for one.
pub fn entry_of(fd: i32) -> Option<Entry> {
    let path = files::path_of(fd);
    let parts: Vec<_> = path.strip_prefix(b"/proc/")?.split(|&byte| byte == b'/').collect();
    let ([pid, name] | [pid, b"task", _, name]) = parts[..] else { return None };
    // In a new namespace, `/proc` may still number processes as the old one does.
    Some(Entry { is_own: pid == files::read_link(CWD, c"/proc/self"), name: name.to_vec() })
}

/// Whether a thread exists, and is neither dead nor stopped.
pub fn can_run(tid: u32) -> bool {
    let (path, mut text) = (files::c_string(format!("/proc/{tid}/stat").as_bytes()), [0; 128]);
    let opened = files::open(CWD, &path, O_RDONLY);
    let length = opened.and_then(|file| sys::read_at(file.0, &mut text, 0)).unwrap_or(0);
    let state =
        text[..length].iter().rposition(|&byte| byte == b')').and_then(|end| text.get(end + 2));
    matches!(state, Some(b'R' | b'S' | b'D'))
}

/// The kernel's list of this process's pages.
pub struct Pagemap(sys::Result<Fd>);

impl Pagemap {
    pub fn open() -> Self {
        let _raised = RaisedLimits::new();
        Self(files::open(CWD, c"/proc/thread-self/pagemap", O_RDONLY))
    }

    /// The private pages of `range` that have been written. A process that is not dumpable may not
    /// read the list, and gets all of `range`.
    pub fn written(&self, range: Range<GuestAddr>) -> Vec<Range<GuestAddr>> {
        let read = |buffer: &mut [u8], offset| {
            let got = sys::read_at(self.0.as_ref().map_err(|errno| *errno)?.0, buffer, offset)?;
            if got == buffer.len() { Ok(()) } else { Err(Errno::EIO) }
        };
        match written_pages(&range.raw(), read) {
            Ok(runs) => runs.iter().map(GuestAddr::range).collect(),
            Err(_) => [range].into(),
        }
    }
}
