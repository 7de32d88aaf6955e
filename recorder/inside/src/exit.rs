//! The end of threads and processes.

use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{self, Ending, Kind};

use crate::calls::{Call, Outcome, Reply};
use crate::kernel;
use crate::task::Task;
use crate::turn::TURN;

impl Task {
    /// Logs the end of the process. The caller must then really end it.
    pub fn end_process(&mut self, ending: Ending) {
        self.log_early_end();
        self.recorder.log(Kind::End(ending));
        if !self.process.borrows_memory {
            self.recorder.log.close();
            self.recorder.save_translations(self.process.descriptors.hidden.control);
        }
    }

    /// A process that borrows its memory must leave the turn to those that stay there.
    pub fn leave_memory(&mut self) {
        if self.process.borrows_memory {
            self.end_turn();
        }
    }
}

/// `exit` and `exit_group`.
pub fn exit(task: &mut Task, call: &Call) -> Reply {
    let status = call.arguments[0] as u8;
    if !task.mailbox.shut() {
        return Ok(Outcome::NotStarted);
    } else if call.row.number == Sysno::exit_group || task.process.live_threads == 1 {
        task.log_call(call, event::Outcome::Exited);
        task.end_process(Ending::Code(status));
        task.leave_memory();
        sys::exit(status);
    }
    task.abandon_robust_mutexes();
    if task.clear_tid != 0 && task.recorder.put(task.clear_tid, &0u32).is_ok() {
        kernel::wake(task.recorder.for_kernel(task.clear_tid..task.clear_tid + 4));
    }
    task.log_call(call, event::Outcome::Exited);
    task.recorder.log_death(task.id);
    task.process.live_threads -= 1;
    task.mailbox.tid.store(0, Relaxed);
    TURN.pass(task.recorder.schedule.pick());
    loop {
        let _ = kernel::plain(Sysno::exit, [status.into()]);
    }
}

pub fn set_tid_address(task: &mut Task, call: &Call) -> Reply {
    task.clear_tid = call.arguments[0];
    Ok(Outcome::Returned(task.tid.into()))
}
