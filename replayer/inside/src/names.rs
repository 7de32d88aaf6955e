//! The names of threads, as a debugger shows them.
//!
//! Only a start state has names as events. Otherwise one is read from the guest's memory when a system call that sets one
//! completes: `prctl` for the thread's own, or a write to `/proc/self/task/TID/comm`.

use linux_raw_sys::prctl::PR_SET_NAME;
use pinball_engine::memory::Memory;
use pinball_engine::sys::Sysno;
use pinball_format::event::{Outcome, Syscall};
use pinball_guest::GuestAddr;

/// Up to 15 bytes, and then zeros.
pub type Name = [u8; 16];

const OPEN: u64 = Sysno::open as u64;
const OPENAT: u64 = Sysno::openat as u64;
const WRITE: u64 = Sysno::write as u64;
const CLOSE: u64 = Sysno::close as u64;
const PRCTL: u64 = Sysno::prctl as u64;

/// The name of a program's first thread.
pub fn of_program(path: &[u8]) -> Name {
    collect(path.rsplit(|&byte| byte == b'/').next().unwrap_or(path).iter().copied())
}

pub fn collect(bytes: impl Iterator<Item = u8>) -> Name {
    let mut name = Name::default();
    name[..15]
        .iter_mut()
        .zip(bytes.take_while(|&byte| byte != 0))
        .for_each(|(to, byte)| *to = byte);
    name
}

fn read(memory: &Memory, address: u64, length: u64) -> Name {
    collect((0..length).map_while(|offset| {
        let mut byte = [0];
        memory.peek(GuestAddr(address).wrapping_add(offset), &mut byte).ok().map(|()| byte[0])
    }))
}

/// Follows the system calls that give a thread a name.
#[derive(Default)]
pub struct Renamings {
    /// The descriptor of the `comm` file that was opened last, and the id of its thread.
    open: Option<(u64, u32)>,
}

impl Renamings {
    /// The name that a call sets, and the id of its thread unless that is the caller.
    #[inline]
    pub fn follow(&mut self, call: &Syscall, memory: &Memory) -> Option<(Option<u32>, Name)> {
        let Outcome::Returned { result: result @ 0.., .. } = call.outcome else { return None };
        let [first, second, ..] = call.arguments;
        match (call.number, self.open) {
            (PRCTL, _) if first == PR_SET_NAME.into() => {
                return Some((None, read(memory, second, 15)));
            }
            (WRITE, Some((fd, tid))) if first == fd => {
                return Some((Some(tid), read(memory, second, result as u64)));
            }
            (CLOSE, Some((fd, _))) if first == fd => self.open = None,
            (OPEN | OPENAT, _) => {
                let tid = call.path.strip_prefix(b"/proc/self/task/")?.strip_suffix(b"/comm")?;
                self.open = Some((result as u64, str::from_utf8(tid).ok()?.parse().ok()?));
            }
            _ => {}
        }
        None
    }
}
