//! Runs a thread on a lane: gives up the turn, runs a stretch, and commits it when the turn is back.

use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::{Lane, LaneExit, Stop};
use pinball_format::event::Kind;

use crate::host::clock::cycles;
use crate::state::lanes::VACANCIES;
use crate::state::{AddressSpace, Task, rseq};

/// Nearer than this to the edge of a range, threads take turns.
const LEAST_BUDGET: u64 = 1 << 18;
/// A thread that has run this many cycles, some 10 ms, gives way to one that waits.
const SLICE: u64 = 1 << 25;
/// How long a thread waits for each that does, in case a running one has blocked without a word.
const PATIENCE_MS: u64 = 4;

/// What a thread remembers from one stretch to the next.
#[derive(Default)]
pub struct Stretcher {
    /// The cycles that it has run since it last waited.
    used: u64,
    /// Its restartable sequence needs the turn for some instruction, so it would be aborted for ever.
    needs_turn: bool,
}

impl Stretcher {
    /// Runs a stretch, and says why it ended. `None` if the thread must take a turn instead.
    pub fn run(&mut self, task: &mut Task) -> Option<Stop> {
        if core::mem::take(&mut task.thread.has_yielded) {
            self.used = SLICE;
        }
        let AddressSpace { guest, lanes, range, .. } = &*task.space;
        let room = range.room(guest.count()).saturating_sub(lanes.budgets()) / 2;
        if room < LEAST_BUDGET || core::mem::take(&mut self.needs_turn) {
            return None;
        } else if !lanes.has_vacancy() || lanes.waiting != 0 && self.used >= SLICE {
            self.await_vacancy(task);
            return Some(Stop::Limit);
        }
        let budget = room.min(lanes.budget());
        // Other stretches may be committed before this one.
        abort_sequence(task);
        let AddressSpace { guest, lanes, .. } = &mut *task.space;
        task.thread.robust_list().register();
        task.thread.robust_list().publish_unshared(guest);
        let mut lane = lanes.take(&mut guest.machine, task.thread.id.thread)?;
        let exit = match guest.machine.begin_stretch(&mut lane, budget) {
            Ok(()) => self.run_begun(task, &mut lane, budget),
            Err(exit) => exit,
        };
        task.space.lanes.give_back(lane);
        let guest = task.guest();
        Some(match exit {
            LaneExit::Stop(stop) => stop,
            LaneExit::Step if guest.is_at_breakpoint() => Stop::Breakpoint,
            LaneExit::Step => guest.machine.step().unwrap_or(Stop::Limit),
            LaneExit::Limit | LaneExit::Linked | LaneExit::Handover(_) => Stop::Limit,
        })
    }

    fn run_begun(&mut self, task: &mut Task, lane: &mut Lane, budget: u64) -> LaneExit {
        let (thread, began) = (&mut *task.thread, cycles());
        let AddressSpace { guest, lanes, .. } = &mut *task.space;
        guest.robust_lists_on_lanes[lane.number()] = Some((thread.robust_head, thread.mailbox));
        guest.log_event(Kind::Stretch);
        lanes.note_begin(lane, budget, began);
        // SAFETY: the lane has begun its stretch, and fills the report as it stops.
        let report = unsafe { guest.log.stretches.begin(lane.number()) };
        let (ids, mailbox, saved) = (thread.ids(), thread.mailbox, &mut thread.saved);
        let work = || {
            lane.run(
                || mailbox.has_mail(),
                |cpu, at_call| {
                    *saved = (cpu.registers, *cpu.xmm());
                    report.fill(ids, cpu, at_call)
                },
            );
            cycles()
        };
        task.space.spin_while_waiting(true);
        // SAFETY: a lane does not use the heap.
        let stopped_at = unsafe { task.space.unlocked(0, work) };
        self.used += stopped_at.saturating_sub(began);
        task.become_current();

        let AddressSpace { guest, lanes, .. } = &mut *task.space;
        guest.robust_lists_on_lanes[lane.number()] = None;
        let is_new = guest.machine.end_stretch(lane);
        guest.log.end_stretch(&mut guest.machine.cpu, lane.number(), is_new);
        let exit = guest.machine.follow_stretch(lane);
        lanes.note_end(lane, stopped_at, exit != LaneExit::Linked);
        if let LaneExit::Handover(address) = exit {
            let code = guest.registers().rip;
            guest.log_event(Kind::Handover { address: address.0, code });
        }
        if abort_sequence(task) {
            self.needs_turn = matches!(exit, LaneExit::Step | LaneExit::Stop(_));
            return LaneExit::Limit;
        }
        exit
    }

    fn await_vacancy(&mut self, task: &mut Task) {
        let (mailbox, lanes) = (task.thread.mailbox, &mut task.space.lanes);
        lanes.offer_vacancy();
        lanes.end_older(cycles().saturating_sub(SLICE / 4));
        (lanes.waiting, self.used) = (lanes.waiting + 1, 0);
        let (seen, patience) = (VACANCIES.load(Relaxed), PATIENCE_MS * u64::from(lanes.waiting));
        // SAFETY: the sleep does not use the heap.
        unsafe { task.wait_without_turn(|| mailbox.wait_unless_mail(&VACANCIES, seen, patience)) };
        task.space.lanes.waiting -= 1;
    }
}

fn abort_sequence(task: &mut Task) -> bool {
    task.thread.rseq.is_some_and(|area| rseq::abort(task.guest(), area))
}
