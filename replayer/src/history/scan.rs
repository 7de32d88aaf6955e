//! Finds the last trap before a moment, by replaying the stretches before it in copies of the session.
//!
//! The stretches are taken from the nearest to the furthest, one on each core. A hit counts once every
//! nearer stretch is known to have none. The first watchpoint after a moment is found in the same way.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use pinball_format::event::{Registers, Task};
use pinball_guest::Count;

use super::checkpoints::{Checkpoints, INTERVAL};
use super::timeline::Position;
use super::traps::{SLICE, Stop, Traps};
use crate::{Client, Error, Goal, Listener, Reason, Session};

/// Between two calls of the client.
const PATIENCE: Duration = Duration::from_millis(50);
/// Each core has a copy of the guest's memory.
const MOST_CORES: usize = 8;
/// A stretch is at most this part of one core's share, so that the cores end at about the same time.
const STRETCHES_PER_CORE: u64 = 6;
/// A search of no more stretches than this leaves checkpoints in them.
const FEW_STRETCHES: usize = 8;

/// A trap that a scan has passed.
#[derive(Clone, Copy)]
pub struct Hit {
    /// With no events, it stands for the moment just before the next instruction.
    pub at: Position,
    pub thread: u32,
    pub stop: Stop,
}

/// How a search has ended.
pub enum Found {
    Nearest(Option<Hit>),
    /// The client asked. Going backwards, there is no trap from this count on.
    Interrupted(Count),
}

/// What the cores share.
struct Search<'a> {
    checkpoints: Mutex<&'a mut Checkpoints>,
    traps: &'a Traps,
    stretches: &'a [Range<Count>],
    /// A stretch is scanned only up to its first hit.
    goes_forwards: bool,
    next: AtomicUsize,
    /// The stretches from this one on are of no further interest.
    limit: AtomicUsize,
    replayed: AtomicU64,
}

/// Searches from `end` back to the last of `starts`, which are checkpoints before it, the latest first.
pub fn find_last(
    checkpoints: &mut Checkpoints,
    (starts, end): (&[Count], Count),
    traps: &Traps,
    client: &mut dyn Client,
) -> Result<Found, Error> {
    search(checkpoints, (&plan(starts, end, cores() as u64), false), traps, client)
}

/// Searches from the first of `bounds` on to the last. The others are checkpoints, in order. The
/// hit is the first only if the traps are watchpoints.
pub fn find_first(
    checkpoints: &mut Checkpoints,
    bounds: &[Count],
    traps: &Traps,
    client: &mut dyn Client,
) -> Result<Found, Error> {
    let step = bounds.len().div_ceil(cores() * STRETCHES_PER_CORE as usize);
    let mut kept = Vec::from_iter(bounds.iter().step_by(step).chain(bounds.last()).copied());
    kept.dedup();
    let stretches = Vec::from_iter(kept.windows(2).map(|pair| pair[0]..pair[1]));
    search(checkpoints, (&stretches, true), traps, client)
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MOST_CORES)
}

fn search(
    checkpoints: &mut Checkpoints,
    (stretches, goes_forwards): (&[Range<Count>], bool),
    traps: &Traps,
    client: &mut dyn Client,
) -> Result<Found, Error> {
    let (checkpoints, limit) = (Mutex::new(checkpoints), stretches.len().into());
    let search = &Search {
        checkpoints,
        traps,
        stretches,
        goes_forwards,
        next: 0.into(),
        limit,
        replayed: 0.into(),
    };
    let total = stretches.iter().map(|it| it.end - it.start).sum();
    let mut results = Vec::from_iter(stretches.iter().map(|_| None));
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        let start_core = || {
            let sender = sender.clone();
            thread::Builder::new().spawn_scoped(scope, move || search.work(&sender)).map(drop)
        };
        start_core().map_err(Error::CannotStart)?;
        let mut cleared = 0;
        let found = loop {
            match results.get_mut(cleared).map(Option::take) {
                None => break Ok(Found::Nearest(None)),
                Some(Some(Ok(None))) => {
                    // Most searches end in the nearest stretch, and should not wait for others to stop.
                    // A core that cannot be had only makes it slower.
                    (1..cores()).filter(|_| cleared == 0).for_each(|_| _ = start_core());
                    cleared += 1;
                }
                Some(Some(result)) => break result.map(Found::Nearest),
                Some(None) if client.is_interrupted() => {
                    break Ok(Found::Interrupted(stretches[cleared].end));
                }
                Some(None) => {
                    if let Ok((number, result)) = receiver.recv_timeout(PATIENCE) {
                        results[number] = Some(result);
                    }
                }
            }
            client.advance(search.replayed.load(Relaxed), total);
        };
        search.limit.store(0, Relaxed);
        found
    })
}

