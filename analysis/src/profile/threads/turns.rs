//! When each thread ran.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::activity::{Activity, State};

/// How many equal parts a timeline has.
pub const CELLS: usize = 100;

#[derive(Serialize)]
pub struct Thread {
    pub thread: u32,
    pub tid: u32,
    /// The last that it had; empty if the pinball does not show it.
    pub name: String,
    pub instructions: u64,
    /// The counts before its first instruction and after its last.
    pub start: u64,
    pub end: u64,
    /// How often a switch made it the running thread.
    pub turns: u64,
    /// Its instructions in each of the run's equal parts.
    pub timeline: Vec<u64>,
    #[serde(skip)]
    pub activity: Activity,
}

pub struct Turns {
    pub threads: BTreeMap<u32, Thread>,
    first_count: u64,
    cell: u64,
    /// The running thread, and the count at which its turn began.
    turn: Option<(u32, u64)>,
}

impl Turns {
    pub fn new(counts: Range<u64>) -> Self {
        let cell = counts.end.saturating_sub(counts.start).div_ceil(CELLS as u64).max(1);
        Self { threads: BTreeMap::new(), first_count: counts.start, cell, turn: None }
    }

    /// A thread that is alive at `count`.
    pub fn meet(&mut self, thread: u32, tid: u32, count: u64) -> &mut Thread {
        self.threads.entry(thread).or_insert_with(|| Thread {
            thread,
            tid,
            name: String::new(),
            instructions: 0,
            start: count,
            end: count,
            turns: 0,
            timeline: vec![0; CELLS],
            activity: Activity::new(count),
        })
    }

    pub fn switch(&mut self, thread: u32, tid: u32, count: u64) {
        self.end_turn(count);
        self.turn = Some((thread, count));
        self.meet(thread, tid, count).turns += 1;
    }

    /// Notes that a thread has been in `state` since its last instruction before `count`, and
    /// returns where that ended.
    pub fn stood(&mut self, thread: u32, count: u64, state: State) -> u64 {
        let has_run = self.turn.is_some_and(|(running, start)| running == thread && start < count);
        self.threads.get_mut(&thread).filter(|_| !has_run).map_or(count, |thread| {
            thread.activity.extend_to(count, state);
            thread.end
        })
    }

    pub fn end_turn(&mut self, to: u64) {
        let Some((number, mut from)) = self.turn.take().filter(|&(_, from)| from < to) else {
            return;
        };
        let Some(thread) = self.threads.get_mut(&number) else { return };
        thread.activity.extend_to(from, State::Ready);
        thread.activity.extend_to(to, State::Running);
        (thread.instructions, thread.end) = (thread.instructions + (to - from), to);
        while from < to {
            let cell = from.saturating_sub(self.first_count) / self.cell;
            let end = to.min(self.first_count + (cell + 1) * self.cell);
            thread.timeline[(cell as usize).min(CELLS - 1)] += end - from;
            from = end;
        }
    }
}
