//! The operations of `io_uring` that we know, and what memory each uses. Any other fails as on a
//! kernel without it.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::io_uring as k;
use linux_raw_sys::io_uring::io_uring_op::*;
use linux_raw_sys::net::MSG_TRUNC;
use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, PAGE, overlap};
use zerocopy::IntoBytes;

use super::provided::Provided;
use super::queues::Submission;
use super::request::{Descriptors, Destination, Refusal, Request};
use crate::memory::Guest;
use crate::memory::buffers::{Scatter, Vector, read_vectors};
use crate::memory::message::Header;

/// The flags of a submission.
const FIXED_FILE: u8 = 1;
pub const DRAIN: u8 = 2;
/// The next one waits for this one. After a hard link, it runs even if this one falls short.
pub const LINKS: u8 = 4 | HARD_LINK;
const HARD_LINK: u8 = 8;
pub const SELECTS_BUFFER: u8 = 32;
pub const SKIPS_SUCCESS: u8 = 64;

const KNOWN_SOCKET_FLAGS: u32 = k::IORING_RECVSEND_POLL_FIRST
    | k::IORING_RECV_MULTISHOT
    | k::IORING_RECVSEND_FIXED_BUF
    | k::IORING_SEND_ZC_REPORT_USAGE;
const KNOWN_TIMEOUT_FLAGS: u32 = 2 * k::IORING_TIMEOUT_MULTISHOT - 1;
const STATX_SIZE: u64 = 256;

/// How an operation names its bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Single,
    Vectored,
    /// It lies in a registered buffer.
    Fixed,
    Message,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Row {
    /// It uses no memory.
    Plain,
    /// The kernel reads a path or a small structure at the first address, or at both.
    Reads,
    ReadsBoth,
    /// The same as [`Self::Reads`], and it may put a new file in the ring's table.
    Opens,
    Timeout,
    Input(Shape),
    Receive(Shape),
    Output(Shape),
    Send(Shape),
    Accept,
    Status,
    Close,
    /// It moves bytes from one descriptor to another.
    Splice,
    Provide,
    UpdateFiles,
}

#[rustfmt::skip]
const ROWS: &[(k::io_uring_op, Row)] = {
    use Row::*;
    use Shape::*;
    &[
        (IORING_OP_NOP, Plain), (IORING_OP_FSYNC, Plain), (IORING_OP_SYNC_FILE_RANGE, Plain),
        (IORING_OP_FALLOCATE, Plain), (IORING_OP_FTRUNCATE, Plain), (IORING_OP_FADVISE, Plain),
        (IORING_OP_POLL_ADD, Plain), (IORING_OP_POLL_REMOVE, Plain), (IORING_OP_ASYNC_CANCEL, Plain),
        (IORING_OP_SHUTDOWN, Plain), (IORING_OP_LISTEN, Plain), (IORING_OP_MSG_RING, Plain),
        (IORING_OP_REMOVE_BUFFERS, Plain), (IORING_OP_FIXED_FD_INSTALL, Plain),
        (IORING_OP_READ, Input(Single)), (IORING_OP_READV, Input(Vectored)),
        (IORING_OP_READ_FIXED, Input(Fixed)), (IORING_OP_READ_MULTISHOT, Input(Single)),
        (IORING_OP_WRITE, Output(Single)), (IORING_OP_WRITEV, Output(Vectored)), (IORING_OP_WRITE_FIXED, Output(Fixed)),
        (IORING_OP_RECV, Receive(Single)), (IORING_OP_RECVMSG, Receive(Message)),
        (IORING_OP_SEND, Send(Single)), (IORING_OP_SEND_ZC, Send(Single)),
        (IORING_OP_SENDMSG, Send(Message)), (IORING_OP_SENDMSG_ZC, Send(Message)),
        (IORING_OP_TIMEOUT, Timeout), (IORING_OP_LINK_TIMEOUT, Timeout), (IORING_OP_TIMEOUT_REMOVE, Timeout),
        (IORING_OP_CONNECT, Reads), (IORING_OP_BIND, Reads), (IORING_OP_EPOLL_CTL, Reads),
        (IORING_OP_UNLINKAT, Reads), (IORING_OP_MKDIRAT, Reads),
        (IORING_OP_RENAMEAT, ReadsBoth), (IORING_OP_SYMLINKAT, ReadsBoth), (IORING_OP_LINKAT, ReadsBoth),
        (IORING_OP_OPENAT, Opens), (IORING_OP_OPENAT2, Opens), (IORING_OP_SOCKET, Opens),
        (IORING_OP_ACCEPT, Accept), (IORING_OP_STATX, Status), (IORING_OP_CLOSE, Close),
        (IORING_OP_SPLICE, Splice), (IORING_OP_TEE, Splice),
        (IORING_OP_PROVIDE_BUFFERS, Provide), (IORING_OP_FILES_UPDATE, UpdateFiles),
    ]
};

