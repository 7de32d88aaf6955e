//! Guest memory that the kernel may write, and the logging of what it wrote.
//!
//! The kernel writes in place if the whole buffer is plain memory, and no other thread can run
//! meanwhile. Otherwise it writes to scratch. What it wrote there, and no other byte, is copied once
//! this thread has the turn back, since a write must come at a logged count.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{UIO_MAXIOV, pollfd};
use pinball_engine::memory::{READ, WRITE};
use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, PAGE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::guest::Guest;
use super::scratch::Scratch;

/// No call transfers more.
const MOST_TRANSFERRED: u64 = 1 << 31;
const LARGEST_MERGED: usize = 256;

/// An `iovec` of the guest's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Vector {
    pub start: GuestAddr,
    pub length: u64,
}

/// As the kernel does, it looks at the low half of `count` only.
pub fn read_vectors(guest: &mut Guest, address: GuestAddr, count: u64) -> sys::Result<Vec<Vector>> {
    let count = count as u32;
    if count > UIO_MAXIOV {
        return Err(Errno::EINVAL);
    }
    let mut vectors = alloc::vec![Vector { start: GuestAddr::NULL, length: 0 }; count as usize];
    guest.read(address, vectors.as_mut_bytes()).map(|()| vectors)
}

/// How a call uses a buffer.
#[derive(Clone, Copy)]
pub struct Use {
    /// Other threads run during the call.
    pub overlaps: bool,
    /// The kernel reads it too, or may leave any part of it alone.
    pub is_sparse: bool,
}

#[derive(Default)]
pub struct Buffer {
    address: GuestAddr,
    /// How much of it the guest can write.
    capacity: u64,
    /// That is less than its size.
    is_cut: bool,
    /// Other processes can write some of it.
    is_shadowed: bool,
    /// The address for the kernel.
    pointer: u64,
    scratch: Option<Scratch>,
    /// What the scratch held before the call, if it was filled.
    before: Vec<u8>,
}

impl Buffer {
    #[inline]
    pub fn lend(guest: &mut Guest, address: GuestAddr, size: u64, how: Use) -> sys::Result<Self> {
        let in_place = |capacity| Self { address, capacity, pointer: address.0, ..Self::default() };
        if address == GuestAddr::NULL || size == 0 {
            return Ok(in_place(0));
        }
        let range = address.span(size.min(MOST_TRANSFERRED));
        let writable = guest.extent(&range, WRITE);
        if writable.end == range.end && !writable.is_shadowed && !how.overlaps {
            guest.machine.memory.unprotect_code(&range);
            return Ok(in_place(range.end - address));
        }
        let lent = Self::lend_scratch(guest, range, writable.end - address, how.is_sparse)?;
        Ok(Self { is_shadowed: writable.is_shadowed, ..lent })
    }

    fn lend_scratch(
        guest: &mut Guest,
        range: Range<GuestAddr>,
        capacity: u64,
        is_sparse: bool,
    ) -> sys::Result<Self> {
        let (address, is_cut) = (range.start, range.start + capacity < range.end);
        let length =
            if is_cut && is_sparse { guest.extent(&range, READ).end - address } else { capacity };
        if length == 0 {
            // The guest's address may be that of memory of ours. Nothing is ever mapped at this one.
            let pointer = if address < GuestAddr::USER_END {
                1 + address.page_offset() % (PAGE - 1)
            } else {
                address.0
            };
            return Ok(Self { address, is_cut, pointer, ..Self::default() });
        }
        let (mut scratch, mut before) =
            (Scratch::new(&guest.pool, address, length, is_cut)?, Vec::new());
        // After a fault the kernel does not say how far it came.
        if is_sparse || is_cut {
            before.resize(length as usize, 0);
            guest.read(address, &mut before)?;
            scratch.fill(&before, capacity);
            before.truncate(capacity as usize);
        }
        Ok(Self {
            address,
            capacity,
            is_cut,
            pointer: scratch.pointer(),
            scratch: Some(scratch),
            before,
            is_shadowed: false,
        })
    }

