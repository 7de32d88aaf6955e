//! Writes to the recording's stdout and stderr.
//!
//! A replay makes their bytes again, so only their place in memory and their order among all
//! processes are logged. The intent is logged before the write and the result after, so a process
//! that is killed in between loses no output.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{Kind, OutputData, Span, Standard};
use pinball_link::FileSlot;
use zerocopy::IntoBytes;

use super::proc_files;
use crate::host::files;
use crate::host::outcome::Outcome;
use crate::log::output_lock::OutputLock;
use crate::memory::Guest;
use crate::memory::buffers::{Vector, read_vectors};
use crate::memory::inputs::{read_gathered, slice};
use crate::memory::own_writes::ShadowedFile;
use crate::state::Task;
use crate::state::descriptors::{ProcEntry, Target};
use crate::syscalls::perform::{Overlap, inputs, make, perform};
use crate::syscalls::reply::Reply;
use crate::syscalls::row::Call;

/// A longer write goes out in parts of this size.
const MOST_AT_ONCE: u64 = 16 << 20;

/// Some output: its bytes, and where the guest has them. With no place, the bytes are stored.
pub struct Data {
    pub places: Vec<Vector>,
    pub bytes: Vec<u8>,
}

/// A call that reads our copy of the bytes and writes no memory.
#[derive(Clone, Copy)]
pub enum Writer {
    /// It takes the bytes as its second and third arguments, which are filled in.
    Plain(Sysno, [u64; 6]),
    /// `sendmsg`, with a `msghdr` whose vector is filled in.
    Message { fd: u64, header: [u64; 7], flags: u64 },
}

impl Writer {
    pub fn to(fd: i32) -> Self {
        Self::Plain(Sysno::write, [fd as u64, 0, 0, 0, 0, 0])
    }

    pub fn write(self, task: &mut Task, bytes: &[u8], overlap: Overlap) -> Outcome {
        let (vector, message);
        let (number, arguments) = match self {
            Self::Plain(number, [fd, _, _, d, e, f]) => {
                (number, [fd, sys::input(bytes), bytes.len() as u64, d, e, f])
            }
            Self::Message {
                fd,
                header: [name, name_length, _, _, control, control_length, _],
                flags,
            } => {
                vector = [sys::input(bytes), bytes.len() as u64];
                message = [name, name_length, sys::input(&vector), 1, control, control_length, 0];
                (Sysno::sendmsg, [fd, sys::input(&message), flags, 0, 0, 0])
            }
        };
        // SAFETY: the kernel only reads.
        unsafe { make(task, number, &arguments, overlap) }
    }
}

/// Makes one output. `describe` is called with the destination locked and no other thread running.
pub fn output(
    task: &mut Task,
    stream: Standard,
    writer: Writer,
    describe: impl FnOnce(&mut Guest) -> sys::Result<Data>,
) -> Reply {
    let (control, [out, error]) = (task.space.guest.log.control, task.space.settings.destinations);
    let word = &control.output_locks[usize::from(stream == Standard::Error && out != error)];
    let (tid, mailbox) = (task.thread.tid, task.thread.mailbox);
    task.guest().note_arrival();
    // SAFETY: the sleep does not use the heap.
    let locked = OutputLock::take(word, tid, mailbox, |sleep| unsafe { task.without_turn(sleep) });
    let Some(lock) = locked else { return Ok(Outcome::NotStarted) };
    let guest = task.guest();
    let Data { places, bytes } = describe(guest)?;
    let data = match places[..] {
        [] => OutputData::Inline(&bytes),
        [Vector { start, length }] => OutputData::Memory(Span { start: start.0, length }),
        _ => OutputData::Scattered(places.as_bytes()),
    };
    let intent = Kind::Output { sequence: control.next_output.fetch_add(1, Relaxed), stream, data };
    guest.log.inlined_event(&guest.machine.cpu, intent, (!places.is_empty()).then_some(&bytes));
    let overlap = Overlap::blocking(task);
    let outcome = writer.write(task, &bytes, overlap);
    // The lock is held until we have the turn back: a replay sends outputs on in the order of their results.
    drop(lock);
    task.guest().log_event(Kind::Written(outcome.value().unwrap_or(0)));
    Ok(outcome)
}

