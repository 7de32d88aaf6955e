//! Finds the waits of a replay in its `futex` calls, each with the thread that ended it.

use std::collections::BTreeMap;

use pinball_guest::registers::{RAX, SYSCALL_ARGUMENTS};
use pinball_replayer::tool::{Guest, Probe, Syscall, Wants};
use pinball_replayer::{Error, GuestAddr, Session};
use rustc_hash::FxHashMap;

use super::activity::State;
use super::turns::Turns;
use crate::futex::{Awaited, FUTEX, Futex};
use crate::profile::places::Place;
use crate::profile::stacks::Stacks;
use crate::profile::view::{Scope, View};

const EXIT: u64 = 60;
const EAGAIN: i64 = 11;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Where a mutex of glibc has its owner's id.
const OWNER_OFFSET: u64 = 8;
/// Readers and writers sleep on different words, within these first bytes of their lock.
const RWLOCK_BYTES: u64 = 16;
const RWLOCK_FUNCTIONS: [&str; 9] = [
    "::pthread_rwlock_rdlock",
    "::pthread_rwlock_wrlock",
    "::pthread_rwlock_timedrdlock",
    "::pthread_rwlock_timedwrlock",
    "::pthread_rwlock_clockrdlock",
    "::pthread_rwlock_clockwrlock",
    "::std::sys::sync::rwlock::futex::RwLock::read_contended",
    "::std::sys::sync::rwlock::futex::RwLock::write_contended",
    "::std::sys::locks::rwlock::futex::RwLock::write_contended",
];

/// What waits must have in common to be summed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub thread: u32,
    pub waited_for: Option<u32>,
    pub address: u64,
    pub kind: Awaited,
    pub unfinished: bool,
    pub stack: Vec<Place>,
    /// Where the other thread woke it; empty if none did.
    pub waker: Vec<Place>,
}

/// The last call that woke a futex.
struct Wake {
    thread: u32,
    count: u64,
    stack: Vec<Place>,
}

pub struct Watcher {
    pub turns: Turns,
    /// How many waits, and the instructions meanwhile.
    pub waits: BTreeMap<Key, (u64, u64)>,
    /// The variable at each address that was waited on.
    pub names: FxHashMap<u64, Option<String>>,
    thread: Option<u32>,
    wakes: FxHashMap<u64, Wake>,
    last_exit: Option<(u32, u64)>,
    /// The reader-writer lock that each thread asked for last.
    rwlocks: FxHashMap<u32, u64>,
    kinds: FxHashMap<Vec<Place>, Awaited>,
}

impl Watcher {
    pub fn new(scope: Scope) -> Self {
        let (waits, names, wakes, rwlocks, kinds) = Default::default();
        let (turns, thread) = (Turns::new(scope.start..scope.end), scope.thread);
        Self { turns, waits, names, thread, wakes, last_exit: None, rwlocks, kinds }
    }

    /// A wait that no thread has ended, and the count at which it began.
    fn wait(
        &mut self,
        (thread, count): (u32, u64),
        futex: Futex,
        place: Place,
        stacks: &Stacks,
    ) -> (Key, u64) {
        let stack = Vec::from_iter(stacks.trace(thread, Some(place)));
        let classify = |stack: &Vec<_>| futex.awaited(stacks.places.call_stack(stack).functions());
        let kind = *self.kinds.entry(stack.clone()).or_insert_with_key(classify);
        let is_around = |lock: &u64| futex.address().wrapping_sub(*lock) < RWLOCK_BYTES;
        let address =
            self.rwlocks.get(&thread).copied().filter(is_around).unwrap_or(futex.address());
        let state = if kind == Awaited::Lock { State::Locked(address) } else { State::Idle };
        let began = self.turns.stood(thread, count, state);
        let waker = Vec::new();
        (Key { thread, waited_for: None, address, kind, unfinished: false, stack, waker }, began)
    }

    fn add(&mut self, key: Key, instructions: u64, guest: &Guest) {
        if self.thread.is_none_or(|wanted| wanted == key.thread) {
            self.names.entry(key.address).or_insert_with(|| guest.variable(key.address));
            let sums = self.waits.entry(key).or_default();
            *sums = (sums.0 + 1, sums.1 + instructions);
        }
    }

