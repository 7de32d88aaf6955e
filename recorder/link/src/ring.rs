//! A pipe of bytes in shared memory, with one writer and one reader. What was written stays
//! readable when the writer is killed.
//!
//! The bytes are records: a 32-bit word, `length << 2 | kind`, and that many bytes.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, fence};

use pinball_format::event::{Event, Kind, ObjectId, Waiting};

/// A record: an encoded event.
pub const EVENT: u32 = 0;
/// A record: the 16 bytes of an object's id, and all its contents.
pub const BLOB: u32 = 1;
/// A record: the id of a file, and the 8 bytes of the offset of a piece that has been used.
pub const NEED: u32 = 2;

/// The id of a [`BLOB`] that holds the CPU's tables of estimates, and is no object.
pub const ESTIMATES: ObjectId = ObjectId(0);

/// The bytes before the data.
pub const HEADER_SIZE: usize = 4096;
/// The usual size of the data. Any power of two will do.
pub const CAPACITY: usize = 1 << 20;

/// The counters, each on a cache line of its own.
#[repr(C)]
pub struct Header {
    written: AtomicU32,
    /// The last system call that the writer has begun: 1 more than `written` was then, the
    /// instructions since the last event, the number, and the arguments.
    arrival: [AtomicU64; 9],
    _apart: [u32; 12],
    /// The bytes read so far. A writer with no room waits on it as a futex.
    pub read: AtomicU32,
    /// Rises when the supervisor has done something that the writer waits for. Also a futex.
    pub answers: AtomicU32,
}

/// One end of a ring.
pub struct Ring {
    start: *mut u8,
    capacity: usize,
}

impl Ring {
    /// # Safety
    /// While the ring lives, [`HEADER_SIZE`] and then `capacity` bytes at `start` must stay mapped
    /// and writable. `start` must be aligned to a page, and `capacity` a power of two.
    pub unsafe fn new(start: *mut u8, capacity: usize) -> Self {
        Self { start, capacity }
    }

    /// The counters.
    #[inline]
    pub fn header(&self) -> &Header {
        // SAFETY: the promise made to `new`; any bytes are a valid header.
        unsafe { &*self.start.cast() }
    }

    /// The size of the data.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes written and not yet read.
    #[inline]
    pub fn used(&self) -> usize {
        let Header { written, read, .. } = self.header();
        self.capacity.min(written.load(Acquire).wrapping_sub(read.load(Acquire)) as usize)
    }

    /// The at most two runs in which `length` bytes lie from a position on.
    #[inline]
    fn runs(&self, position: u32, length: usize) -> [(*mut u8, usize); 2] {
        let (data, offset) =
            (self.start.wrapping_add(HEADER_SIZE), position as usize & (self.capacity - 1));
        let first = length.min(self.capacity - offset);
        [(data.wrapping_add(offset), first), (data, length - first)]
    }

    /// Writes as much as there is room for, and returns how much.
    #[inline]
    pub fn write(&self, bytes: &[u8]) -> usize {
        let (position, length) =
            (self.header().written.load(Relaxed), bytes.len().min(self.capacity - self.used()));
        let [(first, split), (second, rest)] = self.runs(position, length);
        // SAFETY: both runs lie inside the data, in a part that the reader has finished with.
        unsafe {
            first.copy_from_nonoverlapping(bytes.as_ptr(), split);
            if rest != 0 {
                second.copy_from_nonoverlapping(bytes[split..].as_ptr(), rest);
            }
        }
        self.header().written.store(position.wrapping_add(length as u32), Release);
        length
    }

    /// Notes a system call that may never return, `ran` instructions after the last event. The next
    /// record takes the note back, so a call that returns costs no room in the log.
    #[inline]
    pub fn note_arrival(&self, ran: u64, call: Waiting) {
        let Header { written, arrival: [position, rest @ ..], .. } = self.header();
        let [a, b, c, d, e, f] = call.arguments;
        let words = [ran, call.number, a, b, c, d, e, f];
        rest.iter().zip(words).for_each(|(place, word)| place.store(word, Release));
        position.store(u64::from(written.load(Relaxed)) + 1, Release);
    }

