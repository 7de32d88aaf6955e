//! `process_vm_readv` and `process_vm_writev`. A recorded process is asked to do its own part.

use pinball_engine::memory::WRITE;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;

use crate::host::outcome::Outcome;
use crate::memory::Guest;
use crate::memory::buffers::{Vector, read_vectors};
use crate::memory::inputs::{read_gathered, slice};
use crate::remote::peer::{self, Peer};
use crate::state::Task;
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Failure, Reply, deny};
use crate::syscalls::row::Call;

/// The bytes that we hold at one time.
const MOST_AT_ONCE: u64 = 16 << 20;

/// Turns the failure of a question into the guest's error, which is `errno` if the kernel has none.
pub fn answered<T>(answer: sys::Result<T>, errno: Errno) -> Result<T, Failure> {
    match answer {
        Err(peer::STOPPED) => deny(
            "a use of a stopped process's memory or limits",
            errno,
            "it must run to log that; continue it first",
        ),
        other => Ok(other?),
    }
}

pub fn process_vm(task: &mut Task, call: &Call) -> Reply {
    let [pid, _, local_count, _, remote_count, flags] = call.arguments;
    let is_writing = call.row.number == Sysno::process_vm_writev;
    if flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let local = read_vectors(task.guest(), call.address(1), local_count)?;
    if local.iter().all(|vector| vector.length == 0) {
        return Ok(Outcome::ZERO);
    } else if local.iter().any(|it| it.length.cast_signed() < 0) {
        return Err(Errno::EINVAL.into());
    } else if local.iter().any(|it| it.start.saturating_add(it.length) > GuestAddr::USER_END) {
        return Err(Errno::EFAULT.into());
    }
    // Of this count alone, the kernel looks at all bits.
    let remote_count = remote_count.min(u32::MAX.into());
    let remote = read_vectors(task.guest(), call.address(3), remote_count)?;
    let total = |vectors: &[Vector]| {
        let sum = vectors.iter().try_fold(0i64, |sum, it| sum.checked_add_unsigned(it.length));
        sum.map(|sum| sum as u64).ok_or(Errno::EINVAL)
    };
    let wanted = total(&local)?.min(total(&remote)?);
    if wanted == 0 {
        return Ok(Outcome::ZERO);
    }
    let Some(peer) = Peer::find(task, pid as u32)? else { return perform(task, call) };
    // The kernel reads what is not hidden, without disturbing the other process.
    if !is_writing && !peer.is_in_this_space(task) {
        let outcome = perform(task, call)?;
        if outcome == Outcome::of(wanted) || outcome == Outcome::NotStarted {
            return Ok(outcome);
        }
    }
    let mut done = 0;
    while let Some(&Vector { start, length }) =
        slice(&remote, done, (wanted - done).min(MOST_AT_ONCE)).first()
    {
        let here = slice(&local, done, length);
        let moved = if is_writing {
            let bytes = read_gathered(task.guest(), &here, length);
            peer.write(task, start, &bytes, false)
        } else {
            peer.read(task, start, length, false).map(|bytes| scatter(task.guest(), &here, &bytes))
        };
        let moved = answered(moved, Errno::EFAULT)? as u64;
        done += moved;
        if moved < length {
            break;
        }
    }
    if done == 0 { Err(Errno::EFAULT.into()) } else { Ok(Outcome::of(done)) }
}

/// Writes bytes to vectors, and returns how many came before a fault.
pub fn scatter(guest: &mut Guest, vectors: &[Vector], bytes: &[u8]) -> usize {
    let mut done = 0;
    for Vector { start, length } in slice(vectors, 0, bytes.len() as u64) {
        let writable = guest.extent(&start.span(length), WRITE).end - start;
        if guest.write(start, &bytes[done..][..writable as usize]).is_ok() {
            done += writable as usize;
        }
        if writable < length {
            break;
        }
    }
    done
}
