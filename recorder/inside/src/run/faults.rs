//! Faults that the kernel would deal with by itself, so that the guest sees no signal.

use linux_raw_sys::general as k;
use pinball_engine::fault::Fault;
use pinball_engine::sys::{self, Sysno};
use pinball_guest::GuestAddr;
use pinball_guest::registers::{RAX, RSP};

use crate::memory::{Guest, change};

/// Old static programs call fixed addresses in this page for the time.
const VSYSCALL_PAGE: u64 = 0xffff_ffff_ff60_0000;

/// Returns whether the guest can go on.
#[cold]
pub fn resolve(guest: &mut Guest, fault: &Fault) -> bool {
    fault.signal == k::SIGSEGV
        && (emulate_vsyscall(guest).is_some() || change::grow_down_to(guest, fault.address))
}

/// Makes the call whose entry the guest has jumped to, and returns from it.
fn emulate_vsyscall(guest: &mut Guest) -> Option<()> {
    let (number, sizes) = match guest.registers().rip.checked_sub(VSYSCALL_PAGE)? {
        0 => (Sysno::gettimeofday, [16, 8]),
        0x400 => (Sysno::time, [8, 0]),
        0x800 => (Sysno::getcpu, [4, 4]),
        _ => return None,
    };
    let (sp, pointers) = (guest.registers().sp(), guest.registers().syscall_arguments());
    let (caller, mut outputs) = (guest.get::<u64>(sp).ok()?, [[0u8; 16]; 2]);
    // SAFETY: each of the calls writes at most 16 bytes through each of two arguments.
    let result = unsafe { sys::call(number, outputs.each_mut().map(sys::output)) }.ok()?;
    for ((pointer, output), size) in pointers.into_iter().zip(outputs).zip(sizes) {
        if pointer != 0 && size != 0 {
            guest.write(GuestAddr(pointer), &output[..size]).ok()?;
        }
    }
    let registers = guest.registers();
    (registers.rip, registers.general[RAX], registers.general[RSP]) = (caller, result, sp.0 + 8);
    guest.log_registers();
    Some(())
}
