//! Buffers that the guest provides for the kernel to choose from. The kernel gets a twin of each.

use alloc::collections::BTreeMap;
use core::ops::Range;
use core::sync::atomic::AtomicU16;
use core::sync::atomic::Ordering::Release;

use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, GuestRange, PAGE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::Guest;
use crate::memory::alias::Reservation;

/// An `io_uring_buf`. The last field of a ring's first entry is the ring's tail.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    address: u64,
    length: u32,
    id: u16,
    tail: u16,
}

const ENTRY_SIZE: u64 = size_of::<Entry>() as u64;
const TAIL_AT: u64 = core::mem::offset_of!(Entry, tail) as u64;

/// A ring of buffers, and the real one that we fill from it.
struct BufferRing {
    /// `None` until the guest has mapped it, if it has asked the kernel for the memory.
    address: Option<GuestAddr>,
    real: Reservation,
    entries: u32,
    /// How many have been copied.
    tail: u16,
}

#[derive(Default)]
pub struct Provided {
    /// By the guest's address: its pages, and our twin of them. A twin lives as long as the ring,
    /// since the kernel does not say which buffers it still has.
    twins: BTreeMap<(GuestAddr, GuestAddr), Reservation>,
    /// By group and id: the guest's buffer, and where its twin is.
    buffers: BTreeMap<[u16; 2], (Range<GuestAddr>, u64)>,
    rings: BTreeMap<u16, BufferRing>,
}

fn fresh_pages(guest: &mut Guest, length: u64) -> sys::Result<Reservation> {
    let mut pages = guest.pool.reserve(length)?;
    pages.map(length, sys::READ_WRITE, sys::FRESH, None).map(|()| pages)
}

impl Provided {
    fn twin_of(&mut self, guest: &mut Guest, range: &Range<GuestAddr>) -> sys::Result {
        let pages =
            Some(range.pages()).filter(|it| !it.is_empty() && it.end <= GuestAddr::USER_END);
        let pages = pages.ok_or(Errno::EFAULT)?;
        let known = self.twins.range(..=(pages.start, GuestAddr::MAX)).next_back();
        if let Some(((start, _), twin)) = known.filter(|((_, end), _)| *end >= pages.end) {
            return Ok(twin.range().start + (range.start - *start));
        }
        let twin = fresh_pages(guest, pages.length())?;
        Ok(self.twins.entry((pages.start, pages.end)).or_insert(twin).range().start
            + range.start.page_offset())
    }

    /// Returns the address for the kernel, of `count` buffers in a row with ids from `first` on.
    pub fn provide(
        &mut self,
        guest: &mut Guest,
        [group, first]: [u16; 2],
        start: GuestAddr,
        length: u64,
        count: u16,
    ) -> sys::Result {
        let twin = self
            .twin_of(guest, &start.checked_span(length * u64::from(count)).ok_or(Errno::EFAULT)?)?;
        for index in 0..count {
            let offset = length * u64::from(index);
            self.buffers.insert(
                [group, first.wrapping_add(index)],
                ((start + offset).span(length), twin + offset),
            );
        }
        Ok(twin)
    }

    /// Hands the guest the first bytes of a buffer that the kernel has chosen.
    pub fn collect(&self, guest: &mut Guest, name: [u16; 2], length: u64) -> sys::Result<()> {
        let (buffer, twin) = self.buffers.get(&name).ok_or(Errno::EFAULT)?;
        // SAFETY: the twin stays mapped, and the kernel has finished with this buffer.
        let bytes = unsafe {
            core::slice::from_raw_parts(*twin as *const u8, length.min(buffer.length()) as usize)
        };
        guest.write(buffer.start, bytes)
    }

    /// Makes the real ring for a group, which `register` tells the kernel of.
    pub fn add_ring(
        &mut self,
        guest: &mut Guest,
        (group, address, entries): (u16, Option<GuestAddr>, u32),
        register: impl FnOnce(u64) -> sys::Result,
    ) -> sys::Result {
        let real = fresh_pages(
            guest,
            (u64::from(entries.clamp(1, 1 << 16)) * ENTRY_SIZE).next_multiple_of(PAGE),
        )?;
        let result = register(real.range().start)?;
        self.rings.insert(group, BufferRing { address, real, entries, tail: 0 });
        Ok(result)
    }

    pub fn remove_ring(&mut self, group: u16) {
        self.rings.remove(&group);
    }

    /// Takes note of where the guest has mapped a group's ring. Returns whether there is one.
    pub fn place_ring(&mut self, group: u16, address: GuestAddr) -> bool {
        self.rings.get_mut(&group).map(|ring| ring.address = Some(address)).is_some()
    }

    /// Passes on the buffers that the guest has added to its rings.
    pub fn pass_on(&mut self, guest: &mut Guest) {
        let mut rings = core::mem::take(&mut self.rings);
        for (&group, ring) in &mut rings {
            let Some((start, Ok(tail))) =
                ring.address.map(|at| (at, guest.get::<u16>(at + TAIL_AT)))
            else {
                continue;
            };
            let real = ring.real.range().start;
            let added = (0..tail.wrapping_sub(ring.tail)).map(|it| ring.tail.wrapping_add(it));
            for offset in added.map(|index| u64::from(u32::from(index) % ring.entries) * ENTRY_SIZE)
            {
                let Ok(mut entry) = guest.get::<Entry>(start + offset) else { continue };
                // With a null, the kernel finds the fault that it would have found.
                entry.address = self
                    .provide(
                        guest,
                        [group, entry.id],
                        GuestAddr(entry.address),
                        entry.length.into(),
                        1,
                    )
                    .unwrap_or(0);
                // SAFETY: the entry lies in the real ring, and the kernel does not read it before the tail moves.
                unsafe {
                    ((real + offset) as *mut u8)
                        .copy_from(entry.as_bytes().as_ptr(), TAIL_AT as usize)
                };
            }
            ring.tail = tail;
            // SAFETY: the tail lies in the real ring, and is aligned.
            unsafe { AtomicU16::from_ptr((real + TAIL_AT) as *mut u16) }.store(tail, Release);
        }
        self.rings = rings;
    }
}
