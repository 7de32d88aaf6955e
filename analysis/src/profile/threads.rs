//! When each thread ran, and who waited for whom on which lock. Time is the process's count.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use pinball_replayer::tool::{Guest, Syscall};
use pinball_replayer::{Error, GuestAddr, Session};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::places::{Caller, Place};
use super::stacks::Stacks;
use super::view::{View, follow};

/// How many equal parts a timeline has.
pub const CELLS: usize = 100;

const FUTEX: u64 = 202;
const EXIT: u64 = 60;
const EAGAIN: i64 = 11;
/// The operations of `futex`, without their flags.
const OPERATION: u64 = 0x7f;
const WAITS: [u64; 5] = [0, 6, 9, 11, 13];
const WAKES: [u64; 7] = [1, 3, 4, 5, 7, 10, 12];
const LOCKS_THAT_NEED_NOT_SLEEP: [u64; 2] = [6, 13];
const SYSCALL: [u8; 2] = [0x0f, 0x05];

#[derive(Serialize)]
pub struct Threads {
    pub threads: Vec<Thread>,
    /// Sorted by length, the longest first.
    pub waits: Vec<Wait>,
}

#[derive(Serialize)]
pub struct Thread {
    pub thread: u32,
    pub tid: u32,
    pub instructions: u64,
    /// The counts before its first instruction and after its last.
    pub start: u64,
    pub end: u64,
    /// How often a switch made it the running thread.
    pub turns: u64,
    /// Its instructions in each of the run's equal parts.
    pub timeline: Vec<u64>,
}

/// All waits of one thread, from one call stack, on one lock, that one other thread ended.
#[derive(Serialize)]
pub struct Wait {
    pub thread: u32,
    /// `None` if no thread of the process ended it: a timeout, a signal or the process's end did.
    pub waited_for: Option<u32>,
    /// The address of the futex, which is within the mutex, condition or thread.
    pub lock: String,
    pub count: u64,
    /// The instructions that the other threads ran meanwhile.
    pub instructions: u64,
    /// It was still waiting when the pinball ended.
    pub unfinished: bool,
    pub stack: Vec<Caller>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    thread: u32,
    waited_for: Option<u32>,
    lock: u64,
    unfinished: bool,
    stack: Vec<Place>,
}

#[derive(Default)]
struct Watcher {
    first_count: u64,
    cell: u64,
    threads: BTreeMap<u32, Thread>,
    /// The running thread, and the count at which its turn began.
    turn: (u32, u64),
    /// Where each live thread's last instruction ended, unless it is the running one.
    paused: FxHashMap<u32, u64>,
    /// Where the running thread's last instruction before this turn ended.
    resumed: Option<u64>,
    /// The last thread that woke each futex, and when.
    wakes: FxHashMap<u64, (u32, u64)>,
    last_exit: Option<(u32, u64)>,
    waits: BTreeMap<Key, (u64, u64)>,
}

/// Replays to the end. `progress` is told each count that is reached.
pub fn threads(session: &mut Session, progress: &mut dyn FnMut(u64)) -> Result<Threads, Error> {
    let listed = session.recording().pinball().manifest().process(session.process());
    let (first_count, last) = listed.map_or((0, 0), |it| (it.first_count, it.instructions));
    let cell = last.saturating_sub(first_count).div_ceil(CELLS as u64).max(1);
    let mut watcher = Watcher { first_count, cell, ..Watcher::default() };
    let (mut stacks, end) = follow(session, &mut watcher, progress)?;
    watcher.end_turn(end);
    watcher.add_sleepers(session, &mut stacks, end)?;
    let wait = |(key, (count, instructions)): (Key, _)| {
        let Key { thread, waited_for, lock, unfinished, stack } = key;
        let (lock, stack) = (format!("{lock:#x}"), stacks.places.callers(&stack));
        Wait { thread, waited_for, lock, count, instructions, unfinished, stack }
    };
    let mut waits: Vec<_> = watcher.waits.into_iter().map(wait).collect();
    waits.sort_by_key(|wait| Reverse(wait.instructions));
    Ok(Threads { threads: watcher.threads.into_values().collect(), waits })
}

impl Watcher {
    /// Where the running thread's last instruction before `count` ended.
    fn last_ran(&self, count: u64) -> u64 {
        self.resumed.filter(|_| count == self.turn.1).unwrap_or(count)
    }

