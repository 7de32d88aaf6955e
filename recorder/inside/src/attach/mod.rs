//! Records a process that was running before us, and goes on after us.
//!
//! The process must come to no harm. So whatever a recording would deny makes us detach, after which
//! the process does it natively; and a child detaches as soon as it is born.
//!
//! The layers above this one know of attaching only by three pieces of data: `Map::is_adopted`,
//! `AddressSpace::host_xsave`, and the detach signal. The loop meets it at [`AttachedThread`], which
//! stands between the loop and the system calls.

mod calls;
mod detach;
mod memory;
mod process;
mod rseq;
pub mod take_over;
mod waits;

use alloc::format;

use pinball_engine::{Mnemonic, Remark, Stop};

use self::process::{Attached, detach_before};
use crate::host::outcome::Outcome;
use crate::state::{Suspended, Task};

/// One thread of an attached process.
pub struct AttachedThread {
    process: &'static Attached,
    /// The call that the thread was taken out of, and stands before.
    suspended: Option<Suspended>,
}

impl AttachedThread {
    /// `None` if we started the program.
    pub fn of(task: &Task) -> Option<Self> {
        let process = Attached::get()?;
        Some(Self { process, suspended: process.first_suspended(task.thread.id) })
    }

    /// Must follow the delivery of signals. It does not return if it is time to detach.
    pub fn after_signals(&mut self, task: &mut Task, is_in_handler: bool) {
        self.suspended = self.suspended.filter(|_| !is_in_handler);
        if task.thread.mailbox.must_detach() {
            detach::detach(task, self.process, self.suspended);
        }
    }

    /// Deals with the stops that only an attached process has, and returns what is left to do.
    pub fn filter(&mut self, task: &mut Task, stop: Stop) -> Stop {
        let guest = task.guest();
        let refused = match (stop, guest.machine.cpu.remarks.last()) {
            (Stop::Unrepeatable(it), _) if it.mnemonic() == Mnemonic::Int => Mnemonic::Int,
            (Stop::Fault(_), Some(&Remark::Refused(mnemonic))) => mnemonic,
            // The log has a jump at each function of the vDSO, and this is where we make it.
            (Stop::Breakpoint, _) => {
                if let Some(stub) = self.process.stub_for(guest.registers().pc()) {
                    guest.machine.retire();
                    guest.registers().rip = stub.0;
                }
                return Stop::Limit;
            }
            _ => return stop,
        };
        if !detach_before(task, &format!("the instruction {refused:?}").to_lowercase()) {
            return stop;
        }
        task.guest().machine.cpu.remarks.retain(|remark| !matches!(remark, Remark::Refused(_)));
        Stop::Limit
    }

    /// Makes the system call that the guest stands at.
    pub fn system_call(&mut self, task: &mut Task) -> Outcome {
        calls::run(task, self.process, &mut self.suspended)
    }
}
