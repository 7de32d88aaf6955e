//! Runs the guest until it stops, deals with the cause, and runs it again.

use alloc::format;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{SIGTRAP, TRAP_TRACE};
use linux_raw_sys::ptrace::PTRACE_SINGLESTEP;
use pinball_engine::fault::Fault;
use pinball_engine::{Estimates, Features, Instruction, Remark, Stop};
use pinball_format::event::{Kind, Topic};

use super::stretch::Stretcher;
use super::{faults, instructions, traced};
use crate::attach::AttachedThread;
use crate::host::clock::cycles;
use crate::host::outcome::Outcome;
use crate::memory::{Guest, shared_access, step, updates};
use crate::range::Breakpoint;
use crate::remote::answer::answer_doorbell;
use crate::remote::tracee;
use crate::state::{AddressSpace, Task, rseq};
use crate::{signals, syscalls};

/// Cycles between two marks of progress: a third of a second or so.
const PROGRESS_INTERVAL: u64 = 1 << 30;
/// Cycles after which a guest that makes no call is shown others' changes: five milliseconds or so.
const UPDATE_INTERVAL: u64 = 1 << 24;
/// Cycles between two looks at which CPU a thread is on. Each is a system call, and ticks can be frequent.
const MIGRATION_INTERVAL: u64 = 1 << 20;

/// What the loop of one thread remembers.
struct Loop {
    attached: Option<AttachedThread>,
    stretcher: Stretcher,
    last_progress: u64,
    last_update: u64,
    last_migration: u64,
}

/// Runs a thread for good.
pub fn run(task: &mut Task) -> ! {
    let (attached, stretcher) = (AttachedThread::of(task), Stretcher::default());
    let mut state =
        Loop { attached, stretcher, last_progress: 0, last_update: 0, last_migration: 0 };
    loop {
        let thread = &task.thread;
        if (thread.mailbox.has_mail() || !thread.held.is_empty() || thread.tracee.is_some())
            && !state.look_at_mail(task)
        {
            continue;
        }
        task.space.exchange_with_rings();
        let (thread, AddressSpace { guest, range, .. }) = (&*task.thread, &mut *task.space);
        range.before_run(guest, thread.ids());
        updates::catch_up(guest);
        if !guest.machine.memory.shadows.is_empty() {
            guest.machine.cpu.guard_locks(shared_access::lock_guard(guest, thread.robust_list()));
        }
        let on_lane = if task.space.uses_lanes() { state.stretcher.run(task) } else { None };
        let mut stop = match on_lane {
            Some(stop) => stop,
            None => run_in_turn(task),
        };
        if let Stop::Hidden(address) = stop {
            stop = step::pass_hidden(&mut task.space.guest, address, task.thread.robust_list());
        }
        if let Some(attached) = &mut state.attached {
            stop = attached.filter(task, stop);
        }
        if !task.space.guest.machine.cpu.remarks.is_empty() {
            note_remarks(task.guest());
        }
        let is_calm = matches!(stop, Stop::Syscall | Stop::Limit);
        match stop {
            Stop::Limit if on_lane.is_some() => state.tick_on_lane(task),
            _ => state.handle(task, stop),
        }
        if is_calm {
            let AddressSpace { guest, range, .. } = &mut *task.space;
            range.after_run(guest, task.thread.ids());
        }
        let AddressSpace { guest, slow_paths, .. } = &mut *task.space;
        slow_paths.review(guest);
    }
}

#[inline(always)]
fn run_in_turn(task: &mut Task) -> Stop {
    if task.space.guest.tasks > 1 {
        task.space.spin_while_waiting(false);
        task.space.lanes.wake_all();
        task.space.guest.stop_lanes();
    }
    let AddressSpace { guest, range, schedule, .. } = &mut *task.space;
    guest.machine.run(range.cap(schedule.limit(guest.tasks == 1), task.thread.id.process))
}

impl Loop {
    /// Deals with signals, and with other processes. Returns whether the guest can now run freely.
    fn look_at_mail(&mut self, task: &mut Task) -> bool {
        answer_doorbell(task);
        tracee::follow_wishes(task);
        let is_in_handler = signals::deliver_pending(task, syscalls::end_suspended);
        self.attached.iter_mut().for_each(|it| it.after_signals(task, is_in_handler));
        task.thread.tracee.iter_mut().for_each(|it| it.last_call = None);
        if !tracee::was_resumed_by(task, PTRACE_SINGLESTEP) {
            // A tracer may have wished for more while the thread was stopped.
            return tracee::link_of(task).is_none_or(|link| link.wishes.load(Relaxed) == 0)
                && (self.attached.is_some() || !task.thread.mailbox.has_mail());
        }
        // Entering a handler is a step of its own, and an instruction that traps is reported once.
        let has_entered = task.thread.tracee.is_some_and(|it| it.has_entered_handler);
        task.thread.tracee.iter_mut().for_each(|it| it.has_shown_signal = false);
        if has_entered
            || self.step(task) && task.thread.tracee.is_some_and(|it| !it.has_shown_signal)
        {
            let (signal, code, address) =
                (SIGTRAP, TRAP_TRACE as i32, task.guest().registers().pc());
            signals::deliver_fault(task, Fault { signal, code, address, trap: 1, error: 0 });
        }
        false
    }

