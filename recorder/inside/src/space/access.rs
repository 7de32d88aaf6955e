//! Reads and writes guest memory on behalf of the kernel, and logs what a replay must repeat.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::layout::{PAGE, page_of};
use pinball_engine::memory::copy_or_fault;
use pinball_engine::memory::{Denied, READ, WRITE};
use pinball_engine::sys::{self, Errno};
use pinball_format::event::{Kind, Source};
use pinball_guest::GuestAddr;

use crate::calls::{Outcome, Reply};
use crate::kernel::{self, Plain};
use crate::raw_memory::RawMemory;
use crate::recorder::Recorder;

const LOGGED_AT_ONCE: u64 = 256 << 10;

impl Recorder {
    /// Reveals what it can of `range`, and returns how far the guest has `right` to it, and whether
    /// any of that is live.
    pub fn extent(&mut self, range: &Range<u64>, right: u8) -> (u64, bool) {
        let (mut next, mut is_live) = (range.start, false);
        loop {
            match self.machine.memory.raw_check(&(next..range.end), right) {
                Ok(()) => return (range.end, is_live),
                Err(Denied::Hidden(GuestAddr(at))) => {
                    match self.space.mappings.get_key_value(&at) {
                        Some((live, mapping)) if mapping.is_live() => {
                            let area_end = self
                                .machine
                                .memory
                                .raw_area(at)
                                .map_or(live.end, |(area, _)| area.end);
                            (next, is_live) = (live.end.min(area_end), true);
                        }
                        Some((mapping, _)) => {
                            if !self.reveal(&(at..range.end.min(mapping.end))) {
                                return (at, is_live);
                            }
                        }
                        None => return (at, is_live),
                    }
                }
                Err(Denied::Unmapped(at) | Denied::Forbidden(at) | Denied::PastEnd(at)) => {
                    return (at.0, is_live);
                }
            }
        }
    }

    fn whole(&mut self, address: u64, length: usize, right: u8) -> sys::Result<Range<u64>> {
        let range = address..address.checked_add(length as u64).ok_or(Errno::EFAULT)?;
        if self.extent(&range, right).0 < range.end { Err(Errno::EFAULT) } else { Ok(range) }
    }

    #[inline]
    pub fn read(&mut self, address: u64, buffer: &mut [u8]) -> sys::Result<()> {
        if self.machine.memory.raw_read(address, buffer).is_err() {
            let range = self.whole(address, buffer.len(), READ)?;
            self.refresh(&range)
                .and_then(|()| self.machine.memory.raw_peek(address, buffer))
                .map_err(|_| Errno::EFAULT)?;
        }
        Ok(())
    }

    #[inline]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> sys::Result<()> {
        if self.machine.memory.raw_write(address, bytes).is_err() {
            let range = self.whole(address, bytes.len(), WRITE)?;
            for (part, _) in self.space.parts(&range) {
                if let Some(alias) = self.space.live_alias(&part) {
                    let bytes =
                        &bytes[(part.start - address) as usize..(part.end - address) as usize];
                    // SAFETY: the alias is the guest's memory.
                    unsafe { copy_or_fault(alias.start, sys::input(bytes), bytes.len()) }
                        .map_err(|_| Errno::EFAULT)?;
                }
            }
            self.machine.memory.raw_poke(address, bytes).map_err(|_| Errno::EFAULT)?;
        }
        self.log_write(address, bytes);
        Ok(())
    }

    /// Writes private memory whatever its protection, as the loader and `/proc/self/mem` do.
    pub fn force(&mut self, address: u64, bytes: &[u8]) -> sys::Result<()> {
        let range = address..address.saturating_add(bytes.len() as u64);
        if self.extent(&range, WRITE).0 == range.end {
            return self.write(address, bytes);
        } else if self.space.mappings.overlapping(&range).any(|(_, it)| it.is_shared) {
            return Err(Errno::EIO);
        }
        self.reveal(&range);
        self.machine.memory.raw_poke(address, bytes).map_err(|_| Errno::EIO)?;
        self.log_write(address, bytes);
        Ok(())
    }

    pub fn get<T: Plain>(&mut self, address: u64) -> sys::Result<T> {
        kernel::filled(|bytes| self.read(address, bytes))
    }

    pub fn put<T: Plain>(&mut self, address: u64, value: &T) -> sys::Result<()> {
        self.write(address, kernel::bytes_of(value))
    }

    /// The end of a call that reports an old value if it is asked to.
    pub fn put_unless_null<T: Plain>(&mut self, address: u64, value: &T) -> Reply {
        if address != 0 {
            self.put(address, value)?;
        }
        Ok(Outcome::ZERO)
    }

    /// A string without its final zero. `too_long` if it has more than `most` bytes.
    pub fn string(&mut self, address: u64, most: usize, too_long: Errno) -> sys::Result<Vec<u8>> {
        let (mut text, mut chunk) = (Vec::new(), [0; 128]);
        while text.len() <= most {
            let at = address.wrapping_add(text.len() as u64);
            let chunk = &mut chunk[..128.min((PAGE - (at - page_of(at))) as usize)];
            self.read(at, chunk)?;
            let end = chunk.iter().position(|&byte| byte == 0);
            text.extend_from_slice(&chunk[..end.unwrap_or(chunk.len())]);
            if end.is_some() {
                return Ok(text);
            }
        }
        Err(too_long)
    }

    /// Logs memory that the kernel has written in place.
    #[inline]
    pub fn log_memory(&mut self, range: Range<u64>) {
        if range.is_empty() || self.machine.memory.raw_check(&range, READ).is_err() {
            return;
        }
        let length = (range.end - range.start) as usize;
        // SAFETY: the range is readable, the kernel has just had it, and no guest code is running.
        let bytes = unsafe { core::slice::from_raw_parts(range.start as *const u8, length) };
        self.log_write(range.start, bytes);
    }

    /// Logs whole pages as they are, whatever their rights.
    pub fn log_pages(&mut self, range: Range<u64>, are_zeros_known: bool) {
        let mut buffer = alloc::vec![0; (range.end - range.start).min(LOGGED_AT_ONCE) as usize];
        for start in range.clone().step_by(LOGGED_AT_ONCE as usize) {
            let part = start..range.end.min(start + LOGGED_AT_ONCE);
            let bytes = &mut buffer[..(part.end - start) as usize];
            if self.log.is_on()
                && self.machine.memory.raw_peek(start, bytes).is_ok()
                && !(are_zeros_known && bytes.iter().all(|&byte| byte == 0))
            {
                let source = Source { object: self.log.blob(bytes), offset: 0 };
                self.log(Kind::Load { range: part.into(), source });
            }
        }
    }

    /// Where the kernel finds what the guest has at the start of `range`, which it is about to read.
    #[inline]
    pub fn for_kernel(&mut self, range: Range<u64>) -> u64 {
        self.share_with_kernel(&range);
        if !matches!(self.machine.memory.raw_check(&range, READ), Err(Denied::Hidden(_))) {
            return range.start;
        }
        self.extent(&range, READ);
        self.space.live_alias(&range).map_or(range.start, |alias| alias.start)
    }
}
