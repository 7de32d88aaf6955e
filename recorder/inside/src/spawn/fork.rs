//! New processes with a copy of this address space.

use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::layout::USER_END;
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{self, Kind, Topic};

use super::NATIVE_CHILD;
use super::request::Request;
use crate::kernel;
use crate::limits::Lifted;
use crate::log::Log;
use crate::mailbox::STAMPS;
use crate::schedule::Schedule;
use crate::sharing::Sharing;
use crate::task::Task;
use crate::turn::TURN;

impl Task {
    /// In the child, returns 0 with everything logged.
    pub(super) fn fork(&mut self, request: &Request, pidfd: &mut u32) -> sys::Result {
        if self.recorder.is_visiting() {
            return self.fork_natively(request, pidfd);
        }
        self.mirror_sole_mutexes();
        self.recorder.share(&(0..USER_END));
        let process = self.new_process_number();
        self.recorder.log(Kind::Fork { process });
        // SAFETY: the child has a copy of all our memory, and it is our turn.
        let made =
            unsafe { sys::call(Sysno::clone, [request.real_flags(), 0, sys::output(pidfd)]) };
        match made {
            Ok(0) => self.become_child(request, process),
            Ok(_) => {}
            Err(_) => self.recorder.log(Kind::Unborn { process }),
        }
        made
    }

    /// A visit does not follow children, so this one leaves at once.
    fn fork_natively(&mut self, request: &Request, pidfd: &mut u32) -> sys::Result {
        self.recorder.note(Topic::Native, NATIVE_CHILD.into());
        // SAFETY: as in `fork`.
        let made =
            unsafe { sys::call(Sysno::clone, [request.real_flags(), 0, sys::output(pidfd)]) };
        if made != Ok(0) {
            return made;
        }
        (self.tid, self.robust_list, self.suspended) = (kernel::thread_id(), 0, None);
        self.held.clear();
        let recorder = &mut *self.recorder;
        recorder.log = Log::new(recorder.log.control, 0);
        recorder.machine.cpu.registers = request.child_registers(recorder.machine.cpu.registers);
        recorder.settle_after_fork();
        self.settle_in(request);
        self.depart_alone()
    }

    fn become_child(&mut self, request: &Request, number: u32) {
        TURN.reset(self.mailbox);
        STAMPS.store(core::ptr::null_mut(), Relaxed);
        self.mailbox.robust[0].store(0, Relaxed);
        (self.id, self.tid, self.robust_list) =
            (event::Task { process: number, thread: 0 }, kernel::thread_id(), 0);
        self.held.clear();
        let process = &mut *self.process;
        (process.next_thread, process.live_threads, process.borrows_memory) = (1, 1, false);
        let recorder = &mut *self.recorder;
        (recorder.current.0, recorder.tasks, recorder.sharing) = (self.id, 1, Sharing::default());
        recorder.schedule = Schedule::new(recorder.settings.chaos, number);
        recorder.machine.cpu.count.0 = 0;
        let lifted = Lifted::new();
        recorder.log.open(number);
        drop(lifted);
        recorder.choose_window(number);
        recorder.log_start(self.id, self.tid, true);
        recorder.machine.cpu.registers = request.child_registers(recorder.machine.cpu.registers);
        recorder.log_registers();
        recorder.settle_after_fork();
        self.welcome(request);
        self.recorder.log(Kind::Ready);
    }
}
