//! `ioctl`, and the requests whose argument says how much they write, or where.

use alloc::format;

use linux_raw_sys::ioctl::{FICLONE, FICLONERANGE, FIDEDUPERANGE, FS_IOC_FIEMAP, SIOCGIFCONF};
use pinball_engine::sys::{self, Errno, Sysno};

use super::control::UNKNOWN;
use super::{Call, Outcome, Reply};
use crate::descriptors::Target;
use crate::kernel;
use crate::table::{self, Len};
use crate::task::Task;

const SIOCETHTOOL: u32 = 0x8946;

pub fn ioctl(task: &mut Task, call: &Call) -> Reply {
    let [fd, request, argument, ..] = call.arguments;
    // A header and then an array, whose length is in the header.
    let list = |header: u32, count: u32, each: u32| {
        call.row.always_writes(2, Len::Fixed(count.saturating_mul(each).saturating_add(header)))
    };
    let row = match request as u32 {
        SIOCGIFCONF => return list_interfaces(task, call),
        SIOCETHTOOL => return ask_driver(task, call),
        // Into a pipe or a terminal, the kernel refuses it.
        FICLONE | FICLONERANGE
            if matches!(task.target_of(fd as i32), Target::Standard(_))
                && kernel::is_regular(&kernel::status(fd as i32)?) =>
        {
            let why = "a replay could not make that output again";
            return task.deny("FICLONE into stdout or stderr", Errno::EOPNOTSUPP, why);
        }
        FS_IOC_FIEMAP => list(32, task.recorder.get(argument.wrapping_add(24))?, 56),
        FIDEDUPERANGE => {
            list(24, task.recorder.get::<u32>(argument.wrapping_add(16))? & 0xffff, 32)
        }
        request => match table::ioctl::effects(request) {
            Some((0, true)) => call.row.may_block(),
            Some((0, false)) => *call.row,
            Some((bytes, _)) => call.row.writes(2, Len::Fixed(bytes)),
            None => {
                kernel::status(fd as i32)?;
                return task.deny(&format!("ioctl {request:#x}"), Errno::ENOTTY, UNKNOWN);
            }
        },
    };
    task.perform_with(&row, call.arguments)
}

fn list_interfaces(task: &mut Task, call: &Call) -> Reply {
    let [length, list]: [u64; 2] = task.recorder.get(call.arguments[2])?;
    let buffer = task.lend(list, u64::from(length as u32), false, true);
    let mut header = [length, buffer.pointer()];
    // SAFETY: the header names the buffer, and no more than its length is written.
    let outcome = unsafe { ask_with(task, call, &mut header) };
    if outcome.value().is_none() {
        task.collect(&buffer, buffer.capacity);
        return Ok(outcome);
    }
    task.collect(&buffer, u64::from(header[0] as u32));
    task.recorder.put(call.arguments[2], &(header[0] as u32)).map(|()| outcome)
}

/// Makes a request with our copy of its argument, whose pointer can then lead to scratch.
///
/// # Safety
/// The request must write only to `argument` and to buffers that have been lent.
unsafe fn ask_with(task: &mut Task, call: &Call, argument: &mut [u64]) -> Outcome {
    let [fd, request, ..] = call.arguments;
    // SAFETY: the caller's promise.
    unsafe { task.make(Sysno::ioctl, &[fd, request, sys::output(argument), 0, 0, 0], false) }
}

/// The questions of `ethtool` that libraries ask to learn a link's speed and driver.
fn ask_driver(task: &mut Task, call: &Call) -> Reply {
    let mut interface: [u64; 5] = task.recorder.get(call.arguments[2])?;
    let data = interface[2];
    let bytes = match task.recorder.get::<u32>(data)? {
        // GSET, GDRVINFO, GLINK and GET_TS_INFO.
        0x1 | 0x41 => 44,
        0x3 => 196,
        0xa => 8,
        // GLINKSETTINGS: three masks follow, whose length in words is the sixteenth byte.
        0x4c => 48 + 12 * (task.recorder.get::<u64>(data.wrapping_add(8))? >> 56 & 0x7f),
        command => {
            return task.deny(&format!("ethtool command {command:#x}"), Errno::EOPNOTSUPP, UNKNOWN);
        }
    };
    let buffer = task.lend(data, bytes, false, true);
    interface[2] = buffer.pointer();
    // SAFETY: the `ifreq` names the buffer, which has the size of this command's answer.
    let outcome = unsafe { ask_with(task, call, &mut interface) };
    task.collect(&buffer, buffer.capacity);
    if outcome.value().is_some() {
        // The kernel has put an end to the name.
        interface[2] = data;
        task.recorder.put(call.arguments[2], &interface)?;
    }
    Ok(outcome)
}