    fn waited(&mut self, call: &Syscall, place: Place, stacks: &Stacks, guest: &Guest) {
        let futex = Futex(call.arguments);
        let (mut key, began) = self.wait((call.thread, call.count), futex, place, stacks);
        let is_since = |other: u32, count: u64| other != call.thread && count >= began;
        if call.result == Some(0) {
            let wake = self.wakes.get(&futex.address()).filter(|it| is_since(it.thread, it.count));
            // A join waits for the word that holds the thread's id to be cleared.
            let mut ended = self.turns.threads.values().filter(|it| it.end >= began);
            let joined = || ended.find(|it| it.tid == futex.expected()).map(|it| it.thread);
            let exited = self.last_exit.filter(|&(other, count)| is_since(other, count));
            key.waited_for = wake.map(|it| it.thread).or_else(joined).or(exited.map(|it| it.0));
            key.waker = wake.map_or(Vec::new(), |it| it.stack.clone());
        }
        if key.waited_for.is_some() || !futex.takes_priority_lock() {
            self.add(key, call.count - began, guest);
        }
    }

    /// Takes the names of the threads that are left, and their waits. A wait is logged when it
    /// ends, so those of a deadlock show only in the last registers.
    pub fn finish(
        &mut self,
        session: &mut Session,
        stacks: &mut Stacks,
        guest: &Guest,
        end: u64,
    ) -> Result<(), Error> {
        self.turns.end_turn(end);
        let process = session.process();
        for live in session.threads()?.into_iter().filter(|it| it.task.process == process) {
            let (thread, registers) = (live.task.thread, live.registers);
            let name = live.name.split(|&byte| byte == 0).next().unwrap_or_default();
            self.turns.meet(thread, live.tid, end).name = String::from_utf8_lossy(name).into();
            let futex = Futex(SYSCALL_ARGUMENTS.map(|register| registers.0[register]));
            let (mut code, mut owner) = ([0; 2], [0; 4]);
            session.read_memory(registers.pc(), &mut code)?;
            if code != SYSCALL || registers.0[RAX] != FUTEX || !futex.waits() {
                self.turns.stood(
                    thread,
                    end,
                    if code == SYSCALL { State::Idle } else { State::Ready },
                );
                continue;
            }
            let place = stacks.places.site(registers.pc().0, guest);
            let (mut key, began) = self.wait((thread, end), futex, place, stacks);
            session.read_memory(GuestAddr(key.address).wrapping_add(OWNER_OFFSET), &mut owner)?;
            let owner = self.turns.threads.values().find(|it| it.tid == u32::from_le_bytes(owner));
            key.waited_for = owner.map(|it| it.thread).filter(|_| key.kind == Awaited::Lock);
            self.add(Key { unfinished: true, ..key }, end.saturating_sub(began), guest);
        }
        Ok(())
    }
}

impl View for Watcher {
    fn wants(&self, wants: Wants) -> Wants {
        RWLOCK_FUNCTIONS.into_iter().fold(wants, Wants::probes)
    }

    fn enter(&mut self, probe: &Probe, _: &Stacks) {
        self.rwlocks.insert(probe.thread, probe.arguments[0]);
    }

    fn syscall(&mut self, call: &Syscall, place: Place, stacks: &Stacks, guest: &Guest) {
        let (futex, thread, count) = (Futex(call.arguments), call.thread, call.count);
        match call.number {
            EXIT => self.last_exit = Some((thread, count)),
            FUTEX if futex.wakes() => {
                let stack = stacks.trace(thread, Some(place)).collect();
                self.wakes.insert(futex.address(), Wake { thread, count, stack });
            }
            FUTEX if futex.waits() && call.result != Some(-EAGAIN) => {
                self.waited(call, place, stacks, guest);
            }
            _ => _ = self.turns.stood(thread, count, State::Idle),
        }
    }

    fn switch(&mut self, thread: u32, tid: u32, count: u64) {
        self.turns.switch(thread, tid, count);
    }

    fn thread_ended(&mut self, thread: u32, name: &[u8]) {
        let ended = self.turns.threads.get_mut(&thread);
        ended.into_iter().for_each(|it| it.name = String::from_utf8_lossy(name).into());
    }
}
