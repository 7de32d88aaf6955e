//! One order of the threads' instructions that obeys every `.race` line.

use std::collections::BTreeSet;

use super::step::{Action, result_of};
use super::thread::Thread;

/// A stretch of one thread: it goes on until it has done `steps` steps and `count` instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Turn {
    pub thread: usize,
    pub steps: usize,
    pub count: u64,
    /// The thread that its last step makes.
    pub child: Option<usize>,
}

struct Scheduler<'a> {
    threads: &'a [Thread],
    /// Each thread's last turn.
    reached: Vec<Turn>,
    unborn: BTreeSet<usize>,
}

/// The turns, or else a thread that can never finish.
pub fn schedule(threads: &[Thread], first_threads: usize) -> Result<Vec<Turn>, usize> {
    let all = 0..threads.len();
    let reached = all.clone().map(|thread| Turn { thread, ..Turn::default() }).collect();
    let mut scheduler = Scheduler { threads, reached, unborn: (first_threads..all.end).collect() };
    let mut turns = Vec::new();
    loop {
        let before = turns.len();
        turns.extend(all.clone().filter_map(|thread| scheduler.advance(thread, false)));
        if turns.len() == before {
            // An exit may be the whole process's, so each waits for as long as it can, and the
            // first thread's the longest.
            match all.clone().rev().find_map(|thread| scheduler.advance(thread, true)) {
                Some(turn) => turns.push(turn),
                None => break,
            }
        }
    }
    let is_stuck = |&thread: &usize| {
        scheduler.unborn.contains(&thread)
            || scheduler.reached[thread].steps < threads[thread].steps.len()
    };
    all.into_iter().find(is_stuck).map_or(Ok(turns), Err)
}

impl Scheduler<'_> {
    /// Lets a thread go as far as it can; `None` if that is nowhere.
    fn advance(&mut self, index: usize, may_exit: bool) -> Option<Turn> {
        if self.unborn.contains(&index) {
            return None;
        }
        let (thread, before) = (&self.threads[index], self.reached[index]);
        let mut turn = Turn { child: None, count: thread.totals.instructions, ..before };
        for step in &thread.steps[before.steps..] {
            let blocked = match step.action {
                Action::Wait { thread, count } if thread == index => count >= step.instruction,
                Action::Wait { thread, count } => self.reached[thread].count < count,
                Action::Exit { .. } => !may_exit,
                _ => false,
            };
            if blocked {
                turn.count = step.instruction - 1;
                break;
            }
            turn.steps += 1;
            if let Action::Syscall { ref results, clones: true } = step.action {
                (turn.count, turn.child) = (step.instruction, self.bear(result_of(results)));
                break;
            }
        }
        self.reached[index] = turn;
        ((turn.steps, turn.count) != (before.steps, before.count)).then_some(turn)
    }

    /// The thread that a `clone` with this result made: the one with that id, or else the next.
    fn bear(&mut self, result: Option<i64>) -> Option<usize> {
        if result.is_some_and(i64::is_negative) {
            return None;
        }
        let has_id = |&&thread: &&usize| Some(self.threads[thread].totals.tid.into()) == result;
        let child = *self.unborn.iter().find(has_id).or(self.unborn.first())?;
        self.unborn.take(&child)
    }
}