/// Writes the guest's memory.
pub fn output_vectors(
    task: &mut Task,
    stream: Standard,
    vectors: &[Vector],
    mut writer: Writer,
) -> Reply {
    let (total, mut done) = (vectors.iter().fold(0u64, |sum, it| sum.saturating_add(it.length)), 0);
    loop {
        let describe = |guest: &mut Guest| {
            let bytes = read_gathered(guest, &slice(vectors, done, MOST_AT_ONCE), MOST_AT_ONCE);
            let places = slice(vectors, done, bytes.len() as u64);
            if bytes.is_empty() && total != 0 {
                Err(Errno::EFAULT)
            } else {
                Ok(Data { places, bytes })
            }
        };
        let reply = output(task, stream, writer, describe);
        let written = reply.as_ref().ok().and_then(|outcome| outcome.value()).unwrap_or(0);
        if written < MOST_AT_ONCE || done + written == total {
            return if done == 0 { reply } else { Ok(Outcome::of(done + written)) };
        }
        done += written;
        match &mut writer {
            Writer::Plain(Sysno::pwrite64, [.., offset, _, _]) => *offset += written,
            // Descriptors are sent once.
            Writer::Message { header: [.., control_length, _], .. } => *control_length = 0,
            Writer::Plain(..) => {}
        }
    }
}

/// The `write` family, and `sendto`.
pub fn write(task: &mut Task, call: &Call) -> Reply {
    let target = task.thread.descriptors().target(call.fd(0));
    match target {
        Target::Standard(stream) => write_standard(task, call, stream),
        Target::File(file) => write_file(task, call, file),
        Target::Proc(ProcEntry::Memory, id) => {
            let vectors = buffers_of(task.guest(), call)?;
            proc_files::write_memory(task, call, id, &vectors, offset_of(call))
        }
        _ => perform(task, call),
    }
}

fn write_standard(task: &mut Task, call: &Call, stream: Standard) -> Reply {
    let (vectors, mut arguments) = (buffers_of(task.guest(), call)?, call.arguments);
    let number = match call.row.number {
        Sysno::sendto => {
            arguments[4] = inputs(task).pointer_to(call.address(4).span(arguments[5] & 0xff));
            Sysno::sendto
        }
        _ if offset_of(call).is_some() => Sysno::pwrite64,
        _ => Sysno::write,
    };
    output_vectors(task, stream, &vectors, Writer::Plain(number, arguments))
}

fn write_file(task: &mut Task, call: &Call, file: FileSlot) -> Reply {
    let (outcome, guest) = (perform(task, call)?, task.guest());
    if let Some(length) = outcome.value()
        && let Some(shadowed) = ShadowedFile::find(guest, file)
        && let Some(mut offset) =
            offset_of(call).or_else(|| files::advance(call.fd(0), 0).ok()?.checked_sub(length))
    {
        if call.row.gathers.is_none() {
            shadowed.follow_write(guest, Vector { start: call.address(1), length }, offset);
        } else if let Ok(buffers) = buffers_of(guest, call) {
            for buffer in slice(&buffers, 0, length) {
                shadowed.follow_write(guest, buffer, offset);
                offset += buffer.length;
            }
        }
    }
    Ok(outcome)
}

fn buffers_of(guest: &mut Guest, call: &Call) -> sys::Result<Vec<Vector>> {
    match call.row.gathers {
        Some(_) => read_vectors(guest, call.address(1), call.arguments[2]),
        None => Ok(alloc::vec![Vector { start: call.address(1), length: call.arguments[2] }]),
    }
}

/// `None` for a call that writes at its descriptor's position.
fn offset_of(call: &Call) -> Option<u64> {
    let offset = call.arguments[3];
    let is_positioned = matches!(call.row.number, Sysno::pwrite64 | Sysno::pwritev)
        || call.row.number == Sysno::pwritev2 && offset != u64::MAX;
    is_positioned.then_some(offset)
}
