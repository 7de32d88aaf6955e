//! Kernel AIO. The guest's name for a context is the address of a page of zeros. A library that looks
//! there for the kernel's ring finds none, and asks for its events with a call.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;

use pinball_engine::sys::{self, Errno};
use pinball_guest::GuestAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::request::{Descriptors, Refusal, Request};
use crate::memory::Guest;
use crate::memory::alias::read_into;
use crate::memory::buffers::{Vector, read_vectors};

/// An `iocb`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ControlBlock {
    data: u64,
    key: u32,
    transfer_flags: u32,
    operation: u16,
    priority: u16,
    fd: i32,
    buffer: u64,
    length: u64,
    rest: [u64; 3],
}

/// An `io_event`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Event {
    data: u64,
    block: u64,
    result: i64,
    second_result: i64,
}

const READ: u16 = 0;
const WRITE: u16 = 1;
const READ_VECTORS: u16 = 7;
const WRITE_VECTORS: u16 = 8;
/// `fsync`, `fdatasync` and `poll`, which use no memory.
const PLAIN: [u16; 3] = [2, 3, 5];

struct Pending {
    /// The guest's control block.
    original: GuestAddr,
    #[expect(dead_code, reason = "its address names the operation")]
    copy: Box<ControlBlock>,
    request: Request,
}

pub struct Context {
    pub name: GuestAddr,
    /// The kernel's name for it, which is the address of its ring.
    pub real: u64,
    /// By the address of our copy of the control block.
    pending: BTreeMap<u64, Pending>,
}

impl Context {
    pub fn new(name: GuestAddr, real: u64) -> Self {
        Self { name, real, pending: BTreeMap::new() }
    }

    /// The size of the kernel's ring, and the indices of the first event in it and of the next.
    pub fn ring_of(real: u64) -> [u32; 3] {
        let mut header = [0u32; 4];
        read_into(real, header.as_mut_bytes());
        [header[1], header[2], header[3]]
    }

    /// Returns the address of the control block that the kernel is to get for the guest's.
    pub fn prepare(
        &mut self,
        guest: &mut Guest,
        table: &mut dyn Descriptors,
        original: GuestAddr,
    ) -> Result<u64, Refusal> {
        let (mut copy, mut request) =
            (Box::new(guest.get::<ControlBlock>(original)?), Request::default());
        let is_vectored = matches!(copy.operation, READ_VECTORS | WRITE_VECTORS);
        let vectors = match is_vectored {
            true => read_vectors(guest, GuestAddr(copy.buffer), copy.length)?,
            false => alloc::vec![Vector { start: GuestAddr(copy.buffer), length: copy.length }],
        };
        let list = match copy.operation {
            _ if table.is_hidden(copy.fd) => return Err(Errno::EBADF.into()),
            READ | READ_VECTORS => request.read_into(guest, &vectors, false)?,
            WRITE | WRITE_VECTORS => {
                request.write_from(guest, &vectors, table.destination(copy.fd), &[])?
            }
            plain if PLAIN.contains(&plain) => alloc::vec![[copy.buffer, copy.length]],
            _ => return Err(Errno::EINVAL.into()),
        };
        [copy.buffer, copy.length] =
            if is_vectored { [request.keep(list), copy.length] } else { list[0] };
        let name = sys::output(&mut *copy);
        self.pending.insert(name, Pending { original, copy, request });
        Ok(name)
    }

    /// Forgets operations that the kernel has not taken.
    pub fn withdraw(&mut self, names: &[u64]) {
        names.iter().for_each(|name| _ = self.pending.remove(name));
    }

    /// The name of the operation that the guest has submitted with a control block.
    pub fn name_of(&self, original: GuestAddr) -> Option<u64> {
        self.pending.iter().find(|(_, it)| it.original == original).map(|(&name, _)| name)
    }

    /// Logs the output of writes that have completed. The kernel does most of them at once, so this
    /// keeps them in order with the guest's other output.
    pub fn log_finished_output(&mut self, guest: &mut Guest) {
        let [size, head, tail] = Self::ring_of(self.real);
        for index in (0..size)
            .cycle()
            .skip(head as usize)
            .take_while(|&index| index != tail)
            .take(size as usize)
        {
            let mut event = Event::default();
            // The ring's header takes the room of one event.
            read_into(
                self.real + size_of::<Event>() as u64 * u64::from(index + 1),
                event.as_mut_bytes(),
            );
            if let (Some(pending), Ok(length)) =
                (self.pending.get_mut(&event.block), event.result.try_into())
            {
                pending.request.log_output(guest, length);
            }
        }
    }

    /// Hands the guest the data of some events, and makes them speak of its own control blocks.
    pub fn complete(&mut self, guest: &mut Guest, events: &mut [Event]) {
        for event in events {
            let Some(mut pending) = self.pending.remove(&event.block) else { continue };
            event.block = pending.original.0;
            if let Err(errno) = pending.request.complete(guest, event.result) {
                event.result = sys::join(Err(errno));
            }
        }
    }

    /// Whether one of these operations writes to stdout or stderr.
    pub fn has_output(&self, names: &[u64]) -> bool {
        names.iter().any(|name| self.pending.get(name).is_some_and(|it| it.request.has_output()))
    }
}
