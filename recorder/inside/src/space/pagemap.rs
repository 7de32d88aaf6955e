//! Asks the kernel which private pages have been written.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::O_RDONLY;
use pinball_engine::sys::{self, Errno};
use pinball_link::pagemap::written_pages;

use crate::kernel::{self, Fd};
use crate::limits::Lifted;

pub struct Pagemap(sys::Result<Fd>);

impl Pagemap {
    pub fn open() -> Self {
        let _lifted = Lifted::new();
        Self(kernel::open(kernel::HERE, c"/proc/thread-self/pagemap", O_RDONLY))
    }

    /// All of `range` for a process that is not dumpable, which may not read the list.
    pub fn written(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let read = |buffer: &mut [u8], offset| {
            let got = sys::read_at(self.0.as_ref().map_err(|errno| *errno)?.0, buffer, offset)?;
            if got == buffer.len() { Ok(()) } else { Err(Errno::EIO) }
        };
        written_pages(&range, read).unwrap_or_else(|_| [range].into())
    }
}
