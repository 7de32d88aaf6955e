//! Logs the whole state of a process in the middle of its run: as a [checkpoint], or where the range
//! begins if only a range of the first process is recorded.
//!
//! Until shortly before a count, or until a [search] ends, the guest runs with the log muted. Then
//! its whole state is logged. The supervisor cuts the exact range from that log.
//!
//! The rest of the recorder meets this at these methods of [`RangeRecorder`], and nowhere else:
//! `begin_process` at a start or a `fork`, `park` and `forget` when a thread waits or exits, `cap`,
//! `room`, `before_run` and `after_run` in the loop, `at_breakpoint` and `undo_hit`, and `before_end`.

mod checkpoint;
mod parked;
mod search;

use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::Limit;
use pinball_format::event::{Ending, Kind, Task};
use pinball_guest::{Count, Registers};
use pinball_link::{Checkpointing, Logged, Settings};

use self::checkpoint::Checkpointer;
use self::parked::ParkedTasks;
use self::search::Search;
use crate::memory::{Guest, dump};

/// More instructions than a guest can run past a limit.
const MARGIN: u64 = 1 << 16;

pub struct RangeRecorder {
    /// What is still to be logged.
    logged: Logged,
    /// The count at which the log is next turned on or off.
    edge: Count,
    /// The log has yet to begin.
    is_to_come: bool,
    /// It is kept up to date only for such a log, and for checkpoints.
    parked: ParkedTasks,
    checkpointing: Checkpointing,
    checkpointer: Option<Checkpointer>,
    search: Option<Search>,
}

/// What a breakpoint of the search meant.
#[derive(PartialEq, Eq)]
pub enum Breakpoint {
    LogBegan,
    /// The instruction must be stepped. If `was_counted` and it does not run, undo the hit.
    Step {
        was_counted: bool,
    },
}

impl RangeRecorder {
    pub fn new(&Settings { logged, checkpointing, .. }: &Settings) -> Self {
        let (parked, checkpointer) = (ParkedTasks::default(), Checkpointer::new(checkpointing));
        Self {
            logged,
            edge: Count::MAX,
            is_to_come: false,
            parked,
            checkpointing,
            checkpointer,
            search: None,
        }
    }

    /// What the program that an `execve` starts is still to log.
    pub fn logged(&self) -> Logged {
        self.logged
    }

    /// Must come before a process logs anything.
    pub fn begin_process(&mut self, guest: &mut Guest, process: u32) {
        (self.parked, self.checkpointer) =
            (ParkedTasks::default(), Checkpointer::new(self.checkpointing));
        let is_left_out = process != 0 && self.logged != Logged::All;
        self.set(guest, if is_left_out { Logged::Nothing } else { self.logged });
    }

    fn set(&mut self, guest: &mut Guest, logged: Logged) {
        let (is_to_come, edge) = match logged {
            Logged::All | Logged::Nothing => (false, Count::MAX),
            Logged::Range { start: ..=MARGIN, end } => (false, Count(end)),
            Logged::Range { start, .. } => (true, Count(start - MARGIN)),
            Logged::From { .. } => (true, Count::MAX),
        };
        guest.log.is_muted = is_to_come || logged == Logged::Nothing;
        guest.objects.is_unlogged = logged == Logged::Nothing;
        if let Some(search) = self.search.take() {
            search.end(guest);
        }
        if let Logged::From { address, .. } = logged {
            self.search = Some(Search::begin(guest, address));
        }
        (self.logged, self.edge, self.is_to_come) = (logged, edge, is_to_come);
    }

    /// Keeps the state of a task that has the CPU's vector registers, and is about to wait.
    #[inline]
    pub fn park(&mut self, guest: &mut Guest, ids: (Task, u32), at: (Count, &Registers)) {
        if self.is_to_come || self.checkpointer.is_some() {
            self.parked.park(&mut guest.machine.cpu, ids, at);
        }
    }

    pub fn forget(&mut self, task: Task) {
        self.parked.forget(task);
    }

    /// Takes a checkpoint if one is due. The guest must have come to a limit, or back from a call.
    #[inline]
    pub fn after_run(&mut self, guest: &mut Guest, current: (Task, u32)) {
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.take_if_due(guest, current, &mut self.parked);
        }
    }

    /// How many instructions may run in an order that is known only afterwards.
    pub fn room(&self, count: Count) -> u64 {
        match self.search {
            Some(_) => 0,
            None => count.budget_until(self.edge).unwrap_or(0),
        }
    }

    /// Ends a run of a process at the edge of the range.
    #[inline]
    pub fn cap(&self, limit: Limit, process: u32) -> Limit {
        let (Limit::About(until) | Limit::Exactly(until)) = limit;
        if until > self.edge && process == 0 { Limit::About(self.edge) } else { limit }
    }

    /// Turns the log on or off if the time has come, and moves the search's breakpoints.
    #[inline]
    pub fn before_run(&mut self, guest: &mut Guest, current: (Task, u32)) {
        if guest.count() >= self.edge {
            self.cross_edge(guest, current);
        } else if let Some(search) = &mut self.search {
            search.follow_mappings(guest);
        }
    }

    #[cold]
    fn cross_edge(&mut self, guest: &mut Guest, current: (Task, u32)) {
        let (Logged::Range { end, .. }, 0) = (self.logged, current.0.process) else { return };
        if self.is_to_come {
            return self.begin_log(guest, current, Count(end));
        }
        guest.log_event(Kind::End(Ending::Unrecorded));
        self.set(guest, Logged::Nothing);
    }

    /// Counts a run of the instruction at which the log begins, and begins it at the right one.
    #[cold]
    pub fn at_breakpoint(&mut self, guest: &mut Guest, current: (Task, u32)) -> Option<Breakpoint> {
        let (Some(search), Logged::From { nth, length, .. }) = (&mut self.search, self.logged)
        else {
            return None;
        };
        let was_counted = current.0.process == 0 && search.is_at_entry(guest);
        if was_counted && guest.log.control.hits.fetch_add(1, Relaxed) + 1 == nth {
            self.begin_log(guest, current, guest.count().saturating_add(length));
            return Some(Breakpoint::LogBegan);
        }
        search.follow_resolver(guest);
        Some(Breakpoint::Step { was_counted })
    }

    /// A fault or a signal came before the instruction. It counts when the guest comes back to it.
    pub fn undo_hit(&self, guest: &Guest) {
        if self.search.is_some() {
            guest.log.control.hits.fetch_sub(1, Relaxed);
        }
    }

    /// Logs the whole state, and all that follows up to the count `end`.
    fn begin_log(&mut self, guest: &mut Guest, (current, tid): (Task, u32), end: Count) {
        self.parked.stop_lanes(guest);
        self.set(guest, Logged::Range { start: 0, end: end.0 });
        // The translator's remarks on the code so far were muted, so it must make them again.
        guest.machine.flush();
        guest.log.start(&guest.machine.cpu, current, tid, false);
        self.parked.describe(current, |kind| guest.log_event(kind));
        let vectors = guest.machine.cpu.vectors();
        guest.log_vectors(&vectors);
        guest.log_registers();
        dump::log_all(guest);
        guest.log_event(Kind::Ready);
    }

    /// A process that ends before its range leaves a stream that says at which count it ended.
    pub fn before_end(&mut self, guest: &mut Guest, (current, tid): (Task, u32)) {
        if current.process == 0 && core::mem::take(&mut self.is_to_come) {
            guest.log.is_muted = false;
            guest.log.start(&guest.machine.cpu, current, tid, false);
            guest.log_event(Kind::Ready);
        }
    }
}
