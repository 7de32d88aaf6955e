//! `ioctl`, and the requests whose argument says how much they write, or where.

use alloc::format;

use linux_raw_sys::ioctl::{FICLONE, FICLONERANGE, FIDEDUPERANGE, FS_IOC_FIEMAP, SIOCGIFCONF};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::GuestAddr;

use super::control::UNKNOWN;
use super::requests;
use crate::host::files;
use crate::host::outcome::Outcome;
use crate::memory::buffers::{Buffer, Use};
use crate::state::Task;
use crate::state::descriptors::Target;
use crate::syscalls::perform::{Overlap, make, perform_with};
use crate::syscalls::reply::{Reply, deny};
use crate::syscalls::row::{Call, Len};

const SIOCETHTOOL: u32 = 0x8946;
/// How these requests use the buffer that their argument points to.
const NESTED: Use = Use { overlaps: false, is_sparse: true };

pub fn ioctl(task: &mut Task, call: &Call) -> Reply {
    let (fd, argument) = (call.fd(0), call.address(2));
    // A header and then an array, whose length is in the header.
    let list = |header: u32, count: u32, each: u32| {
        call.row.always_writes(2, Len::Fixed(count.saturating_mul(each).saturating_add(header)))
    };
    let row = match call.arguments[1] as u32 {
        SIOCGIFCONF => return list_interfaces(task, call),
        SIOCETHTOOL => return ask_driver(task, call),
        // Into a pipe or a terminal, the kernel refuses it.
        FICLONE | FICLONERANGE
            if matches!(task.thread.descriptors().target(fd), Target::Standard(_))
                && files::is_regular(&files::status(fd)?) =>
        {
            let why = "a replay could not make that output again";
            return deny("FICLONE into stdout or stderr", Errno::EOPNOTSUPP, why);
        }
        FS_IOC_FIEMAP => list(32, task.guest().get(argument.wrapping_add(24))?, 56),
        FIDEDUPERANGE => list(24, task.guest().get::<u16>(argument.wrapping_add(16))?.into(), 32),
        request => match requests::effects(request) {
            Some((0, true)) => call.row.may_block(),
            Some((0, false)) => *call.row,
            Some((bytes, _)) => call.row.writes(2, Len::Fixed(bytes)),
            None => {
                files::status(fd)?;
                return deny(&format!("ioctl {request:#x}"), Errno::ENOTTY, UNKNOWN);
            }
        },
    };
    perform_with(task, &row, call.arguments)
}

/// Makes a request with our copy of its argument, whose pointer can then lead to scratch.
///
/// # Safety
/// The request must write only to `argument` and to buffers that have been lent.
unsafe fn ask_with(task: &mut Task, call: &Call, argument: &mut [u64]) -> Outcome {
    let [fd, request, ..] = call.arguments;
    // SAFETY: the caller's promise.
    unsafe { make(task, Sysno::ioctl, &[fd, request, sys::output(argument), 0, 0, 0], Overlap::No) }
}

fn list_interfaces(task: &mut Task, call: &Call) -> Reply {
    let [length, list]: [u64; 2] = task.guest().get(call.address(2))?;
    let buffer = Buffer::lend(task.guest(), GuestAddr(list), u64::from(length as u32), NESTED)?;
    let mut header = [length, buffer.pointer()];
    // SAFETY: the header names the buffer, and no more than its length is written.
    let (outcome, guest) = (unsafe { ask_with(task, call, &mut header) }, task.guest());
    if outcome.value().is_some() {
        // SAFETY: the buffer is sparse.
        unsafe { buffer.collect_start(guest, u64::from(header[0] as u32)) }?;
        guest.put(call.address(2), &(header[0] as u32))?;
    } else {
        buffer.collect_changes(guest)?;
    }
    Ok(outcome)
}

/// The questions of `ethtool` that libraries ask to learn a link's speed and driver.
fn ask_driver(task: &mut Task, call: &Call) -> Reply {
    let guest = task.guest();
    let mut interface: [u64; 5] = guest.get(call.address(2))?;
    let data = GuestAddr(interface[2]);
    let bytes = match guest.get::<u32>(data)? {
        // GSET, GET_TS_INFO, GDRVINFO and GLINK.
        0x1 | 0x41 => 44,
        0x3 => 196,
        0xa => 8,
        // GLINKSETTINGS: three masks follow, whose length in words is the sixteenth byte.
        0x4c => 48 + 12 * u64::from(guest.get::<u8>(data.wrapping_add(15))? & 0x7f),
        command => {
            return deny(&format!("ethtool command {command:#x}"), Errno::EOPNOTSUPP, UNKNOWN);
        }
    };
    let buffer = Buffer::lend(guest, data, bytes, NESTED)?;
    interface[2] = buffer.pointer();
    // SAFETY: the `ifreq` names the buffer, which has the size of this command's answer.
    let outcome = unsafe { ask_with(task, call, &mut interface) };
    buffer.collect_changes(task.guest())?;
    if outcome.value().is_some() {
        // The kernel has put a final zero in the interface's name.
        interface[2] = data.0;
        task.guest().put(call.address(2), &interface)?;
    }
    Ok(outcome)
}
