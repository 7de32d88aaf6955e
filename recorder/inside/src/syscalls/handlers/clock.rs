//! `clock_gettime` and `gettimeofday`, which are answered without entering the kernel.

use linux_raw_sys::general::CLOCK_REALTIME;
use pinball_engine::sys::Sysno;
use pinball_guest::GuestAddr;

use crate::state::Task;
use crate::syscalls::perform::perform;
use crate::syscalls::reply::{Reply, zero_or_error};
use crate::syscalls::row::Call;

pub fn read(task: &mut Task, call: &Call) -> Reply {
    let [first, second, ..] = call.arguments;
    let (clock, address, unit) = match call.row.number {
        Sysno::clock_gettime => (first, second, 1),
        _ if first != 0 && second == 0 => (CLOCK_REALTIME.into(), first, 1000),
        _ => return perform(task, call),
    };
    let Some(vdso) = task.space.clock else { return perform(task, call) };
    let [seconds, nanoseconds] = vdso.read(clock)?;
    zero_or_error(task.guest().put(GuestAddr(address), &[seconds, nanoseconds / unit]))
}
