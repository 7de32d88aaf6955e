//! The calls that move bytes without passing them through the guest's memory, or lend its pages.

use alloc::vec::Vec;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{MAX_EVENT_DATA, Standard};
use pinball_guest::{GuestAddr, PAGE};

use super::output::{Data, Writer, output, output_vectors};
use crate::host::files::{self, Fcntl};
use crate::host::outcome::Outcome;
use crate::memory::buffers::read_vectors;
use crate::memory::inputs::{read_gathered, slice};
use crate::state::Task;
use crate::state::descriptors::Target;
use crate::syscalls::perform::{Overlap, make, perform};
use crate::syscalls::reply::{Reply, deny};
use crate::syscalls::row::Call;

/// How much a write to a pipe can take without waiting, once the pipe has any room.
fn sure_room(pipe: i32) -> sys::Result {
    let size = files::fcntl(pipe, Fcntl::GetPipeSize, 0)?;
    Ok(if files::unread_bytes(pipe)? == 0 { size.into() } else { PAGE })
}

/// `vmsplice` would lend the guest's pages to the pipe, and copying them is one of the things that it
/// may do. Unlike a write, it returns with what fits.
pub fn vmsplice(task: &mut Task, call: &Call) -> Reply {
    let ([_, _, count, flags, ..], fd) = (call.arguments, call.fd(0));
    if files::is_read_only(fd)? {
        return perform(task, call);
    }
    let vectors = read_vectors(task.guest(), call.address(1), count)?;
    if vectors.iter().all(|vector| vector.length == 0) {
        return perform(task, call);
    }
    let (vectors, target) =
        (slice(&vectors, 0, sure_room(fd)?), task.thread.descriptors().target(fd));
    if flags as u32 & k::SPLICE_F_NONBLOCK != 0 && !files::is_ready(fd, k::POLLOUT) {
        return Err(Errno::EAGAIN.into());
    } else if let Target::Standard(stream) = target {
        return output_vectors(task, stream, &vectors, Writer::to(fd));
    }
    let bytes = Some(read_gathered(task.guest(), &vectors, u64::MAX)).filter(|it| !it.is_empty());
    let overlap = Overlap::of(task, call.row, fd);
    Ok(Writer::to(fd).write(task, &bytes.ok_or(Errno::EFAULT)?, overlap))
}

/// `sendfile`, `splice`, `copy_file_range` and `tee`. Bytes that reach stdout in this way are in no
/// guest memory, so they pass through ours and are stored.
pub fn transfer(task: &mut Task, call: &Call) -> Reply {
    let [a, b, c, d, e, _] = call.arguments;
    let (from, position, to, has_destination, length) = match call.row.number {
        Sysno::sendfile => (b as i32, c, a as i32, false, d),
        Sysno::tee => (a as i32, 0, b as i32, true, c),
        _ => (a as i32, b, c as i32, d != 0, e),
    };
    let target = task.thread.descriptors().target(to);
    let Target::Standard(stream) = target else { return perform(task, call) };
    if has_destination {
        let what = "tee, or a copy to an offset, into stdout or stderr";
        return deny(what, Errno::EINVAL, "a replay could not make that output again");
    }
    let position = (position != 0).then_some(GuestAddr(position));
    let offset = match position {
        Some(position) => Some(task.guest().get::<u64>(position)?),
        None => files::advance(from, 0).ok(),
    };
    let mut bytes = alloc::vec![0; length.min(MAX_EVENT_DATA as u64) as usize];
    let number = if offset.is_some() { Sysno::pread64 } else { Sysno::read };
    let reading =
        [from as u64, sys::output(&mut *bytes), bytes.len() as u64, offset.unwrap_or(0), 0, 0];
    // SAFETY: the call writes inside `bytes`.
    let read = unsafe { make(task, number, &reading, Overlap::blocking(task)) };
    let Some(got @ 1..) = read.value() else { return Ok(read) };
    bytes.truncate(got as usize);
    let Some(offset) = offset else { return output_all(task, stream, to, &bytes) };
    let outcome = output(task, stream, Writer::to(to), |_| Ok(Data { places: Vec::new(), bytes }))?;
    let done = outcome.value().unwrap_or(0);
    match position {
        Some(position) => task.guest().put(position, &(offset + done))?,
        None => _ = files::advance(from, done)?,
    }
    Ok(outcome)
}

/// Bytes that have left a pipe cannot go back, so signals wait until all of them are written.
fn output_all(task: &mut Task, stream: Standard, fd: i32, bytes: &[u8]) -> Reply {
    let mailbox = task.thread.mailbox;
    task.hold_off_signals();
    let (mut last, mut done, mut must_detach, mut has_rung) = (Outcome::ZERO, 0, false, false);
    while done < bytes.len()
        && (last.value().is_some() || last.is(Errno::EAGAIN) || mailbox.has_mail())
    {
        task.thread.held.extend(core::iter::from_fn(|| mailbox.take_signal()));
        must_detach |= mailbox.take_detach_request();
        has_rung |= mailbox.take_doorbell();
        let rest = Data { places: Vec::new(), bytes: bytes[done..].to_vec() };
        last = output(task, stream, Writer::to(fd), |_| Ok(rest))?;
        done += last.value().unwrap_or(0) as usize;
    }
    if must_detach {
        mailbox.request_detach();
    }
    if has_rung {
        mailbox.note_doorbell();
    }
    mailbox.set_mask(task.thread.mask);
    Ok(if done == 0 { last } else { Outcome::of(done as u64) })
}
