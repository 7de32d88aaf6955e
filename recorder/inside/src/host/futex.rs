//! Sleeping and waking. Every futex here works across processes.

use core::sync::atomic::AtomicU32;

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Result, Sysno};

/// Sleeps while `word` holds `value`, for at most some milliseconds. It may wake for no reason.
pub fn wait(word: &AtomicU32, value: u32, milliseconds: Option<u64>) -> Result {
    let timeout = milliseconds.map(|it| [it / 1000, it % 1000 * 1_000_000]);
    let timeout = timeout.as_ref().map_or(0, sys::input);
    let arguments = [sys::input(word), k::FUTEX_WAIT.into(), value.into(), timeout];
    // SAFETY: the kernel only reads.
    unsafe { sys::call(Sysno::futex, arguments) }
}

pub fn sleep(milliseconds: u64) {
    let _ = wait(&AtomicU32::new(0), 0, Some(milliseconds));
}

pub fn wake_one(address: u64) {
    wake(address, 1);
}

pub fn wake_all(address: u64) {
    wake(address, i32::MAX as u64);
}

fn wake(address: u64, most: u64) {
    // SAFETY: the kernel only looks the address up. If that fails, nobody waits there.
    let _ = unsafe { sys::call(Sysno::futex, [address, k::FUTEX_WAKE.into(), most]) };
}

pub fn yield_cpu() {
    // SAFETY: no memory is involved.
    let _ = unsafe { sys::call(Sysno::sched_yield, []) };
}
