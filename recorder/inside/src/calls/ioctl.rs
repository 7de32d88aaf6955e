//! `ioctl`, and the requests whose argument says how much they write, or where.

use alloc::format;

use linux_raw_sys::ioctl::{FIDEDUPERANGE, FS_IOC_FIEMAP, SIOCGIFCONF};
use pinball_engine::sys::Errno;

use super::control::UNKNOWN;
use super::{Call, Reply};
use crate::kernel;
use crate::table::{self, INT, Len};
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
    let outcome = task.perform_with(&call.row.writes(2, INT), call.arguments);
    task.collect(&buffer, buffer.capacity);
    outcome
}

/// The questions of `ethtool` that libraries ask to learn a link's speed and driver.
fn ask_driver(task: &mut Task, call: &Call) -> Reply {
    let data: u64 = task.recorder.get(call.arguments[2].wrapping_add(16))?;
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
    let outcome = task.perform_with(&call.row.writes(2, Len::Fixed(40)), call.arguments);
    task.collect(&buffer, buffer.capacity);
    outcome
}
