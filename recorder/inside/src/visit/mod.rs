//! A visit: the recording of a process that was running before us, and goes on after us.
//!
//! The process must come to no harm. So what a recording would deny ends a visit instead, and is
//! then done natively; and a child leaves as soon as it is born.

mod arrival;
mod departure;
mod memory;
pub mod recall;
pub mod rseq;
mod vectors;
pub mod waits;

use alloc::format;

use pinball_engine::{Mnemonic, Remark, Stop};
use pinball_format::event::Topic;
use pinball_link::Stubs;

use self::vectors::HostImage;
use crate::recorder::Recorder;
use crate::task::Task;

pub struct Visit {
    stubs: Stubs,
    pub image: HostImage,
    /// Where the kernel's mapping of the main stack started. The guest's takes in its room to grow.
    stack_start: u64,
    /// The threads that wait for the others to be ready to leave.
    waiting: u32,
    /// The current call is not ours to make.
    is_declined: bool,
}

impl Recorder {
    #[inline]
    pub fn is_visiting(&self) -> bool {
        self.visit.is_some()
    }

    /// The stub that stands in for the vDSO's function at `rip`.
    pub fn detour(&self) -> Option<u64> {
        let mut detours = self.visit.as_ref()?.stubs.detours.iter();
        detours.find(|(entry, _)| *entry == self.machine.cpu.registers.rip).map(|&(_, stub)| stub)
    }
}

impl Task {
    /// Ends a visit before something that cannot be recorded. Returns whether there is one to end:
    /// a `vfork` child has no memory of its own to leave.
    pub fn end_visit_before(&mut self, what: &str) -> bool {
        let ends = self.recorder.is_visiting() && !self.process.borrows_memory;
        if ends {
            let text = format!("the recording ended before {what}, which it cannot follow");
            self.recorder.note(Topic::Native, text);
            self.mailbox.recall();
        }
        ends
    }

    /// The same for the current system call, whose result is then ignored.
    pub fn decline(&mut self, what: &str) -> bool {
        let ends = self.end_visit_before(what);
        self.recorder.visit.iter_mut().for_each(|visit| visit.is_declined = ends);
        ends
    }

    /// Deals with the stops that only a visit has, and returns what is left to do.
    pub fn screen(&mut self, stop: Stop) -> Stop {
        let refused = match (stop, self.recorder.machine.cpu.remarks.last()) {
            (Stop::Unrepeatable(it), _) if it.mnemonic() == Mnemonic::Int => Mnemonic::Int,
            (Stop::Fault(_), Some(&Remark::Refused(mnemonic))) => mnemonic,
            (Stop::Breakpoint, _) => {
                // The log has a jump there.
                if let Some(stub) = self.recorder.detour() {
                    self.recorder.machine.retire();
                    self.registers().rip = stub;
                }
                return Stop::Limit;
            }
            _ => return stop,
        };
        if !self.end_visit_before(&format!("the instruction {refused:?}").to_lowercase()) {
            return stop;
        }
        self.recorder.machine.cpu.remarks.retain(|remark| !matches!(remark, Remark::Refused(_)));
        Stop::Limit
    }

    /// A handler that was running when we came can return into the middle of the vDSO.
    pub fn check_return_from_handler(&mut self) {
        let rip = self.registers().rip;
        let is_in_vdso =
            self.recorder.visit.as_ref().is_some_and(|it| it.stubs.vdso.contains(&rip));
        if is_in_vdso && self.recorder.detour().is_none() {
            self.end_visit_before("a signal handler's return into the vDSO");
        }
    }
}
