//! Reads and writes of those entries of `/proc` in which the kernel would show the engine. The
//! descriptor stays the kernel's own, and keeps the position.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::O_WRONLY;
use pinball_engine::sys::{Errno, Sysno};
use pinball_guest::GuestAddr;

use super::remote::{answered, scatter};
use crate::host::card::{self, Card};
use crate::host::files::{self, Fcntl};
use crate::host::ids::Id;
use crate::host::outcome::Outcome;
use crate::host::procfs;
use crate::memory::buffers::{Vector, read_vectors};
use crate::memory::inputs::read_gathered;
use crate::remote::entries;
use crate::remote::exchange::{CAPACITY, Exchange, Question};
use crate::remote::peer::Peer;
use crate::state::Task;
use crate::state::descriptors::{ProcEntry, Target};
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Reply, deny};
use crate::syscalls::row::Call;

/// A longer read or write of `mem` is cut short.
const MOST_AT_ONCE: u64 = 16 << 20;

/// The recorded process that `/proc` knows as `id`.
fn peer_of(task: &mut Task, id: u32) -> Option<Peer> {
    match (procfs::own_number()?, Id::Process.get()) {
        (shown, own) if shown == own => Peer::find(task, id).ok()?,
        // It is the `/proc` of another namespace, in which we can find only ourselves.
        (shown, own) => (shown == id).then_some(Peer { card: Card::own(), pid: own, tid: own }),
    }
}

/// The `read` family.
#[inline]
pub fn read(task: &mut Task, call: &Call) -> Reply {
    let target = task.thread.descriptors().cached(call.fd(0));
    match target {
        Target::Proc(entry, id) => read_entry(task, call, entry, id),
        _ => perform(task, call),
    }
}

#[cold]
fn read_entry(task: &mut Task, call: &Call, entry: ProcEntry, id: u32) -> Reply {
    let ([_, _, count, offset, ..], fd) = (call.arguments, call.fd(0));
    let is_positioned = matches!(call.row.number, Sysno::pread64 | Sysno::preadv)
        || call.row.number == Sysno::preadv2 && offset != u64::MAX;
    let position = if is_positioned { offset } else { files::advance(fd, 0)? };
    if files::fcntl(fd, Fcntl::GetFl, 0)? & O_WRONLY != 0 || (position as i64) < 0 {
        return perform(task, call);
    }
    let vectors = match call.row.number {
        Sysno::read | Sysno::pread64 => {
            alloc::vec![Vector { start: call.address(1), length: count }]
        }
        _ => read_vectors(task.guest(), call.address(1), count)?,
    };
    let wanted =
        vectors.iter().fold(0, |sum: u64, it| sum.saturating_add(it.length)).min(MOST_AT_ONCE);
    let bytes = if entry == ProcEntry::Memory {
        let Some(peer) = peer_of(task, id).filter(|_| wanted != 0) else {
            return perform(task, call);
        };
        let bytes = match card::read_memory(id, position, wanted)
            .filter(|_| !peer.is_in_this_space(task))
        {
            Some(bytes) => bytes,
            None => answered(peer.read(task, GuestAddr(position), wanted, true), Errno::EIO)?,
        };
        Some(bytes).filter(|it| !it.is_empty()).ok_or(Errno::EIO)?
    } else {
        let kept = task.thread.descriptors().texts.remove(&fd).filter(|_| position != 0);
        let Some(text) = kept.or_else(|| text_of(task, fd, entry, id)) else {
            return perform(task, call);
        };
        let rest = text.get(position as usize..).unwrap_or(&[]);
        let bytes = rest[..rest.len().min(wanted as usize)].to_vec();
        task.thread.descriptors().texts.insert(fd, text);
        bytes
    };
    let done = scatter(task.guest(), &vectors, &bytes) as u64;
    if done == 0 && !bytes.is_empty() {
        return Err(Errno::EFAULT.into());
    } else if !is_positioned {
        files::seek(fd, position + done)?;
    }
    Ok(Outcome::of(done))
}

/// `None` if the kernel's text is right, or is the best that can be had.
fn text_of(task: &mut Task, fd: i32, entry: ProcEntry, id: u32) -> Option<Vec<u8>> {
    let peer = peer_of(task, id)?;
    match entry {
        ProcEntry::Stat | ProcEntry::Sizes | ProcEntry::Status => {
            let link = Exchange::links(&task.space).and_then(|links| links.of_thread(id));
            let text = entries::read_whole(fd).ok()?;
            let mut threads = task.space.stacks.occupied();
            let is_ready = peer.is_in_this_space(task)
                && threads.any(|it| it.tid.load(Relaxed) == id && !it.is_blocked.load(Relaxed));
            Some(entries::correct(entry, &text, &peer.card, link, is_ready))
        }
        _ if peer.is_in_this_space(task) => entries::own_text(&mut task.space, entry),
        // The loader has told the kernel where these lie, so the other need not be disturbed.
        ProcEntry::CommandLine | ProcEntry::Environment => None,
        _ => {
            let mut text = Vec::new();
            loop {
                let part = peer
                    .ask(task, Question::Entry { entry, offset: text.len() as u64 }, &[])
                    .ok()?;
                text.extend_from_slice(&part);
                if part.len() < CAPACITY {
                    return Some(text);
                }
            }
        }
    }
}

/// A write to `mem`, which ignores protections.
pub fn write_memory(
    task: &mut Task,
    call: &Call,
    id: u32,
    vectors: &[Vector],
    offset: Option<u64>,
) -> Reply {
    let fd = call.fd(0);
    let Some(peer) = peer_of(task, id).filter(|_| files::is_read_only(fd) == Ok(false)) else {
        // One that we may no longer look into can still be recorded, and could not log the change.
        return match Card::of(id) {
            Err(Errno::EPERM) => deny(
                "a write to /proc/PID/mem",
                Errno::EIO,
                "that process cannot be asked to log it",
            ),
            _ => perform(task, call),
        };
    };
    let position = offset.map_or_else(|| files::advance(fd, 0), Ok)?;
    let bytes = read_gathered(task.guest(), vectors, MOST_AT_ONCE);
    let done = answered(peer.write(task, GuestAddr(position), &bytes, true), Errno::EIO)? as u64;
    if done == 0 && vectors.iter().any(|it| it.length != 0) {
        return Err(if bytes.is_empty() { Errno::EFAULT } else { Errno::EIO }.into());
    } else if offset.is_none() {
        files::seek(fd, position + done)?;
    }
    Ok(Outcome::of(done))
}