    fn end_turn(&mut self, to: u64) {
        let ((number, mut from), paused) = (self.turn, self.last_ran(to));
        let Some(thread) = self.threads.get_mut(&number) else { return };
        self.paused.insert(number, paused);
        thread.instructions += to.saturating_sub(from);
        thread.end = if to > from { to } else { thread.end };
        while from < to {
            let cell = from.saturating_sub(self.first_count) / self.cell;
            let end = to.min(self.first_count + (cell + 1) * self.cell);
            thread.timeline[(cell as usize).min(CELLS - 1)] += end - from;
            from = end;
        }
    }

    fn add(&mut self, key: Key, instructions: u64) {
        let sums = self.waits.entry(key).or_default();
        *sums = (sums.0 + 1, sums.1 + instructions);
    }

    fn waited(&mut self, call: &Syscall, place: Place, stacks: &Stacks) {
        let began = self.last_ran(call.count);
        let (thread, lock) = (call.thread, call.arguments[0]);
        let since = |&(other, count): &(u32, u64)| other != thread && count >= began;
        // A join waits for the word that holds the thread's id to be cleared.
        let is_joined = |it: &&Thread| u64::from(it.tid) == call.arguments[2] && it.end >= began;
        let joined = || self.threads.values().find(is_joined).map(|it| it.thread);
        let waker = self.wakes.get(&lock).copied().filter(since).map(|(other, _)| other);
        let exited = self.last_exit.filter(since).map(|(other, _)| other);
        let waited_for = waker.or_else(joined).or(exited).filter(|_| call.result == Some(0));
        if waited_for.is_some()
            || !LOCKS_THAT_NEED_NOT_SLEEP.contains(&(call.arguments[1] & OPERATION))
        {
            let stack = stacks.trace(thread, Some(place)).collect();
            self.add(
                Key { thread, waited_for, lock, unfinished: false, stack },
                call.count - began,
            );
        }
    }

    /// A wait is logged when it ends, so those of a deadlock show only in the last registers.
    fn add_sleepers(
        &mut self,
        session: &mut Session,
        stacks: &mut Stacks,
        end: u64,
    ) -> Result<(), Error> {
        let symbols = session.symbols()?;
        for sleeper in session.threads()? {
            let [rax, _, _, _, _, _, operation, lock, .., rip, _, _, _] = sleeper.registers.0;
            let (thread, mut code, mut owner) = (sleeper.task.thread, [0; 2], [0; 4]);
            session.read_memory(GuestAddr(rip), &mut code)?;
            if code == SYSCALL && rax == FUTEX && WAITS.contains(&(operation & OPERATION)) {
                // A mutex of glibc has its owner's id here.
                session.read_memory(GuestAddr(lock).wrapping_add(8), &mut owner)?;
                let owner = self.threads.values().find(|it| it.tid == u32::from_le_bytes(owner));
                let place = stacks.places.at(rip, &Guest::running(&symbols)).place;
                let (waited_for, stack) =
                    (owner.map(|it| it.thread), stacks.trace(thread, Some(place)).collect());
                let waited = self.paused.get(&thread).map_or(0, |began| end.saturating_sub(*began));
                self.add(Key { thread, waited_for, lock, unfinished: true, stack }, waited);
            }
        }
        Ok(())
    }
}

impl View for Watcher {
    fn syscall(&mut self, call: &Syscall, place: Place, stacks: &Stacks) {
        let operation = call.arguments[1] & OPERATION;
        if call.number == EXIT {
            self.last_exit = Some((call.thread, call.count));
        } else if call.number == FUTEX && WAKES.contains(&operation) {
            self.wakes.insert(call.arguments[0], (call.thread, call.count));
        } else if call.number == FUTEX && WAITS.contains(&operation) && call.result != Some(-EAGAIN)
        {
            self.waited(call, place, stacks);
        }
    }

    fn switch(&mut self, thread: u32, tid: u32, count: u64) {
        self.end_turn(count);
        (self.turn, self.resumed) = ((thread, count), self.paused.remove(&thread));
        let (start, end, timeline) = (count, count, vec![0; CELLS]);
        let new = Thread { thread, tid, instructions: 0, start, end, turns: 0, timeline };
        self.threads.entry(thread).or_insert(new).turns += 1;
    }
}
