//! The one way to read and write guest bytes on the kernel's behalf.
//!
//! It reveals hidden pages, updates shadows, fails with `EFAULT` where the kernel would, and logs
//! whatever a replay must repeat.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::memory::{Area, Denied, READ, WRITE};
use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, GuestRange, PAGE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::guest::Guest;
use super::{alias, shadow, sharing, snapshot};

/// How far the guest can use a range.
pub struct Extent {
    pub end: GuestAddr,
    /// Some of it is shadowed, so the kernel must not be given the guest's address.
    pub is_shadowed: bool,
}

impl Guest {
    /// Reveals what it can of `range`, and returns how far the guest has `right` to it.
    pub fn extent(&mut self, range: &Range<GuestAddr>, right: u8) -> Extent {
        let (mut next, mut is_shadowed) = (range.start, false);
        let end = loop {
            match self.machine.memory.check(&(next..range.end), right) {
                Ok(()) => break range.end,
                Err(Denied::Hidden(at)) => match self.map.around(at) {
                    Some((whole, mapping)) if mapping.is_shadowed() => {
                        let area = self.machine.memory.area(at).map_or(whole, |(area, _)| area);
                        (next, is_shadowed) = (whole.end.min(area.end), true);
                        let part = at..next.min(range.end);
                        if let Some(end) = mapping.alias().and_then(|it| it.end_of_file(&part)) {
                            break end;
                        }
                    }
                    Some((&Range { end, .. }, _)) => {
                        if !snapshot::reveal(self, &(at..range.end.min(end))) {
                            break at;
                        }
                    }
                    None => break at,
                },
                Err(Denied::Unmapped(at) | Denied::Forbidden(at) | Denied::PastEnd(at)) => {
                    break at;
                }
            }
        };
        Extent { end, is_shadowed }
    }

    /// The same, and returns whether that is all of it.
    pub fn can_use(&mut self, range: &Range<GuestAddr>, right: u8) -> bool {
        self.extent(range, right).end == range.end
    }

    fn whole(&mut self, at: GuestAddr, length: usize, right: u8) -> sys::Result<Range<GuestAddr>> {
        let range = at.checked_span(length as u64).ok_or(Errno::EFAULT)?;
        if self.can_use(&range, right) { Ok(range) } else { Err(Errno::EFAULT) }
    }

    #[inline]
    pub fn read(&mut self, address: GuestAddr, buffer: &mut [u8]) -> sys::Result<()> {
        if self.machine.memory.read(address, buffer).is_err() {
            let range = self.whole(address, buffer.len(), READ)?;
            shadow::refresh(self, &range)
                .and_then(|()| self.machine.memory.peek(address, buffer))
                .map_err(|_| Errno::EFAULT)?;
        }
        Ok(())
    }

    #[inline]
    pub fn write(&mut self, address: GuestAddr, bytes: &[u8]) -> sys::Result<()> {
        if self.machine.memory.write(address, bytes).is_err() {
            let range = address.span(bytes.len() as u64);
            let writable = (self.extent(&range, WRITE).end - address) as usize;
            if writable < bytes.len() {
                // The kernel stores a word in one piece, and copies anything longer up to the fault.
                let start = &bytes[..if bytes.len() > 8 { writable } else { 0 }];
                return self.write(address, start).and(Err(Errno::EFAULT));
            }
            if !self.store(address, bytes) {
                // A replay must have what the shadow has.
                self.log_write(address, bytes);
                return Err(Errno::EFAULT);
            }
        }
        self.log_write(address, bytes);
        Ok(())
    }

    /// Writes mapped memory and what stands behind its shadowed parts, and logs nothing. Returns
    /// false if a file has been cut short of it.
    pub(super) fn store(&mut self, address: GuestAddr, bytes: &[u8]) -> bool {
        let mut is_whole = self.machine.memory.poke(address, bytes).is_ok();
        for (part, alias) in self.map.shadowed_parts(&address.span(bytes.len() as u64)) {
            let bytes = &bytes[(part.start - address) as usize..(part.end - address) as usize];
            // SAFETY: it is that part's alias.
            is_whole &= unsafe { alias.write(part.start, bytes) };
        }
        is_whole
    }

    /// Reads mapped memory whatever its protection, as a debugger does.
    pub fn read_forced(&mut self, address: GuestAddr, buffer: &mut [u8]) -> sys::Result<()> {
        let range = address.checked_span(buffer.len() as u64).ok_or(Errno::EIO)?;
        if self.read(address, buffer).is_ok() {
            return Ok(());
        }
        snapshot::reveal(self, &range);
        // A page of a snapshot that is still hidden lies past the end of its file.
        let is_missing = |(part, area): (Range<GuestAddr>, Area)| {
            area.hidden && self.map.shadow_alias(part.start).is_none()
        };
        if self.machine.memory.areas(&range).into_iter().any(is_missing) {
            return Err(Errno::EIO);
        }
        shadow::refresh(self, &range)
            .and_then(|()| self.machine.memory.peek(address, buffer))
            .map_err(|_| Errno::EIO)
    }