/// The stretches, the latest first. Each translates its code anew, so they grow.
fn plan(starts: &[Count], end: Count, cores: u64) -> Vec<Range<Count>> {
    let longest = starts.last().map_or(0, |&first| (end - first) / (cores * STRETCHES_PER_CORE));
    let mut stretches = Vec::<Range<Count>>::new();
    for &start in starts {
        let last_end = stretches.last().map_or(end, |last| last.start);
        let number = stretches.len();
        match stretches.last_mut() {
            Some(last) if number > 1 && last.end - start <= longest.min(end - last.end) => {
                last.start = start
            }
            _ => stretches.push(start..last_end),
        }
    }
    stretches
}

impl Search<'_> {
    fn work(&self, results: &mpsc::Sender<(usize, Result<Option<Hit>, Error>)>) {
        loop {
            let number = self.next.fetch_add(1, Relaxed);
            if number >= self.limit.load(Relaxed) {
                return;
            }
            let result = self.scan(number);
            if !matches!(result, Ok(None)) {
                self.limit.fetch_min(number + 1, Relaxed);
            }
            // The search may have ended.
            let _ = results.send((number, result));
        }
    }

    /// The last hit in one stretch. The result means nothing once the stretch is past the limit.
    fn scan(&self, number: usize) -> Result<Option<Hit>, Error> {
        let (Range { start, end }, traps) = (self.stretches[number].clone(), self.traps);
        let mut session =
            self.checkpoints.lock().unwrap_or_else(PoisonError::into_inner).restore(start)?;
        Traps::default().arm(&mut session)?;
        session.seek(start, &mut ())?;
        Traps { breakpoints: Vec::new(), ..traps.clone() }.arm(&mut session)?;
        session.set_probes(traps.breakpoints.clone())?;
        let mut scan = Scan { process: session.process(), last: None, is_at_count: false };
        let (mut count, mut goal) =
            (start, Goal { syscalls: traps.syscalls.is_some(), ..Goal::default() });
        // Going to the hit would replay much of a short run again. A copy would keep any probes.
        let leaves_checkpoints =
            self.stretches.len() <= FEW_STRETCHES && traps.breakpoints.is_empty();
        let mut last_checkpoint = Instant::now();
        while count < end && !session.is_over() && number < self.limit.load(Relaxed) {
            let until = end.min(count.saturating_add(SLICE));
            let reached = scan.step(&mut session, &mut goal, until, traps)?.unwrap_or(count);
            self.replayed.fetch_add(count.budget_until(reached).unwrap_or(0), Relaxed);
            if leaves_checkpoints && scan.is_at_count && last_checkpoint.elapsed() >= INTERVAL {
                self.checkpoints
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .add(&mut session)?;
                last_checkpoint = Instant::now();
            }
            count = if self.goes_forwards && scan.last.is_some() { end } else { reached };
        }
        Ok(scan.last)
    }
}

/// Keeps the last hit. Breakpoints are probes here, which do not halt the sandbox.
struct Scan {
    process: u32,
    last: Option<Hit>,
    /// The last step has ended at the count that it was given.
    is_at_count: bool,
}

impl Scan {
    /// Runs to `until` at most. Returns the count reached, unless a `vfork` child is running.
    fn step(
        &mut self,
        session: &mut Session,
        goal: &mut Goal,
        until: Count,
        traps: &Traps,
    ) -> Result<Option<Count>, Error> {
        goal.count = Some((self.process, until));
        let halt = session.run(*goal, self)?;
        goal.passes_breakpoint = matches!(halt.reason, Reason::Syscall(_));
        self.is_at_count = halt.task.process == self.process
            && halt.reason == Reason::Reached
            && halt.count == until;
        if halt.task.process != self.process {
            return Ok(None);
        }
        match halt.reason {
            Reason::Watch(address) => {
                self.hit(halt.task, halt.count.saturating_sub(1), Stop::Watch(address))
            }
            Reason::Syscall(number) if traps.catches(number) => {
                let (at, stop) = ((&halt).into(), Stop::SyscallEntry(number));
                self.last = Some(Hit { at, thread: halt.task.thread, stop });
            }
            Reason::Syscall(_) if traps.breakpoints.contains(&halt.registers.pc()) => {
                self.hit(halt.task, halt.count, Stop::Breakpoint);
            }
            _ => {}
        }
        Ok(Some(halt.count))
    }

    fn hit(&mut self, task: Task, count: Count, stop: Stop) {
        if task.process == self.process {
            self.last = Some(Hit { at: count.into(), thread: task.thread, stop });
        }
    }
}

impl Listener for Scan {
    fn probe(&mut self, task: Task, count: Count, _: &Registers) -> Result<(), Error> {
        self.hit(task, count, Stop::Breakpoint);
        Ok(())
    }
}
