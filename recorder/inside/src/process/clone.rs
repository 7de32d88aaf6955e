//! What `fork`, `vfork`, `clone` and `clone3` ask for, and what every kind of child has in common.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::Action;
use pinball_guest::registers::{RAX, RSP};
use pinball_guest::{GuestAddr, Registers};

use crate::host::signals::{self, IGNORE};
use crate::memory::Guest;
use crate::remote::tracee;
use crate::state::Task;
use crate::state::links::Link;

/// The kernel would write the guest's memory or FS for these at a moment of its own.
const EMULATED: u32 =
    k::CLONE_SETTLS | k::CLONE_PARENT_SETTID | k::CLONE_CHILD_SETTID | k::CLONE_CHILD_CLEARTID;

#[derive(Clone, Copy, Default)]
pub struct Request {
    /// With the signal for the parent in the low byte.
    pub flags: u64,
    pub stack: GuestAddr,
    pub parent_tid: GuestAddr,
    pub child_tid: GuestAddr,
    pub tls: u64,
    pub pidfd: GuestAddr,
    /// The child's link, if the parent's tracer follows it.
    pub link: Option<&'static Link>,
}

/// What the kernel tells the parent.
#[derive(Clone, Copy)]
pub struct Child {
    pub id: u32,
    pub pidfd: u32,
}

impl Request {
    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    /// The flags for the real `clone`.
    pub fn real_flags(&self) -> u64 {
        u64::from(self.flags as u32 & !EMULATED)
    }

    pub fn child_registers(&self, mut registers: Registers) -> Registers {
        registers.pass_syscall(registers.rflags);
        registers.general[RAX] = 0;
        if self.stack != GuestAddr::NULL {
            registers.general[RSP] = self.stack.0;
        }
        if self.has(k::CLONE_SETTLS) {
            registers.fs_base = self.tls;
        }
        registers
    }

    /// Does in the child what the emulated flags ask for.
    pub fn set_up_child(&self, task: &mut Task) {
        tracee::begin(task, self.link, self.has(k::CLONE_THREAD));
        let Task { thread, space } = task;
        thread.clear_tid =
            if self.has(k::CLONE_CHILD_CLEARTID) { self.child_tid } else { GuestAddr::NULL };
        if self.has(k::CLONE_CHILD_SETTID) {
            // The kernel ignores a fault too.
            let _ = space.guest.put(self.child_tid, &thread.tid);
        }
        for signal in signals::catchable().filter(|_| self.flags & k::CLONE_CLEAR_SIGHAND != 0) {
            if space.process.action(signal).handler > IGNORE {
                space.process.set_action(signal, Action::default());
            }
        }
    }

    /// The same in the parent.
    pub fn tell_parent(&self, guest: &mut Guest, child: Child) {
        if self.has(k::CLONE_PARENT_SETTID) {
            let _ = guest.put(self.parent_tid, &child.id);
        }
        if self.has(k::CLONE_PIDFD) {
            let _ = guest.put(self.pidfd, &child.pidfd);
        }
    }
}

pub(super) fn new_process_number(guest: &Guest) -> u32 {
    guest.log.control.last_process.fetch_add(1, Relaxed) + 1
}
