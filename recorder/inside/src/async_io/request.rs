//! The memory of one operation that is in flight.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::sys::{self, Errno};
use pinball_format::event::{Kind, MAX_EVENT_DATA, OutputData, Standard};
use pinball_guest::{GuestAddr, GuestRange, overlap};

use crate::memory::Guest;
use crate::memory::alias::{Reservation, read_into};
use crate::memory::buffers::{Buffer, Scatter, Use, Vector};
use crate::memory::inputs::{Inputs, read_gathered};
use crate::memory::message::{Header, Lent};

/// A longer write to stdout is cut short.
const LONGEST_OUTPUT: u64 = 64 << 20;

/// What a descriptor leads to, as far as a write to it matters.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Destination {
    Standard(Standard),
    /// `/proc/PID/mem`.
    Memory,
    #[default]
    Other,
}

/// The table of descriptors of the thread that submits.
pub trait Descriptors {
    fn is_hidden(&self, fd: i32) -> bool;
    /// Also takes note that its file is about to change.
    fn destination(&mut self, fd: i32) -> Destination;
    fn note_closed(&mut self, fd: i32);
}

/// Why an operation is not passed on.
pub enum Refusal {
    /// The kernel would refuse it too.
    Errno(Errno),
    /// It cannot be recorded: what it is, and why not.
    Denied(&'static str, &'static str),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

#[derive(Default)]
pub struct Request {
    /// Arrays and headers that the kernel reads only when the operation is submitted.
    lists: Vec<Vec<[u64; 2]>>,
    /// What it reads later.
    copies: Vec<Vec<u8>>,
    pages: Vec<Reservation>,
    /// The scratch of earlier operations, which this one writes out.
    sources: Vec<Rc<Scatter>>,
    /// The buffers that get as many bytes as the result says.
    pub data: Option<Rc<Scatter>>,
    /// The result may count bytes that were not written.
    is_sparse: bool,
    structures: Vec<Buffer>,
    message: Option<(GuestAddr, Box<Header>, Lent)>,
    /// Where the kernel finds what goes to stdout or stderr.
    output: Option<(Standard, Vec<[u64; 2]>)>,
}

impl Request {
    /// Whether its completion needs anything done, or frees anything.
    pub fn must_be_followed(&self) -> bool {
        self.has_effects()
            || !(self.copies.is_empty() && self.pages.is_empty() && self.sources.is_empty())
    }

    pub fn has_effects(&self) -> bool {
        self.data.is_some()
            || self.message.is_some()
            || self.output.is_some()
            || !self.structures.is_empty()
    }

    pub fn has_output(&self) -> bool {
        self.output.is_some()
    }

    pub fn inputs<'a>(&'a mut self, guest: &'a mut Guest) -> Inputs<'a> {
        Inputs { guest, copies: &mut self.copies, pages: &mut self.pages }
    }

    /// Keeps an array of `iovec`, or another structure of such pairs, and returns its address.
    pub fn keep(&mut self, list: Vec<[u64; 2]>) -> u64 {
        sys::input(&**self.lists.push_mut(list))
    }

    /// Returns the vectors that the kernel is to fill.
    pub fn read_into(
        &mut self,
        guest: &mut Guest,
        vectors: &[Vector],
        is_sparse: bool,
    ) -> sys::Result<Vec<[u64; 2]>> {
        let data = Scatter::of(guest, vectors, Use { overlaps: true, is_sparse })?;
        self.is_sparse = is_sparse;
        Ok(self.data.insert(Rc::new(data)).vectors.clone())
    }

    /// Returns where the kernel is to write a structure.
    pub fn structure(&mut self, guest: &mut Guest, address: u64, size: u64) -> sys::Result {
        let buffer =
            Buffer::lend(guest, GuestAddr(address), size, Use { overlaps: true, is_sparse: true })?;
        Ok(self.structures.push_mut(buffer).pointer())
    }