    #[inline(always)]
    fn handle(&mut self, task: &mut Task, stop: Stop) {
        match stop {
            Stop::Syscall => _ = self.system_call(task),
            Stop::Unrepeatable(instruction) => {
                let level = task.space.settings.level;
                if let Err(fault) =
                    instructions::run_unrepeatable(task.guest(), &instruction, level)
                {
                    signals::deliver_fault(task, fault);
                }
            }
            Stop::Fault(fault) => {
                instructions::log_unfinished(task.guest());
                if !faults::resolve(task.guest(), &fault) {
                    signals::deliver_fault(task, fault);
                }
            }
            Stop::Trap(trap) => {
                signals::deliver_fault(task, trap);
            }
            Stop::Spinning => {
                self.note_time(task, cycles());
                task.yield_turn();
            }
            Stop::Breakpoint => self.pass_breakpoint(task),
            Stop::Sampled(instruction) => self.pass_sample(task, &instruction),
            _ => self.tick(task),
        }
    }

    #[inline(never)]
    fn system_call(&mut self, task: &mut Task) -> Outcome {
        task.guest().machine.cpu.detours.interrupt();
        match &mut self.attached {
            Some(attached) => attached.system_call(task),
            None if task.thread.tracee.is_some() => traced::system_call(task),
            None => syscalls::run(task),
        }
    }

    /// Does what is due now and then, whatever the guest runs.
    fn note_time(&mut self, task: &mut Task, now: u64) {
        let AddressSpace { guest, lanes, .. } = &mut *task.space;
        if now.wrapping_sub(self.last_progress) > PROGRESS_INTERVAL {
            self.last_progress = now;
            guest.log_event(Kind::Progress);
            lanes.end_older(now.saturating_sub(PROGRESS_INTERVAL / 2));
        }
        if now.wrapping_sub(self.last_update) > UPDATE_INTERVAL {
            (self.last_update, guest.may_have_news) = (now, true);
        }
        if now.wrapping_sub(self.last_migration) > MIGRATION_INTERVAL {
            self.last_migration = now;
            task.thread.rseq.inspect(|&area| rseq::follow_migration(guest, area));
        }
        let is_wanted = task.space.waiting() != 0;
        task.space.lanes.consider_opening(now, is_wanted);
    }

    /// Stretches can be very short, and each gives up the turn anyway.
    fn tick_on_lane(&mut self, task: &mut Task) {
        let now = cycles();
        if now.wrapping_sub(self.last_update) > UPDATE_INTERVAL {
            self.note_time(task, now);
        }
    }

    fn tick(&mut self, task: &mut Task) {
        let (now, is_wanted) = (cycles(), task.space.is_wanted_urgently());
        self.note_time(task, now);
        let AddressSpace { guest, schedule, .. } = &mut *task.space;
        schedule.tick(guest.count(), now);
        if schedule.is_over(guest.count(), is_wanted) {
            task.yield_turn();
        }
    }

    /// Begins the log at a breakpoint of the search, or runs the instruction there.
    #[cold]
    fn pass_breakpoint(&mut self, task: &mut Task) {
        let (thread, AddressSpace { guest, range, .. }) = (&*task.thread, &mut *task.space);
        let Some(Breakpoint::Step { was_counted }) = range.at_breakpoint(guest, thread.ids())
        else {
            return;
        };
        if !self.step(task) && was_counted {
            task.space.range.undo_hit(&task.space.guest);
        }
    }

    /// Lets another thread run before a sampled instruction, or runs it.
    #[cold]
    fn pass_sample(&mut self, task: &mut Task, instruction: &Instruction) {
        let (id, AddressSpace { guest, race_finder, .. }) = (task.thread.id, &mut *task.space);
        let gives_way =
            race_finder.as_mut().is_some_and(|it| it.sample(&mut guest.machine, id, instruction));
        if gives_way && task.space.waiting() != 0 {
            task.yield_turn();
        } else {
            self.step(task);
        }
    }

    /// Runs one instruction, and returns whether it has run.
    fn step(&mut self, task: &mut Task) -> bool {
        let (guest, robust) = (&mut task.space.guest, task.thread.robust_list());
        let count = guest.count();
        let stop = match guest.machine.step() {
            Some(Stop::Hidden(_)) => step::step_once(guest, robust),
            other => other,
        };
        match stop {
            None => true,
            Some(Stop::Syscall) => self.system_call(task) != Outcome::NotStarted,
            Some(stop) => {
                self.handle(task, stop);
                task.space.guest.count() != count
            }
        }
    }
}

/// Passes on what the translator has noticed about the code.
fn note_remarks(guest: &mut Guest) {
    for remark in core::mem::take(&mut guest.machine.cpu.remarks) {
        match remark {
            Remark::UsedFeatures(used) => {
                if used.meets(Features::ESTIMATES) {
                    guest.log.store_estimates(&Estimates::of_host().to_bytes());
                }
                guest.log.control.used_features.fetch_or(used.0, Relaxed);
            }
            Remark::Refused(name) => {
                let name = format!("{name:?}").to_lowercase();
                let text = format!(
                    "the instruction {name} (SIGILL): it cannot be translated in this form"
                );
                guest.note(Topic::Denied, text);
            }
        }
    }
}
