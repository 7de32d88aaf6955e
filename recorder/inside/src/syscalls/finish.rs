//! Logs the end of a system call, and sets the registers as the kernel does.

use pinball_format::event::{self, Kind, Syscall};
use pinball_guest::registers::RAX;

use super::row::Call;
use crate::host::outcome::Outcome;
use crate::memory::Guest;

/// The length of the `syscall` instruction.
pub const SYSCALL_LENGTH: u64 = 2;

#[inline]
pub fn finish(guest: &mut Guest, call: &Call, outcome: Outcome) {
    let r11 = guest.registers().rflags;
    match outcome {
        Outcome::Returned(result) => {
            log_call(guest, call, event::Outcome::Returned { result, r11 });
            guest.registers().pass_syscall(r11);
            guest.registers().general[RAX] = result as u64;
        }
        Outcome::Restarted => {
            log_call(guest, call, event::Outcome::Restarted { r11 });
            guest.registers().pass_syscall(r11);
            guest.registers().rip -= SYSCALL_LENGTH;
        }
        Outcome::NotStarted | Outcome::Replaced => guest.log.at_call = false,
    }
}

/// For a call that does not return.
pub fn log_exited(guest: &mut Guest, call: &Call) {
    log_call(guest, call, event::Outcome::Exited);
    guest.registers().rip += SYSCALL_LENGTH;
}

#[inline]
pub fn log_call(guest: &mut Guest, call: &Call, outcome: event::Outcome) {
    let (number, arity, arguments) = (call.number, call.row.arity, call.used_arguments());
    guest.complete(Kind::Syscall(Syscall { number, arity, arguments, path: &call.path, outcome }));
}