    /// Returns the address of our copy of a header. If it `has_no_data`, the kernel chooses the buffer.
    pub fn receive(
        &mut self,
        guest: &mut Guest,
        at: GuestAddr,
        is_sparse: bool,
        has_no_data: bool,
    ) -> sys::Result {
        let mut header = Box::new(Header::read(guest, at)?);
        let lent = Lent::new(
            guest,
            &mut header,
            Use { overlaps: true, is_sparse: is_sparse || has_no_data },
        )?;
        self.is_sparse = is_sparse || has_no_data;
        Ok(sys::output(&mut *self.message.insert((at, header, lent)).1))
    }

    /// Returns the vectors that the kernel is to write out. `earlier` are the buffers of the reads
    /// that it waits for, oldest first, whose bytes the guest does not have yet.
    pub fn write_from(
        &mut self,
        guest: &mut Guest,
        vectors: &[Vector],
        to: Destination,
        earlier: &[Rc<Scatter>],
    ) -> Result<Vec<[u64; 2]>, Refusal> {
        if to == Destination::Memory {
            return Err(Refusal::Denied(
                "a write to /proc/PID/mem",
                "the change could not be logged",
            ));
        }
        let (mut list, mut room) = (Vec::new(), LONGEST_OUTPUT);
        for &vector in vectors {
            let range = vector.start.span(vector.length);
            list.push(match (self.find_source(&range, earlier)?, to) {
                (Some(pointer), _) => [pointer, vector.length],
                // The log must have the very bytes that go out.
                (None, Destination::Standard(_)) => {
                    let copy = self.copies.push_mut(read_gathered(guest, &[vector], room));
                    let is_unreadable = copy.is_empty() && vector.length.min(room) != 0;
                    room =
                        if (copy.len() as u64) < vector.length { 0 } else { room - vector.length };
                    if is_unreadable { [0, 1] } else { [sys::input(&**copy), copy.len() as u64] }
                }
                (None, _) => [self.inputs(guest).pointer_to(range), vector.length],
            });
        }
        if let Destination::Standard(stream) = to {
            self.output = Some((stream, list.clone()));
        }
        Ok(list)
    }

    fn find_source(
        &mut self,
        range: &Range<GuestAddr>,
        earlier: &[Rc<Scatter>],
    ) -> Result<Option<u64>, Refusal> {
        for source in earlier.iter().rev() {
            let Some((part, pointer)) =
                source.parts().find(|(part, _)| !overlap(part, range).is_empty())
            else {
                continue;
            };
            if overlap(&part, range).length() != range.length() {
                let what = "a write of a buffer that a linked read fills in part";
                return Err(Refusal::Denied(what, "give that part a vector of its own"));
            }
            self.sources.push(Rc::clone(source));
            return Ok(Some(pointer + (range.start - part.start)));
        }
        Ok(None)
    }

    /// Hands the guest what the kernel has written, and logs what went to stdout. An error means that
    /// the guest has unmapped a buffer meanwhile.
    pub fn complete(&mut self, guest: &mut Guest, result: i64) -> sys::Result<()> {
        let Ok(length) = u64::try_from(result) else { return Ok(()) };
        self.log_output(guest, length);
        self.structures.iter().try_for_each(|buffer| buffer.collect_changes(guest))?;
        // SAFETY: the result says how much was written, unless the buffers are sparse.
        unsafe {
            match (&self.data, &self.message) {
                (Some(data), _) if self.is_sparse => data.collect_changes(guest),
                (Some(data), _) => data.collect_start(guest, length),
                (_, Some((at, header, lent))) => {
                    lent.collect(guest, (*at, header), length, self.is_sparse)
                }
                _ => Ok(()),
            }
        }
    }

    /// Logs the first bytes of its output, once.
    pub fn log_output(&mut self, guest: &mut Guest, mut length: u64) {
        let Some((stream, vectors)) = self.output.take() else { return };
        for [start, size] in vectors {
            let mut bytes = alloc::vec![0; size.min(length) as usize];
            length -= read_into(start, &mut bytes) as u64;
            for part in bytes.chunks(MAX_EVENT_DATA) {
                let sequence = guest.log.control.next_output.fetch_add(1, Relaxed);
                guest.log_event(Kind::Output { sequence, stream, data: OutputData::Inline(part) });
                guest.log_event(Kind::Written(part.len() as u64));
            }
        }
    }
}
