//! The commands of `io_uring_register`.

use alloc::vec::Vec;

use linux_raw_sys::io_uring as k;
use pinball_engine::memory::WRITE;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::{GuestAddr, PAGE};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::operations::knows_operation;
use super::request::{Descriptors, Refusal};
use super::ring::Ring;
use crate::memory::Guest;
use crate::memory::buffers::Vector;

const MOST_BUFFERS: u32 = 1 << 14;
const LARGEST_BUFFER: u64 = 1 << 30;
const MOST_FILES: u32 = 1 << 20;

/// What is left to do for a command.
pub enum Registration {
    /// Nothing: this is its result.
    Done(u64),
    /// The kernel is to get it, and writes so many bytes through its pointer.
    PassOn { written: u32 },
    /// The kernel is to get this structure in place of the guest's. The call may block.
    Cancel([u64; 8]),
}

fn array<T: FromBytes + IntoBytes + Clone>(
    guest: &mut Guest,
    address: u64,
    count: u32,
) -> sys::Result<Vec<T>> {
    let mut all = alloc::vec![T::new_zeroed(); count as usize];
    guest.read(GuestAddr(address), all.as_mut_bytes()).map(|()| all)
}

/// A null `address` stands for as many empty slots.
fn read_buffers(
    guest: &mut Guest,
    address: u64,
    count: u32,
    tags: u64,
) -> Result<Vec<Vector>, Refusal> {
    if count == 0 || count > MOST_BUFFERS {
        return Err(Errno::EINVAL.into());
    } else if tags != 0 && array::<u64>(guest, tags, count)?.iter().any(|&tag| tag != 0) {
        return Err(Refusal::Denied(
            "a registered buffer with a tag",
            "the kernel does not hold the buffer",
        ));
    } else if address == 0 {
        return Ok(alloc::vec![Vector::new_zeroed(); count as usize]);
    }
    let buffers: Vec<Vector> = array(guest, address, count)?;
    let mut is_valid = |it: &Vector| match (it.start.0, it.length) {
        (0, length) => length == 0,
        (_, 1..=LARGEST_BUFFER) => {
            guest.extent(&it.start.span(it.length), WRITE).end - it.start == it.length
        }
        _ => false,
    };
    if buffers.iter().all(&mut is_valid) { Ok(buffers) } else { Err(Errno::EFAULT.into()) }
}

