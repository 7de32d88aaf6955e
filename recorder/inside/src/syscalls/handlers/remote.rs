//! The ways to reach a process's memory by its id: `process_vm_readv`, `process_vm_writev`, and
//! writes to `/proc/PID/mem`. A process may write only its own, since no other could log the change.

use pinball_engine::sys::{Errno, Sysno};
use pinball_guest::GuestAddr;

use crate::host::files;
use crate::host::ids::Id;
use crate::host::outcome::Outcome;
use crate::memory::Guest;
use crate::state::Task;
use crate::syscalls::buffers::{Vector, read_vectors};
use crate::syscalls::inputs::read_gathered;
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Reply, deny};
use crate::syscalls::row::Call;

/// A longer write to `/proc/self/mem` is cut short.
const MOST_AT_ONCE: u64 = 16 << 20;

pub fn deny_write(what: &str) -> Reply {
    deny(what, Errno::EPERM, "that process could not log the change")
}

pub fn process_vm(task: &mut Task, call: &Call) -> Reply {
    let [pid, _, local_count, _, remote_count, flags] = call.arguments;
    let is_writing = call.row.number == Sysno::process_vm_writev;
    match (pid as u32 == Id::Process.get() || pid as u32 == task.thread.tid, is_writing) {
        _ if flags != 0 => return Err(Errno::EINVAL.into()),
        (false, false) => return perform(task, call),
        (false, true) => return deny_write("process_vm_writev to another process"),
        (true, _) => {}
    }
    let guest = task.guest();
    let local = read_vectors(guest, call.address(1), local_count)?;
    let remote = read_vectors(guest, call.address(3), remote_count)?;
    let (from, to) = if is_writing { (local, remote) } else { (remote, local) };
    let (bytes, mut done) = (read_gathered(guest, &from, u64::MAX), 0);
    for Vector { start, length } in &to {
        let part = &bytes[done..][..(bytes.len() - done).min(*length as usize)];
        if guest.write(*start, part).is_err() {
            break;
        }
        done += part.len();
    }
    let has_any = |vectors: &[Vector]| vectors.iter().any(|it| it.length != 0);
    if done == 0 && has_any(&from) && has_any(&to) {
        Err(Errno::EFAULT.into())
    } else {
        Ok(Outcome::of(done as u64))
    }
}

/// A write to `/proc/self/mem`, which ignores protections.
pub fn write_own_memory(
    guest: &mut Guest,
    fd: i32,
    vectors: &[Vector],
    offset: Option<u64>,
) -> Reply {
    let bytes = read_gathered(guest, vectors, MOST_AT_ONCE);
    guest.force(GuestAddr(offset.map_or_else(|| files::advance(fd, 0), Ok)?), &bytes)?;
    files::advance(fd, if offset.is_none() { bytes.len() as u64 } else { 0 })?;
    Ok(Outcome::of(bytes.len() as u64))
}