    /// For a call that may meet a fault in another buffer after it has written to this one.
    pub fn expect_fault(&mut self, guest: &mut Guest) -> sys::Result<()> {
        if let Some(scratch) = self.scratch.as_mut().filter(|_| self.before.is_empty()) {
            self.before.resize(self.capacity as usize, 0);
            guest.read(self.address, &mut self.before)?;
            scratch.fill(&self.before, self.capacity);
        }
        Ok(())
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    pub fn pointer(&self) -> u64 {
        self.pointer
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Hands the guest the first bytes of the buffer. It fails if another thread has made them
    /// unwritable meanwhile.
    ///
    /// # Safety
    /// The kernel must have written that much, unless the buffer was lent as sparse.
    #[inline]
    pub unsafe fn collect_start(&self, guest: &mut Guest, length: u64) -> sys::Result<()> {
        let length = length.min(self.capacity);
        match &self.scratch {
            _ if length == 0 => {}
            // SAFETY: the caller's promise.
            Some(scratch) => guest.write(self.address, unsafe { scratch.written(length) })?,
            None => guest.log_in_place(self.address.span(length)),
        }
        Ok(())
    }

    /// Hands the guest whatever the kernel may have changed, anywhere in the buffer.
    pub fn collect_changes(&self, guest: &mut Guest) -> sys::Result<()> {
        let Some(after) = self.after() else {
            guest.log_in_place(self.address.span(self.capacity));
            return Ok(());
        };
        if after.len() <= LARGEST_MERGED && !self.is_shadowed {
            return self.merge_changes(guest, after);
        }
        changed_runs(&self.before, after)
            .try_for_each(|run| guest.write(self.address + run.start as u64, &after[run]))
    }

    /// Makes one write of a small structure's changes, with the guest's present bytes between them.
    fn merge_changes(&self, guest: &mut Guest, after: &[u8]) -> sys::Result<()> {
        let differs = |at: &usize| self.before[*at] != after[*at];
        let Some(first) = (0..after.len()).find(differs) else { return Ok(()) };
        let span = first..(0..after.len()).rfind(differs).unwrap_or(first) + 1;
        let (address, bytes) =
            (self.address + first as u64, &mut [0; LARGEST_MERGED][..span.len()]);
        guest.read(address, bytes)?;
        span.filter(differs).for_each(|at| bytes[at - first] = after[at]);
        guest.write(address, bytes)
    }

    /// The same after a call that may have written more than it says, which only a fault makes it do.
    pub fn collect_if_cut(&self, guest: &mut Guest) -> sys::Result<()> {
        if self.before.is_empty() { Ok(()) } else { self.collect_changes(guest) }
    }

    /// Hands the guest the `revents` of an array of `pollfd`.
    pub fn collect_polled(&self, guest: &mut Guest) -> sys::Result<()> {
        let Some(after) = self.after() else { return self.collect_changes(guest) };
        let mut now = alloc::vec![0; after.len()];
        guest.read(self.address, &mut now)?;
        let fields = (core::mem::offset_of!(pollfd, revents)..after.len().saturating_sub(1))
            .step_by(size_of::<pollfd>());
        fields
            .filter(|&at| now[at..at + 2] != after[at..at + 2])
            .try_for_each(|at| guest.write(self.address + at as u64, &after[at..at + 2]))
    }

    /// As much of the scratch as was filled before the call.
    fn after(&self) -> Option<&[u8]> {
        // SAFETY: that much was filled.
        self.scratch.as_ref().map(|scratch| unsafe { scratch.written(self.before.len() as u64) })
    }
}

fn changed_runs<'a>(before: &'a [u8], after: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
    let mut next = 0;
    core::iter::from_fn(move || {
        let start = (next..before.len()).find(|&at| before[at] != after[at])?;
        next = (start..before.len()).find(|&at| before[at] == after[at]).unwrap_or(before.len());
        Some(start..next)
    })
}

/// The buffers behind an array of `iovec`, and the array for the kernel.
#[derive(Default)]
pub struct Scatter {
    buffers: Vec<Buffer>,
    pub vectors: Vec<[u64; 2]>,
}

impl Scatter {
    pub fn lend(guest: &mut Guest, address: GuestAddr, count: u64, how: Use) -> sys::Result<Self> {
        let vectors = read_vectors(guest, address, count)?;
        Self::of(guest, &vectors, how)
    }

