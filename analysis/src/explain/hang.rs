//! Who waits for whom, in a process that did not end by itself.

use std::collections::BTreeMap;

use pinball_replayer::Error;
use pinball_replayer::history::{Stop, Traps};

use super::events::Events;
use super::past::{Past, no_traps, watch};
use super::report::{Address, Findings, Moment, Role, Thread, Wait};
use super::spin;
use crate::futex::{Awaited, Futex};

/// Where glibc's mutex has its owner's id, and its reader-writer lock that of its writer.
const MUTEX_OWNER: u64 = 8;
const RWLOCK_WRITER: u64 = 24;
/// Its waiters sleep on one of the two words at this offset.
const RWLOCK_FUTEXES: u64 = 8;
/// Its first word counts the readers above so many bits of flags.
const RWLOCK_FLAG_BITS: u32 = 3;
/// The state of Rust's reader-writer lock while a writer has it, without the bits for waiters.
const RUST_WRITE_LOCKED: u64 = 0x3fff_ffff;
const CONDITION_BYTES: u64 = 48;
const SIGNALLERS: [&str; 2] = ["::pthread_cond_signal", "::pthread_cond_broadcast"];
/// Each waiter writes a lock's word a few times, and other readers may have come and gone.
const WRITES_PER_THREAD: usize = 16;
/// Each can cost a replay.
const MOST_CONDITIONS: usize = 2;
const MOST_LOOPS: usize = 4;
/// A loop that polls is mostly found in one of these.
const POLLING_CALLS: [&str; 3] = ["sched_yield", "nanosleep", "clock_nanosleep"];

/// The four bytes of a lock that count its holders.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Word {
    address: u64,
    holders: Holders,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holders {
    /// It has one unless it is 0.
    One,
    GlibcReaders,
    RustReaders,
}

impl Word {
    fn holders(self, past: &mut Past) -> Result<i64, Error> {
        let value = past.number(self.address, 4)?;
        Ok(match self.holders {
            Holders::One => value.min(1),
            Holders::GlibcReaders => value >> RWLOCK_FLAG_BITS,
            Holders::RustReaders => value & RUST_WRITE_LOCKED,
        } as i64)
    }
}

/// Fills in the threads' waits and loops, and returns the cycle. `past` stands at the end.
pub fn examine(
    past: &mut Past,
    events: &Events,
    threads: &mut [Thread],
    found: &mut Findings,
) -> Result<Vec<u32>, Error> {
    let (end, tids) = (past.count(), Vec::from_iter(threads.iter().map(|it| (it.tid, it.index))));
    let mut words = Vec::new();
    for thread in threads.iter_mut() {
        let futex = Futex(thread.arguments);
        if thread.syscall != Some("futex") || !futex.waits() {
            continue;
        }
        let (kind, address) = (futex.awaited(thread.stack.functions()), futex.address());
        // Without the C library's debug file, the function that joins has no name.
        let joined = tids.iter().find(|it| kind != Awaited::Lock && futex.joins(it.0));
        let kind = joined.map_or(kind, |_| Awaited::Thread);
        let name = past.symbols.variable_at(address);
        // A condition's futex is one of several words inside it.
        let name = name.map(|it| if kind == Awaited::Lock { it } else { whole_variable(it) });
        thread.waits_for = Some(Wait {
            kind,
            address: Address(address),
            name,
            thread: joined.map(|it| it.1),
            taken: None,
        });
        if kind == Awaited::Lock {
            words.push((thread.index, holder_word(past, thread, &tids)?));
        }
    }
    let takers = find_takers(past, words.iter().filter_map(|it| it.1), threads.len())?;
    for (index, word) in words {
        let Some(wait) =
            threads.iter_mut().find(|it| it.index == index).and_then(|it| it.waits_for.as_mut())
        else {
            continue;
        };
        wait.taken = word.and_then(|word| takers.get(&word)).cloned();
        wait.thread = wait.taken.as_ref().map(|it| it.thread);
        let lock = wait.name.clone().unwrap_or(format!("{:#x}", wait.address.0));
        let unknown = format!("who holds {lock}");
        found
            .unknown
            .extend((wait.taken.is_none() && !found.unknown.contains(&unknown)).then_some(unknown));
    }
    let may_loop = |it: &&mut Thread| it.syscall.is_none_or(|call| POLLING_CALLS.contains(&call));
    for thread in threads.iter_mut().filter(may_loop).take(MOST_LOOPS) {
        thread.spins_in = spin::find_loop(past, thread.index, end)?;
    }
    let cycle = find_cycle(threads);
    if cycle.is_empty() && threads.iter().all(|it| it.waits_for.is_some()) {
        find_wakes(past, events, threads, end, found)?;
    }
    Ok(cycle)
}

fn whole_variable(name: String) -> String {
    let offset = name
        .rsplit_once("+0x")
        .and_then(|(name, it)| Some((name, u64::from_str_radix(it, 16).ok()?)));
    offset.filter(|it| it.1 < CONDITION_BYTES).map_or(name.clone(), |it| it.0.into())
}

