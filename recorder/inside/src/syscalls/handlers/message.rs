//! `sendmsg`, `recvmsg` and their forms for many messages, whose buffers are named inside headers.

use alloc::vec::Vec;
use core::mem::offset_of;

use linux_raw_sys::general::UIO_MAXIOV;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;

use super::output::{Writer, output_vectors};
use crate::host::outcome::Outcome;
use crate::memory::Guest;
use crate::memory::buffers::{Buffer, Use, read_vectors};
use crate::memory::message::{Header, Lent};
use crate::state::Task;
use crate::state::descriptors::Target;
use crate::syscalls::perform::{Overlap, inputs, make, may_discard};
use crate::syscalls::reply::Reply;
use crate::syscalls::row::Call;

fn is_batch(call: &Call) -> bool {
    matches!(call.row.number, Sysno::sendmmsg | Sysno::recvmmsg)
}

/// Where the guest has a field of one of its headers.
fn field(call: &Call, message: usize, offset: usize) -> GuestAddr {
    call.address(1).wrapping_add((size_of::<Header>() * message + offset) as u64)
}

fn read_headers(guest: &mut Guest, call: &Call) -> sys::Result<Vec<Header>> {
    let count = if is_batch(call) { (call.arguments[2] as u32).min(UIO_MAXIOV) } else { 1 };
    (0..count as usize).map(|index| Header::read(guest, field(call, index, 0))).collect()
}

/// How many messages a result stands for.
fn completed(call: &Call, outcome: Outcome) -> usize {
    outcome.value().map_or(0, |result| if is_batch(call) { result as usize } else { 1 })
}

pub fn send(task: &mut Task, call: &Call) -> Reply {
    let (mut headers, mut arguments) = (read_headers(task.guest(), call)?, call.arguments);
    headers.iter_mut().for_each(|header| header.prepare_to_send(&mut inputs(task)));
    let target = task.thread.descriptors().target(call.fd(0));
    // Output goes one message at a time, which is all that a batch promises.
    if let (Target::Standard(stream), Some(&first)) = (target, headers.first()) {
        let vectors = read_vectors(task.guest(), GuestAddr(first.vectors), first.vector_count)?;
        let [header @ .., _]: [u64; 8] = zerocopy::transmute!(first);
        let (fd, flags) = (arguments[0], arguments[if is_batch(call) { 3 } else { 2 }]);
        let outcome =
            output_vectors(task, stream, &vectors, Writer::Message { fd, header, flags })?;
        let Some(length) = outcome.value().filter(|_| is_batch(call)) else { return Ok(outcome) };
        task.guest().put(field(call, 0, offset_of!(Header, length)), &(length as u32))?;
        return Ok(Outcome::Returned(1));
    }
    let mut lists = Vec::new();
    for header in &mut headers {
        let list = inputs(task).gather(GuestAddr(header.vectors), header.vector_count)?;
        header.vectors = sys::input(&**lists.push_mut(list));
    }
    arguments[1] = sys::output(&mut *headers);
    // SAFETY: the call writes only to our copy of the headers.
    let outcome =
        unsafe { make(task, call.row.number, &arguments, Overlap::of(task, call.row, call.fd(0))) };
    for (index, header) in
        headers.iter().enumerate().take(completed(call, outcome)).filter(|_| is_batch(call))
    {
        task.guest().put(field(call, index, offset_of!(Header, length)), &header.length)?;
    }
    Ok(outcome)
}

pub fn receive(task: &mut Task, call: &Call) -> Reply {
    let (mut headers, mut arguments) = (read_headers(task.guest(), call)?, call.arguments);
    let overlap = Overlap::of(task, call.row, call.fd(0));
    let how = Use { overlaps: overlap.is_possible(), is_sparse: may_discard(call.row, &arguments) };
    let guest = task.guest();
    let lent =
        headers.iter_mut().map(|it| Lent::new(guest, it, how)).collect::<sys::Result<Vec<_>>>()?;
    let timeout = if is_batch(call) { call.address(4) } else { GuestAddr::NULL };
    let timeout = Buffer::lend(guest, timeout, 16, Use { is_sparse: true, ..how })?;
    (arguments[1], arguments[4]) = (sys::output(&mut *headers), timeout.pointer());
    // SAFETY: the call writes to our copy of the headers, and to what has been lent.
    let (outcome, guest) =
        (unsafe { make(task, call.row.number, &arguments, overlap) }, task.guest());
    let done = completed(call, outcome);
    for (index, (header, lent)) in headers.iter().zip(&lent).enumerate().take(done) {
        let length =
            if is_batch(call) { header.length.into() } else { outcome.value().unwrap_or(0) };
        let at = |offset| field(call, index, offset);
        // SAFETY: the length says how much was written, unless the data may have been discarded.
        unsafe { lent.collect(guest, (at(0), header), length, how.is_sparse) }?;
        if is_batch(call) {
            guest.put(at(offset_of!(Header, length)), &header.length)?;
        }
    }
    // A batch that ends early may have met a fault in its next message.
    if let Some(next) =
        lent.get(done).filter(|it| outcome.is(Errno::EFAULT) || done != 0 && it.data.is_cut())
    {
        next.collect_changes(guest)?;
    }
    timeout.collect_changes(guest)?;
    Ok(outcome)
}
