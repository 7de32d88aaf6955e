//! Completes a blocking transfer that attaching or detaching has cut short.
//!
//! Stopping a thread makes a `write` return what it has done so far, which a program without signal
//! handlers never expects. So the thread is sent to a stub in the vDSO, which makes the call again
//! for the rest, adds both results, restores the registers, and goes on after the program's call.

use alloc::vec::Vec;

use linux_raw_sys::general::UIO_MAXIOV;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL};
use pinball_engine::sys::{self, Sysno};
use pinball_guest::registers::{R8, R10, RAX, RDI, RDX, RSI, RSP};
use pinball_guest::{GuestAddr, Registers};

const RED_ZONE: u64 = 128;
/// The words that the stub pops: the first result, `rdi`, `rsi`, `rdx`, `r10`, flags, `rip` and `rsp`.
const SAVED_WORDS: u64 = 8;
/// The words of a `msghdr`.
const HEADER_WORDS: u64 = 7;

/// A thread's state at the start of the stub.
pub struct Continuation {
    /// Its registers.
    pub registers: Registers,
    /// What must lie at its stack pointer.
    pub stack: Vec<u8>,
}

impl Continuation {
    /// `SOCK_STREAM`.
    pub const STREAM: u32 = 1;

    /// For a thread that has just come back from call `number`; `None` if nothing is left to do.
    /// `read` gives a word of its memory, and `is_stream` says whether a socket is a stream.
    pub fn of(
        number: u64,
        after: &Registers,
        stub: GuestAddr,
        read: impl Fn(GuestAddr) -> Option<u64>,
        is_stream: impl Fn(i32) -> bool,
    ) -> Option<Self> {
        let done = sys::split(after.general[RAX] as i64).ok().filter(|&done| done != 0)?;
        let ([a, b, c, d, ..], call) = (after.syscall_arguments(), Sysno::new(number as usize)?);
        // Without these flags a short receive is usual, and a second datagram must not be appended.
        let waits_for_all = |flags: u64| {
            flags as u32 & (MSG_WAITALL | MSG_PEEK | MSG_DONTWAIT) == MSG_WAITALL
                && is_stream(a as i32)
        };
        let rest = |length: u64| length.checked_sub(done).filter(|&rest| rest != 0);
        let (mut registers, mut list) = (*after, Vec::new());
        let general = &mut registers.general;
        match call {
            Sysno::recvfrom | Sysno::recvmsg
                if !waits_for_all(if call == Sysno::recvmsg { c } else { d }) =>
            {
                return None;
            }
            Sysno::write | Sysno::sendto | Sysno::recvfrom => {
                (general[RSI], general[RDX]) = (b + done, rest(c)?)
            }
            Sysno::getrandom => (general[RDI], general[RSI]) = (a + done, rest(b)?),
            Sysno::sendfile => general[R10] = rest(d)?,
            Sysno::pwritev2 if d != u64::MAX || general[R8] != 0 && general[R8] != u64::MAX => {
                return None;
            }
            Sysno::writev | Sysno::pwritev2 => {
                list = rest_of_vectors(GuestAddr(b), c, done, &read)?
            }
            Sysno::sendmsg | Sysno::recvmsg => {
                let [vectors, count] = [16, 24].map(|at| read(GuestAddr(b) + at));
                list = rest_of_vectors(GuestAddr(vectors?), count?, done, &read)?;
            }
            _ => return None,
        }
        let header_words =
            if matches!(call, Sysno::sendmsg | Sysno::recvmsg) { HEADER_WORDS } else { 0 };
        let size = 8 * (SAVED_WORDS + header_words + list.len() as u64);
        let sp = after.sp().checked_sub(RED_ZONE + size)?.0 & !15;
        let (extra, count) = (sp + 8 * SAVED_WORDS, list.len() as u64 / 2);
        let mut words = alloc::vec![done, a, b, c, d, after.rflags, after.rip, after.general[RSP]];
        if header_words != 0 {
            // The address and the control data went with the first part.
            words.extend([0, 0, extra + 8 * HEADER_WORDS, count, 0, 0, 0]);
            general[RSI] = extra;
        } else if count != 0 {
            (general[RSI], general[RDX]) = (extra, count);
        }
        (general[RAX], general[RSP], registers.rip) = (number, sp, stub.0);
        Some(Self {
            registers,
            stack: words.iter().chain(&list).flat_map(|it| it.to_le_bytes()).collect(),
        })
    }
}

/// The words of an array of `iovec`, without its first `done` bytes. `None` if that leaves nothing.
fn rest_of_vectors(
    array: GuestAddr,
    count: u64,
    mut done: u64,
    read: impl Fn(GuestAddr) -> Option<u64>,
) -> Option<Vec<u64>> {
    let mut words = Vec::new();
    for at in (0..count.min(UIO_MAXIOV.into())).map(|index| array + 16 * index) {
        let (start, length) = (read(at)?, read(at + 8)?);
        let passed = length.min(done);
        done -= passed;
        if passed < length {
            words.extend([start + passed, length - passed]);
        }
    }
    Some(words).filter(|words| !words.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn continued(
        number: Sysno,
        [a, b, c, d]: [u64; 4],
        done: i64,
        is_stream: bool,
    ) -> Option<Continuation> {
        let mut after = Registers { rip: 0x4000, ..Registers::default() };
        for (register, value) in
            [(RAX, done as u64), (RDI, a), (RSI, b), (RDX, c), (R10, d), (RSP, 0x9000)]
        {
            after.general[register] = value;
        }
        let vectors = [0x100, 4, 0x200, 8, 0x300, 2];
        let read = |at: GuestAddr| vectors.get(at.0 as usize / 8).copied();
        Continuation::of(number as u64, &after, GuestAddr(0x7000), read, |_| is_stream)
    }

    #[test]
    fn only_what_is_left_is_transferred() {
        let write = continued(Sysno::write, [1, 0x100, 10, 0], 4, false).unwrap().registers;
        assert_eq!((&write.syscall_arguments()[..3], write.rip), (&[1, 0x104, 6][..], 0x7000));
        let Continuation { registers, stack } =
            continued(Sysno::writev, [1, 0, 3, 0], 7, false).unwrap();
        let words: Vec<_> = stack.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        assert_eq!((&words[8..], registers.general[RDX]), (&[0x203, 5, 0x300, 2][..], 2));
        assert!(registers.sp().0 + stack.len() as u64 <= 0x9000 - RED_ZONE);
    }

    #[test]
    fn a_call_that_is_done_or_may_be_short_is_left_alone() {
        let all = MSG_WAITALL.into();
        assert!(continued(Sysno::write, [1, 0x100, 10, 0], 10, false).is_none());
        assert!(continued(Sysno::write, [1, 0x100, 10, 0], -4, false).is_none());
        assert!(continued(Sysno::recvfrom, [1, 0x100, 10, 0], 4, true).is_none());
        assert!(continued(Sysno::recvfrom, [1, 0x100, 10, all], 4, false).is_none());
        assert!(continued(Sysno::recvfrom, [1, 0x100, 10, all], 4, true).is_some());
    }
}