pub fn register(
    ring: &mut Ring,
    guest: &mut Guest,
    table: &mut dyn Descriptors,
    arguments: [u64; 4],
) -> Result<Registration, Refusal> {
    use k::io_uring_register_op::*;
    let [fd, command, pointer, count] = arguments;
    let (count, resources) = (count as u32, &mut ring.resources);
    let is = |known: k::io_uring_register_op| command as u32 == known as u32;
    // SAFETY: each caller below passes our own memory, of the size that its command takes.
    let call = |pointer: u64| unsafe {
        sys::call(Sysno::io_uring_register, [fd, command, pointer, count.into()])
    };
    let pass_on = Ok(Registration::PassOn { written: 0 });

    if is(IORING_REGISTER_BUFFERS) || is(IORING_REGISTER_BUFFERS2) {
        let [number, _, address, tags] = match is(IORING_REGISTER_BUFFERS) {
            true => [count.into(), 0, Some(pointer).filter(|&it| it != 0).ok_or(Errno::EFAULT)?, 0],
            false => guest.get::<[u64; 4]>(GuestAddr(pointer))?,
        };
        resources.buffers.as_ref().map_or(Ok(()), |_| Err(Errno::EBUSY))?;
        resources.buffers = Some(read_buffers(guest, address, number as u32, tags)?);
    } else if is(IORING_REGISTER_BUFFERS_UPDATE) {
        let [first, address, tags, number]: [u64; 4] = guest.get(GuestAddr(pointer))?;
        let known = resources.buffers.as_mut().ok_or(Errno::ENXIO)?;
        let slots = known
            .get_mut(first as usize..)
            .and_then(|it| it.get_mut(..number as usize))
            .ok_or(Errno::EINVAL)?;
        slots.copy_from_slice(&read_buffers(guest, address, number as u32, tags)?);
        return Ok(Registration::Done(number));
    } else if is(IORING_UNREGISTER_BUFFERS) {
        resources.buffers.take().ok_or(Errno::ENXIO)?;
    } else if is(IORING_REGISTER_FILES)
        || is(IORING_REGISTER_FILES2)
        || is(IORING_REGISTER_FILES_UPDATE)
        || is(IORING_REGISTER_FILES_UPDATE2)
    {
        let (first, address, number) = match guest.get::<[u64; 2]>(GuestAddr(pointer)) {
            _ if is(IORING_REGISTER_FILES) => (0, pointer, count),
            Ok([number, _]) if is(IORING_REGISTER_FILES2) => {
                (0, guest.get(GuestAddr(pointer + 16))?, number as u32)
            }
            Ok([first, address]) if is(IORING_REGISTER_FILES_UPDATE) => (first, address, count),
            Ok([first, address]) => (first, address, guest.get(GuestAddr(pointer + 24))?),
            Err(errno) => return Err(errno.into()),
        };
        let fds: Vec<i32> = array(guest, address, number.min(MOST_FILES)).unwrap_or_default();
        if fds.iter().any(|&fd| table.is_hidden(fd)) {
            return Err(Errno::EBADF.into());
        }
        resources.note_files(table, first as u32 as usize, &fds);
        return pass_on;
    } else if is(IORING_UNREGISTER_FILES) {
        resources.forget_files();
        return pass_on;
    } else if is(IORING_REGISTER_PROBE) {
        probe(guest, GuestAddr(pointer), count, call)?;
    } else if is(IORING_REGISTER_PBUF_RING) {
        const KERNELS_MEMORY: u64 = 1 << 48;
        let [address, sizes, rest @ ..]: [u64; 5] = guest.get(GuestAddr(pointer))?;
        let address = (sizes & KERNELS_MEMORY == 0).then_some(GuestAddr(address));
        if sizes >> 49 != 0 {
            return Err(Refusal::Denied(
                "a ring of buffers that are used bit by bit",
                "the kernel would write to it",
            ));
        } else if address.is_some_and(|it| it.0 % PAGE != 0) {
            return Err(Errno::EINVAL.into());
        }
        address.map(|it| guest.get::<u64>(it)).transpose()?;
        let ring = ((sizes >> 32) as u16, address, sizes as u32);
        let tell =
            |real| call(sys::input(&[real, sizes & !KERNELS_MEMORY, rest[0], rest[1], rest[2]]));
        resources.provided.add_ring(guest, ring, tell)?;
    } else if is(IORING_UNREGISTER_PBUF_RING) {
        let request: [u64; 5] = guest.get(GuestAddr(pointer))?;
        call(sys::input(&request))?;
        resources.provided.remove_ring((request[1] >> 32) as u16);
    } else if is(IORING_REGISTER_SYNC_CANCEL) {
        let mut request: [u64; 8] = guest.get(GuestAddr(pointer))?;
        let flags = (request[1] >> 32) as u32;
        ring.aim(fd as i32, &mut request[0], flags);
        return Ok(Registration::Cancel(request));
    } else {
        return other(command as u32);
    }
    Ok(Registration::Done(0))
}

/// The commands that need nothing of us.
fn other(command: u32) -> Result<Registration, Refusal> {
    use k::io_uring_register_op::*;
    #[rustfmt::skip]
    const WRITTEN: [(k::io_uring_register_op, u32); 12] = [
        (IORING_REGISTER_EVENTFD, 0), (IORING_REGISTER_EVENTFD_ASYNC, 0), (IORING_UNREGISTER_EVENTFD, 0),
        (IORING_REGISTER_PERSONALITY, 0), (IORING_UNREGISTER_PERSONALITY, 0), (IORING_REGISTER_ENABLE_RINGS, 0),
        (IORING_REGISTER_IOWQ_AFF, 0), (IORING_UNREGISTER_IOWQ_AFF, 0), (IORING_REGISTER_IOWQ_MAX_WORKERS, 8),
        (IORING_REGISTER_FILE_ALLOC_RANGE, 0), (IORING_REGISTER_PBUF_STATUS, 40), (IORING_REGISTER_CLOCK, 0),
    ];
    let known = WRITTEN.into_iter().find(|&(known, _)| known as u32 == command);
    let refusal = Refusal::Denied("an unknown command", "what it does is not known");
    known.map(|(_, written)| Registration::PassOn { written }).ok_or(refusal)
}

/// Shows only the operations that both the kernel and we know.
fn probe(
    guest: &mut Guest,
    address: GuestAddr,
    count: u32,
    call: impl Fn(u64) -> sys::Result,
) -> sys::Result<()> {
    // A header of two words, and then a word for each operation: its number, and flags from bit 16 on.
    let mut words: Vec<u64> =
        array(guest, address.0, 2 + Some(count).filter(|&it| it <= 256).ok_or(Errno::EINVAL)?)?;
    call(sys::output(&mut *words))?;
    words[2..]
        .iter_mut()
        .filter(|word| !knows_operation(**word as u8))
        .for_each(|word| *word &= 0xffff);
    guest.write(address, words.as_bytes())
}