    pub fn of(guest: &mut Guest, vectors: &[Vector], how: Use) -> sys::Result<Self> {
        let mut scatter = Self::default();
        for &Vector { start, length } in vectors {
            let mut buffer = Buffer::lend(guest, start, length, how)?;
            // Elsewhere a null means that no result is wanted.
            buffer.is_cut |= start == GuestAddr::NULL && length != 0;
            scatter.vectors.push([buffer.pointer, length]);
            scatter.buffers.push(buffer);
        }
        // Buffers can overlap, and are written in order. So all are copied afterwards, or none is.
        if !how.overlaps && scatter.has_scratch() && !scatter.is_all_scratch() {
            return Self::of(guest, vectors, Use { overlaps: true, ..how });
        }
        if scatter.is_cut() {
            scatter.expect_fault(guest)?;
        }
        Ok(scatter)
    }

    /// See [`Buffer::expect_fault`].
    pub fn expect_fault(&mut self, guest: &mut Guest) -> sys::Result<()> {
        self.buffers.iter_mut().try_for_each(|buffer| buffer.expect_fault(guest))
    }

    /// # Safety
    /// As for [`Buffer::collect_start`].
    pub unsafe fn collect_start(&self, guest: &mut Guest, length: u64) -> sys::Result<()> {
        // The kernel may have copied a part of what it then met a fault in.
        let changed = if self.is_cut() { self.changed_length() } else { 0 };
        // SAFETY: the caller's promise, and what can be seen to have changed was filled.
        unsafe { self.copy_start(guest, length.max(changed)) }?;
        if self.is_cut() && !self.has_scratch() { self.collect_changes(guest) } else { Ok(()) }
    }

    /// # Safety
    /// As for [`Buffer::collect_start`].
    unsafe fn copy_start(&self, guest: &mut Guest, mut length: u64) -> sys::Result<()> {
        for (buffer, [_, size]) in self.buffers.iter().zip(&self.vectors) {
            // SAFETY: the caller's promise.
            unsafe { buffer.collect_start(guest, length) }?;
            length = length.saturating_sub(*size);
        }
        Ok(())
    }

    fn has_scratch(&self) -> bool {
        self.buffers.iter().any(|it| it.scratch.is_some())
    }

    fn is_all_scratch(&self) -> bool {
        self.buffers.iter().all(|it| it.scratch.is_some() || it.capacity == 0)
    }

    /// How far the kernel has come at least: up to the last byte of scratch that it has changed.
    fn changed_length(&self) -> u64 {
        let (mut start, mut length) = (0u64, 0);
        for (buffer, [_, size]) in self.buffers.iter().zip(&self.vectors) {
            let mut pairs = buffer.after().unwrap_or_default().iter().zip(&buffer.before);
            if let Some(last) = pairs.rposition(|(after, before)| after != before) {
                length = start + last as u64 + 1;
            }
            start = start.saturating_add(*size);
        }
        length
    }

    /// The guest's side of each buffer, with the address that the kernel has for it.
    pub fn parts(&self) -> impl Iterator<Item = (Range<GuestAddr>, u64)> {
        self.buffers.iter().map(|it| (it.address.span(it.capacity), it.pointer))
    }

    /// Whether the guest cannot write all of it.
    pub fn is_cut(&self) -> bool {
        self.buffers.iter().any(Buffer::is_cut)
    }

    /// For a call that does not say how much it has written.
    pub fn collect_changes(&self, guest: &mut Guest) -> sys::Result<()> {
        match self.has_scratch() {
            // SAFETY: the kernel writes the buffers in order, so it has written that much.
            true => unsafe { self.copy_start(guest, self.changed_length()) },
            false => self.buffers.iter().try_for_each(|buffer| buffer.collect_changes(guest)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_changed_runs_hold_each_changed_byte_and_no_other(pairs in prop::collection::vec((0..2u8, 0..2u8), 0..40)) {
            let (before, after): (Vec<u8>, Vec<u8>) = pairs.into_iter().unzip();
            let changed: Vec<_> = (0..before.len()).filter(|&at| before[at] != after[at]).collect();
            assert_eq!(changed_runs(&before, &after).flatten().collect::<Vec<_>>(), changed);
        }
    }
}