    /// Writes private memory whatever its protection, as the loader and `/proc/self/mem` do.
    pub fn force(&mut self, address: GuestAddr, bytes: &[u8]) -> sys::Result<()> {
        let range = address.span(bytes.len() as u64);
        if self.can_use(&range, WRITE) {
            return self.write(address, bytes);
        }
        for (_, mapping) in self.map.overlapping(&range) {
            if mapping.is_shared {
                return Err(Errno::EIO);
            }
            mapping.view().inspect(|view| view.was_writable.set(true));
        }
        snapshot::reveal(self, &range);
        self.machine.memory.poke(address, bytes).map_err(|_| Errno::EIO)?;
        self.log_write(address, bytes);
        Ok(())
    }

    #[inline]
    pub fn get<T: FromBytes + IntoBytes>(&mut self, address: GuestAddr) -> sys::Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes()).map(|()| value)
    }

    #[inline]
    pub fn put<T: IntoBytes + Immutable>(&mut self, at: GuestAddr, value: &T) -> sys::Result<()> {
        self.write(at, value.as_bytes())
    }

    /// For a call that reports an old value only if it is asked to.
    pub fn put_unless_null<T: IntoBytes + Immutable>(
        &mut self,
        address: GuestAddr,
        value: &T,
    ) -> sys::Result<()> {
        if address == GuestAddr::NULL { Ok(()) } else { self.put(address, value) }
    }

    /// A string without its final zero. The error is `too_long` if it has more than `most` bytes.
    pub fn string(
        &mut self,
        start: GuestAddr,
        most: usize,
        too_long: Errno,
    ) -> sys::Result<Vec<u8>> {
        let (mut text, mut chunk) = (Vec::new(), [0; 128]);
        while text.len() <= most {
            let at = start.wrapping_add(text.len() as u64);
            let chunk = &mut chunk[..128.min((PAGE - at.page_offset()) as usize)];
            self.read(at, chunk)?;
            let end = chunk.iter().position(|&byte| byte == 0);
            text.extend_from_slice(&chunk[..end.unwrap_or(chunk.len())]);
            if end.is_some() {
                return Ok(text);
            }
        }
        Err(too_long)
    }

    /// Reads a word for our own use. The guest does not see it, so nothing is revealed or logged.
    pub fn peek_word(&self, address: GuestAddr) -> Option<u64> {
        let is_hidden = self.machine.memory.area(address).is_some_and(|(_, area)| area.hidden);
        let alias = self.map.get(address)?.alias().filter(|_| is_hidden);
        let mut word = [0; 8];
        let copied = alias::read_into(alias.map_or(address.0, |it| it.of(address)), &mut word);
        (copied == word.len()).then_some(u64::from_le_bytes(word))
    }

    /// Logs memory that the kernel has written in place.
    #[inline]
    pub fn log_in_place(&mut self, range: Range<GuestAddr>) {
        if range.is_empty() || self.machine.memory.check(&range, READ).is_err() {
            return;
        }
        let (start, length) = (range.start.0 as *const u8, range.length() as usize);
        // SAFETY: the range is readable and private, and no guest code is running.
        self.log_write(range.start, unsafe { core::slice::from_raw_parts(start, length) });
    }

    /// Where the kernel finds what the guest has at the start of `range`, which it is about to read.
    #[inline]
    pub fn for_kernel(&mut self, range: Range<GuestAddr>) -> u64 {
        // The call may still be reading when another thread forks, or sees a file change.
        let may_overlap = self.tasks > 1 || self.has_async_io;
        if (may_overlap || self.map.may_have_unshared())
            && let Some(mapping) = self.map.get(range.start)
        {
            mapping.view().filter(|_| may_overlap).inspect(|view| view.file.is_pinned.set(true));
            // A read that begins in an alias may go on into the next.
            if mapping.is_shadowed() || mapping.is_not_yet_shared() && may_overlap {
                sharing::share(self, &range);
            }
        }
        if !matches!(self.machine.memory.check(&range, READ), Err(Denied::Hidden(_))) {
            return range.start.0;
        }
        self.extent(&range, READ);
        self.map.shadow_alias(range.start).map_or(range.start.0, |alias| alias.of(range.start))
    }
}
