//! When each thread ran, and which locks made threads wait. Time is the process's count.

mod activity;
mod turns;
mod watcher;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use pinball_replayer::tool::Guest;
use pinball_replayer::{Error, Session};
use rustc_hash::FxHashMap;
use serde::Serialize;

use self::activity::{State, Stretch};
pub use self::turns::CELLS;
use self::turns::Thread;
use self::watcher::{Key, Watcher};
use super::graph::{Graph, Measure};
use super::places::{Place, Places};
use super::report::{Axis, Report, Slice, Table, Timeline, Track};
use super::show;
use super::view::{Followed, Scope, follow};
use crate::callers::CallStack;
use crate::futex::Awaited;

/// Each list of waits has the longest first.
#[derive(Serialize)]
pub struct Threads {
    pub locks: Vec<Lock>,
    /// The waits for anything but a lock.
    pub idle: Vec<Waiting>,
    pub threads: Vec<Thread>,
    pub waits: Vec<Wait>,
    #[serde(skip)]
    pub counts: Range<u64>,
    #[serde(skip)]
    names: FxHashMap<u64, Option<String>>,
}

#[derive(Serialize)]
pub struct Lock {
    /// The variable that holds it, unless it is on the heap or a stack.
    pub name: Option<String>,
    pub address: String,
    pub waits: u64,
    /// Those that other threads ran during each wait, summed.
    pub instructions: u64,
    /// The waits by where they were.
    pub waiters: Vec<Waiting>,
    /// The waits by where the lock's holder let go of it.
    pub holders: Vec<Waiting>,
}

/// The waits that have one call stack in common.
#[derive(Serialize)]
pub struct Waiting {
    /// Those that had the stack.
    pub threads: Vec<u32>,
    pub waits: u64,
    pub instructions: u64,
    pub stack: CallStack,
}

/// All waits of one thread, from one call stack, on one futex, that one other thread ended.
#[derive(Serialize)]
pub struct Wait {
    pub thread: u32,
    /// `None` if no thread of the process ended it: a timeout, a signal or the process's end did.
    pub waited_for: Option<u32>,
    /// The address of the futex, which is within the mutex, condition or thread.
    pub lock: String,
    pub kind: Awaited,
    pub count: u64,
    /// The instructions that the other threads ran meanwhile.
    pub instructions: u64,
    /// It was still waiting when the pinball ended.
    pub unfinished: bool,
    pub stack: CallStack,
}

/// How many waits, and their instructions.
type Sums = (u64, u64);

/// Replays the scope, from where `session` stands. `progress` is told each count that is reached.
pub fn threads(
    session: &mut Session,
    scope: Scope,
    progress: &mut dyn FnMut(u64),
) -> Result<Threads, Error> {
    let (mut watcher, process) = (Watcher::new(scope), session.process());
    for live in session.threads()?.into_iter().filter(|it| it.task.process == process) {
        watcher.turns.meet(live.task.thread, live.tid, scope.start);
    }
    let Followed { mut stacks, symbols, end } = follow(session, scope, &mut watcher, progress)?;
    watcher.finish(session, &mut stacks, &Guest::running(&symbols), end)?;
    let (Watcher { turns, waits, names, .. }, places) = (watcher, &stacks.places);
    let idle = waits.iter().filter(|(key, _)| key.kind != Awaited::Lock);
    let is_wanted = |it: &Thread| scope.thread.is_none_or(|wanted| wanted == it.thread);
    Ok(Threads {
        locks: locks(&waits, &names, places),
        idle: by_stack(idle.map(|(key, &sums)| (key.thread, &key.stack, sums)), places),
        threads: turns.threads.into_values().filter(is_wanted).collect(),
        waits: list(&waits, places),
        counts: scope.start..scope.end,
        names,
    })
}