static BY_NUMBER: [Option<Row>; 256] = {
    let (mut table, mut index) = ([None; 256], 0);
    while index < ROWS.len() {
        table[ROWS[index].0 as usize] = Some(ROWS[index].1);
        index += 1;
    }
    table
};

pub fn knows_operation(number: u8) -> bool {
    BY_NUMBER[usize::from(number)].is_some()
}

/// What has been registered with a ring.
#[derive(Default)]
pub struct Resources {
    /// The kernel knows of none of these. An operation on one becomes its ordinary form.
    pub buffers: Option<Vec<Vector>>,
    /// What its table of files leads to, as far as we know.
    files: Vec<Destination>,
    pub provided: Provided,
}

impl Resources {
    /// Takes note of the descriptors that go into the table from slot `first` on.
    pub fn note_files(&mut self, table: &mut dyn Descriptors, first: usize, fds: &[i32]) {
        const SKIP: i32 = -2;
        for (slot, &fd) in (first..).zip(fds).filter(|&(_, &fd)| fd != SKIP) {
            self.note_file(slot, if fd < 0 { Destination::Other } else { table.destination(fd) });
        }
    }

    fn note_file(&mut self, slot: usize, destination: Destination) {
        const MOST_FILES: usize = 1 << 20;
        if destination != Destination::Other && (self.files.len()..MOST_FILES).contains(&slot) {
            self.files.resize(slot + 1, Destination::Other);
        }
        self.files.get_mut(slot).into_iter().for_each(|known| *known = destination);
    }

    pub fn forget_files(&mut self) {
        self.files.clear();
    }
}

/// Turns one submission of the guest's into that for the kernel.
pub struct Translation<'a> {
    pub guest: &'a mut Guest,
    pub table: &'a mut dyn Descriptors,
    pub resources: &'a mut Resources,
    /// The buffers of the reads that it waits for.
    pub earlier: &'a [Rc<Scatter>],
    pub request: &'a mut Request,
}

const UNKNOWN: &str = "what it does to memory is not known";