/// The word that shows who holds the lock that a thread waits for, if its kind has one.
fn holder_word(
    past: &mut Past,
    thread: &Thread,
    tids: &[(u32, u32)],
) -> Result<Option<Word>, Error> {
    let futex = Futex(thread.arguments);
    let is_in = |part| thread.stack.functions().take(12).any(|it| it.contains(part));
    let address = futex.address();
    let (address, holders) = if is_in("pthread_rwlock") {
        let lock = (address & !7).wrapping_sub(RWLOCK_FUTEXES);
        let writer = lock.wrapping_add(RWLOCK_WRITER);
        let tid = past.number(writer, 4)?;
        match tids.iter().any(|it| u64::from(it.0) == tid) {
            true => (writer, Holders::One),
            // A reader counts itself before it waits.
            false if is_in("rdlock") => return Ok(None),
            false => (lock, Holders::GlibcReaders),
        }
    } else if is_in("::read_contended") || is_in("::write_contended") {
        let state = if is_in("::write_contended") { address.wrapping_sub(4) } else { address };
        let is_written = past.number(state, 4)? & RUST_WRITE_LOCKED == RUST_WRITE_LOCKED;
        (state, if is_written { Holders::One } else { Holders::RustReaders })
    } else if is_in("_slow") || is_in("Mutex::Lock") {
        // In parking_lot and Abseil, each thread sleeps on a word of its own.
        return Ok(None);
    } else if futex.takes_priority_lock() {
        (address.wrapping_add(MUTEX_OWNER), Holders::One)
    } else {
        (address, Holders::One)
    };
    let word = Word { address, holders };
    Ok((word.holders(past)? > 0).then_some(word))
}

/// For each word, the last moment at which a thread took its lock and did not give it back. One
/// pass finds them all.
fn find_takers(
    past: &mut Past,
    words: impl Iterator<Item = Word>,
    threads: usize,
) -> Result<BTreeMap<Word, Moment>, Error> {
    // Each has its holders at the present count.
    let mut open: BTreeMap<Word, i64> =
        words.map(|word| Ok((word, word.holders(past)?))).collect::<Result<_, Error>>()?;
    let (mut takers, mut balances) = (BTreeMap::new(), BTreeMap::<(Word, u32), i64>::new());
    for _ in 0..WRITES_PER_THREAD * (threads + 4) {
        if open.is_empty() {
            break;
        }
        let watchpoints = open.keys().map(|it| watch(it.address..it.address.saturating_add(4)));
        let traps = Traps { watchpoints: watchpoints.collect(), ..no_traps() };
        let Stop::Watch(at) = past.back(&traps)? else { break };
        let is_hit = |(word, _): &(&Word, _)| at.0.wrapping_sub(word.address) < 4;
        let Some((&word, holders)) = open.iter_mut().find(is_hit) else { continue };
        let balance = balances.entry((word, past.thread())).or_default();
        let after = std::mem::replace(holders, word.holders(past)?);
        *balance += after - *holders;
        if *balance > 0 {
            takers.insert(word, past.moment()?);
            open.remove(&word);
        }
    }
    Ok(takers)
}

fn find_cycle(threads: &[Thread]) -> Vec<u32> {
    // A wait with a deadline ends by itself.
    let lasting = threads.iter().filter(|it| !Futex(it.arguments).has_timeout());
    let awaited = BTreeMap::from_iter(
        lasting.filter_map(|it| Some((it.index, it.waits_for.as_ref()?.thread?))),
    );
    let cycles = awaited.keys().filter_map(|&first| {
        let rest =
            std::iter::successors(awaited.get(&first), |it| awaited.get(it)).take(awaited.len());
        let length = rest.clone().position(|&it| it == first)?;
        Some([first].into_iter().chain(rest.copied().take(length)).collect())
    });
    cycles.into_iter().next().unwrap_or_default()
}

/// When every thread waits: the last wake-up of the conditions that were waited for last.
fn find_wakes(
    past: &mut Past,
    events: &Events,
    threads: &[Thread],
    end: u64,
    found: &mut Findings,
) -> Result<(), Error> {
    let waits = threads
        .iter()
        .filter_map(|it| Some((past.last_instruction(it.index, end), it, it.waits_for.as_ref()?)));
    let mut waits = Vec::from_iter(waits.filter(|it| it.2.kind == Awaited::Condition));
    waits.sort_by_key(|it| std::cmp::Reverse(it.0));
    waits.dedup_by_key(|it| it.2.address);
    for (began, thread, wait) in waits.into_iter().take(MOST_CONDITIONS) {
        let (address, name) =
            (wait.address.0, wait.name.clone().unwrap_or(format!("{:#x}", wait.address.0)));
        // glibc makes no system call for a condition that nobody waits for.
        let was_woken = if thread.stack.functions().any(|it| it.contains("pthread_cond_")) {
            past.go_to_end(None)?;
            past.back_to_call(
                &SIGNALLERS,
                Some(address.saturating_sub(CONDITION_BYTES - 1)..address + 1),
            )?
        } else if let Some(&count) = events.wakes.get(&address) {
            past.go_before(count).map(|()| true)?
        } else {
            false
        };
        if !was_woken {
            found.unknown.push(format!(
                "who should wake thread {}: the pinball has no wake-up of {name}",
                thread.index
            ));
            continue;
        }
        let is_lost = began.is_some_and(|began| past.count() < began);
        let when = if is_lost { "before" } else { "after" };
        let step = past.step(
            Role::Wake,
            format!("{name} was last signalled, {when} thread {} began to wait", thread.index),
        )?;
        if is_lost && found.origin.is_none() {
            found.add_origin(step)
        } else {
            found.trail.push(step)
        }
    }
    Ok(())
}