fn by_stack<'a>(
    waits: impl Iterator<Item = (u32, &'a Vec<Place>, Sums)>,
    places: &Places,
) -> Vec<Waiting> {
    let mut groups = BTreeMap::<_, (BTreeSet<u32>, Sums)>::new();
    for (thread, stack, (count, instructions)) in waits {
        let (threads, sums) = groups.entry(stack).or_default();
        threads.insert(thread);
        *sums = (sums.0 + count, sums.1 + instructions);
    }
    let mut all =
        Vec::from_iter(groups.into_iter().map(|(stack, (threads, (waits, instructions)))| {
            let threads = threads.into_iter().collect();
            Waiting { threads, waits, instructions, stack: places.call_stack(stack) }
        }));
    all.sort_by_key(|it| Reverse((it.instructions, it.waits)));
    all
}

fn locks(
    waits: &BTreeMap<Key, Sums>,
    names: &FxHashMap<u64, Option<String>>,
    places: &Places,
) -> Vec<Lock> {
    let mut waits = Vec::from_iter(waits.iter().filter(|(key, _)| key.kind == Awaited::Lock));
    waits.sort_by_key(|(key, _)| key.address);
    let lock = |waits: &[(&Key, &Sums)]| {
        let (address, all) = (waits[0].0.address, waits.iter());
        let holders =
            all.clone().filter_map(|&(key, &sums)| Some((key.waited_for?, &key.waker, sums)));
        Lock {
            name: names[&address].clone(),
            address: format!("{address:#x}"),
            waits: all.clone().map(|(_, sums)| sums.0).sum(),
            instructions: all.clone().map(|(_, sums)| sums.1).sum(),
            waiters: by_stack(all.map(|&(key, &sums)| (key.thread, &key.stack, sums)), places),
            holders: by_stack(holders, places),
        }
    };
    let mut locks = Vec::from_iter(waits.chunk_by(|a, b| a.0.address == b.0.address).map(lock));
    locks.sort_by_key(|it| Reverse((it.instructions, it.waits)));
    locks
}

fn list(waits: &BTreeMap<Key, Sums>, places: &Places) -> Vec<Wait> {
    let row = |it: &Key| (it.thread, it.waited_for, it.address, it.unfinished);
    let is_same = |a: &(&Key, _), b: &(&Key, _)| row(a.0) == row(b.0) && a.0.stack == b.0.stack;
    let wait = |same: &[(&Key, &Sums)]| {
        let &Key { thread, waited_for, address, kind, unfinished, ref stack, .. } = same[0].0;
        let (count, instructions) =
            same.iter().fold((0, 0), |sum, (_, it)| (sum.0 + it.0, sum.1 + it.1));
        let (lock, stack) = (format!("{address:#x}"), places.call_stack(stack));
        Wait { thread, waited_for, lock, kind, count, instructions, unfinished, stack }
    };
    let mut all = Vec::from_iter(Vec::from_iter(waits).chunk_by(is_same).map(wait));
    all.sort_by_key(|wait| Reverse(wait.instructions));
    all
}

impl Threads {
    fn slice(&self, &Stretch { state, start, end }: &Stretch) -> Slice {
        let (category, name) = match state {
            State::Running => ("running", "running".into()),
            State::Ready => ("ready", "ready to run".into()),
            State::Idle => ("idle", "idle".into()),
            State::Locked(address) => match self.names.get(&address) {
                Some(Some(name)) => ("locked", format!("waits for {name}")),
                _ => ("locked", format!("waits for {address:#x}")),
            },
        };
        Slice { name, category, start, end }
    }
}

impl Report for Threads {
    fn tables(&self) -> Vec<Table> {
        show::threads(self)
    }

    fn graphs(&self) -> Vec<Graph> {
        let waiters = || self.locks.iter().flat_map(|lock| &lock.waiters);
        vec![
            Graph::of_stacks(Measure::Waiting, waiters().map(|it| (&it.stack, it.instructions))),
            Graph::of_stacks(Measure::Waits, waiters().map(|it| (&it.stack, it.waits))),
        ]
    }

    fn timeline(&self) -> Timeline {
        let track = |it: &Thread| Track {
            thread: it.thread,
            name: format!("{} {}", it.thread, it.name),
            slices: it.activity.stretches.iter().map(|stretch| self.slice(stretch)).collect(),
        };
        let tracks = self.threads.iter().map(track).collect();
        Timeline { axis: Axis::Count, tracks, counters: Vec::new() }
    }
}