impl Translation<'_> {
    pub fn translate(&mut self, it: &mut Submission) -> Result<(), Refusal> {
        let row = BY_NUMBER[usize::from(it.operation)]
            .ok_or(Refusal::Denied("an unknown operation", UNKNOWN))?;
        if it.flags & FIXED_FILE == 0 && row != Row::Provide && self.table.is_hidden(it.fd) {
            it.fd = i32::MAX;
        }
        let has_unknown_flags = match row {
            Row::Receive(_) | Row::Send(_) => u32::from(it.priority) & !KNOWN_SOCKET_FLAGS != 0,
            Row::Input(_) | Row::Output(_) => it.attributes != 0,
            Row::Timeout => it.operation_flags & !KNOWN_TIMEOUT_FLAGS != 0,
            _ => false,
        };
        if has_unknown_flags
            || it.flags & SELECTS_BUFFER != 0 && matches!(row, Row::Send(_) | Row::Output(_))
        {
            return Err(Refusal::Denied("an unknown form", UNKNOWN));
        }
        match row {
            Row::Plain => {}
            Row::Reads => self.show(&mut it.address),
            Row::ReadsBoth => {
                [&mut it.address, &mut it.offset].into_iter().for_each(|at| self.show(at))
            }
            Row::Timeout if it.operation == IORING_OP_TIMEOUT_REMOVE as u8 => {
                self.show(&mut it.offset)
            }
            Row::Timeout => self.show(&mut it.address),
            Row::Opens => {
                self.show(&mut it.address);
                if it.operation == IORING_OP_OPENAT2 as u8 {
                    self.show(&mut it.offset);
                }
            }
            Row::Input(shape) => self.input(it, shape, false)?,
            Row::Receive(shape) => self.input(it, shape, it.operation_flags & MSG_TRUNC != 0)?,
            Row::Output(shape) => self.output(it, shape)?,
            Row::Send(shape) => self.send(it, shape)?,
            Row::Accept if it.address == 0 => {}
            Row::Accept => {
                let stated: u32 = self.guest.get(GuestAddr(it.offset)).unwrap_or(0);
                it.address =
                    self.request.structure(self.guest, it.address, stated.min(128).into())?;
                it.offset = self.request.structure(self.guest, it.offset, 4)?;
            }
            Row::Status => {
                self.show(&mut it.address);
                it.offset = self.request.structure(self.guest, it.offset, STATX_SIZE)?;
            }
            Row::Close if it.slot == 0 => self.table.note_closed(it.fd),
            Row::Close => {}
            Row::Splice if self.destination(it) == Destination::Other => {}
            Row::Splice => {
                return Err(Refusal::Denied(
                    "a splice into stdout or stderr",
                    "a replay could not make that output again",
                ));
            }
            Row::Provide => {
                let (name, count) = (
                    [it.buffer, it.offset as u16],
                    u16::try_from(it.fd).map_err(|_| Errno::E2BIG)?,
                );
                it.address = self.resources.provided.provide(
                    self.guest,
                    name,
                    GuestAddr(it.address),
                    it.length.into(),
                    count,
                )?;
            }
            Row::UpdateFiles => self.update_files(it)?,
        }
        if matches!(row, Row::Opens | Row::Accept | Row::Close) && it.slot != 0 {
            self.resources.note_file(it.slot as usize - 1, Destination::Other);
        }
        Ok(())
    }

    /// Points an address at the path or the small structure that the guest has there.
    fn show(&mut self, address: &mut u64) {
        if *address != 0 {
            *address = self.request.inputs(self.guest).pointer_to(GuestAddr(*address).span(PAGE));
        }
    }

    fn destination(&mut self, it: &Submission) -> Destination {
        match it.flags & FIXED_FILE {
            0 => self.table.destination(it.fd),
            _ => self.resources.files.get(it.fd as usize).copied().unwrap_or_default(),
        }
    }

    /// The guest's buffers. An operation on a registered one becomes the `ordinary` one.
    fn vectors(
        &mut self,
        it: &mut Submission,
        shape: Shape,
        ordinary: u8,
    ) -> sys::Result<Vec<Vector>> {
        let single = Vector { start: GuestAddr(it.address), length: it.length.into() };
        if shape == Shape::Vectored {
            return read_vectors(self.guest, single.start, single.length);
        } else if shape == Shape::Fixed {
            let registered =
                self.resources.buffers.as_ref().and_then(|all| all.get(usize::from(it.buffer)));
            let (range, whole) =
                (single.start.span(single.length), registered.ok_or(Errno::EFAULT)?);
            if overlap(&range, &whole.start.span(whole.length)) != range && !range.is_empty() {
                return Err(Errno::EFAULT);
            }
            (it.operation, it.buffer) = (ordinary, 0);
        }
        Ok(alloc::vec![single])
    }

    fn point_at(&mut self, it: &mut Submission, shape: Shape, list: Vec<[u64; 2]>) {
        match shape {
            Shape::Vectored => it.address = self.request.keep(list),
            _ => (it.address, it.length) = (list[0][0], list[0][1] as u32),
        }
    }

    fn input(&mut self, it: &mut Submission, shape: Shape, may_discard: bool) -> sys::Result<()> {
        let selects = it.flags & SELECTS_BUFFER != 0;
        let is_multishot = u32::from(it.priority) & k::IORING_RECV_MULTISHOT != 0;
        match shape {
            // The kernel then puts the name and the control in the buffer that it chooses.
            Shape::Message if selects && is_multishot => self.show(&mut it.address),
            Shape::Message => {
                it.address =
                    self.request.receive(self.guest, GuestAddr(it.address), may_discard, selects)?
            }
            Shape::Vectored if selects => self.show(&mut it.address),
            _ if selects => {}
            _ => {
                let vectors = self.vectors(it, shape, IORING_OP_READ as u8)?;
                // What a linked write takes from here must be the guest's bytes, where none are read.
                let is_sparse = may_discard || it.flags & HARD_LINK != 0;
                let list = self.request.read_into(self.guest, &vectors, is_sparse)?;
                self.point_at(it, shape, list);
            }
        }
        Ok(())
    }

    fn output(&mut self, it: &mut Submission, shape: Shape) -> Result<(), Refusal> {
        let ordinary = if it.operation == IORING_OP_WRITE_FIXED as u8 {
            IORING_OP_WRITE as u8
        } else {
            it.operation
        };
        let (vectors, to) = (self.vectors(it, shape, ordinary)?, self.destination(it));
        let list = self.request.write_from(self.guest, &vectors, to, self.earlier)?;
        self.point_at(it, shape, list);
        Ok(())
    }

    fn send(&mut self, it: &mut Submission, shape: Shape) -> Result<(), Refusal> {
        let is_fixed = u32::from(it.priority) & k::IORING_RECVSEND_FIXED_BUF != 0;
        it.priority &= !(k::IORING_RECVSEND_FIXED_BUF as u16);
        if shape == Shape::Single {
            self.show(&mut it.offset);
            return self.output(it, if is_fixed { Shape::Fixed } else { shape });
        }
        let (mut header, to) =
            (Header::read(self.guest, GuestAddr(it.address))?, self.destination(it));
        header.prepare_to_send(&mut self.request.inputs(self.guest));
        let vectors = read_vectors(self.guest, GuestAddr(header.vectors), header.vector_count)?;
        let list = self.request.write_from(self.guest, &vectors, to, self.earlier)?;
        header.vectors = self.request.keep(list);
        let words: [[u64; 2]; 4] = zerocopy::transmute!(header);
        it.address = self.request.keep(words.into());
        Ok(())
    }

    fn update_files(&mut self, it: &mut Submission) -> Result<(), Refusal> {
        let mut fds = alloc::vec![0i32; it.length.min(1 << 20) as usize];
        self.guest.read(GuestAddr(it.address), fds.as_mut_bytes())?;
        if it.offset as i32 != k::IORING_FILE_INDEX_ALLOC {
            self.resources.note_files(self.table, it.offset as u32 as usize, &fds);
            it.address = self
                .request
                .inputs(self.guest)
                .pointer_to(GuestAddr(it.address).span(4 * u64::from(it.length)));
        } else if fds.iter().any(|&fd| self.table.destination(fd) != Destination::Other) {
            return Err(Refusal::Denied(
                "stdout or stderr in a slot that the kernel chooses",
                "name the slot",
            ));
        } else {
            // The kernel puts the slots in place of the descriptors.
            it.address =
                self.request.structure(self.guest, it.address, 4 * u64::from(it.length))?;
        }
        Ok(())
    }
}