    /// The event for the call that the writer is in, if all that it has written has been read.
    pub fn arrival(&self) -> Option<Event<'static>> {
        let Header { written, arrival, read, .. } = self.header();
        let [position, ran, number, arguments @ ..] = arrival.each_ref().map(|it| it.load(Acquire));
        // The writer changes the note only after it has written another record.
        fence(Acquire);
        let read = read.load(Relaxed);
        let kind = Kind::Waiting(Waiting { number, arguments });
        (position == u64::from(read) + 1 && written.load(Relaxed) == read).then_some(Event {
            ran,
            at_call: true,
            digest: None,
            kind,
        })
    }

    /// Shows `take` all that has been written, in one or two runs, and then frees its room.
    pub fn read(&self, mut take: impl FnMut(&[u8])) {
        let (position, length) = (self.header().read.load(Relaxed), self.used());
        for (start, length) in self.runs(position, length) {
            // SAFETY: the run lies inside the data, in a part that the writer has finished with.
            take(unsafe { core::slice::from_raw_parts(start, length) });
        }
        self.header().read.store(position.wrapping_add(length as u32), Release);
    }
}

/// Finds the records in the runs of bytes that a ring delivers.
#[derive(Default)]
pub struct Records {
    /// The start of a record whose end is yet to come.
    unfinished: Vec<u8>,
}

impl Records {
    /// Gives `take` the kind and the contents of each record that these bytes complete.
    #[inline]
    pub fn feed(&mut self, mut bytes: &[u8], mut take: impl FnMut(u32, &[u8])) {
        while !self.unfinished.is_empty() && !bytes.is_empty() {
            let word = self.unfinished.first_chunk().map_or(0, |&it| u32::from_le_bytes(it));
            let missing = 4 + (word as usize >> 2) - self.unfinished.len();
            let part;
            (part, bytes) = bytes.split_at(missing.min(bytes.len()));
            self.unfinished.extend_from_slice(part);
            if let Some((kind, contents)) = take_record(&mut &self.unfinished[..]) {
                take(kind, contents);
                self.unfinished.clear();
            }
        }
        while let Some((kind, contents)) = take_record(&mut bytes) {
            take(kind, contents);
        }
        self.unfinished.extend_from_slice(bytes);
    }
}

/// Takes the first record off `bytes`, if it is whole: its kind and its contents.
#[inline]
fn take_record<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (word, rest) = bytes.split_first_chunk()?;
    let word = u32::from_le_bytes(*word);
    let (contents, rest) = rest.split_at_checked(word as usize >> 2)?;
    *bytes = rest;
    Some((word & 3, contents))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_survive_the_way_round() {
        let mut memory = alloc::vec![0u32; HEADER_SIZE / 4 + 4];
        // SAFETY: the vector outlives the ring, and is aligned for the header.
        let ring = unsafe { Ring::new(memory.as_mut_ptr().cast(), 16) };
        let (record, mut out) = (b"\x1d\0\0\0seven b", Vec::new());
        assert_eq!(ring.write(record), 11);
        ring.read(|run| out.extend_from_slice(run));
        assert_eq!((ring.write(record), ring.write(record)), (11, 5));
        ring.read(|run| out.extend_from_slice(run));
        assert_eq!(out, record.repeat(3)[..27]);
    }

    #[test]
    fn records_are_found_wherever_they_are_cut_and_an_unfinished_one_is_held_back() {
        let bytes = b"\x1d\0\0\0seven b\x02\0\0\0\x08\0\0\0ab\x1d\0\0\0seven";
        for length in 1..=bytes.len() {
            let (mut records, mut found) = (Records::default(), Vec::new());
            for run in bytes.chunks(length) {
                records.feed(run, |kind, contents| found.push((kind, contents.to_vec())));
            }
            let expected = [(BLOB, &b"seven b"[..]), (NEED, b""), (EVENT, b"ab")];
            assert_eq!(found, expected.map(|(kind, contents)| (kind, contents.to_vec())));
        }
    }
}
