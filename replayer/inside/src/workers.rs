//! Replays a parallel recording on several host threads, the *workers*.
//!
//! They share the [`Replay`] under one lock, which the first of them holds between runs. Whoever has it
//! applies events until one commits a [job](crate::jobs) that is not finished, and then runs a job on its
//! own lane, without the lock.

use alloc::boxed::Box;
use core::arch::naked_asm;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use linux_raw_sys::general::{FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE};
use pinball_engine::sys::{self, Sysno};
use pinball_engine::{Lane, LaneExit, Mode};
use pinball_format::event::{Event, Kind};
use pinball_protocol::{Goal, Reason, WORKER_FLAGS};

use crate::jobs::{Job, Jobs, Saved, find_commit};
use crate::replay::{POLL_INTERVAL, Progress, Replay};

const STACK: usize = 1 << 20;
const SIGNAL_STACK: usize = 64 << 10;
/// A worker spins for about as long as it would take to wake it.
const SPIN_CYCLES: u64 = 1 << 17;

const FREE: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;

static LOCK: AtomicU32 = AtomicU32::new(HELD);
/// It changes when there is something for an idle worker to do.
static NEWS: AtomicU32 = AtomicU32::new(0);
/// The run in progress. It is valid whenever the lock can be had.
static RUN: AtomicPtr<Run> = AtomicPtr::new(core::ptr::null_mut());

fn futex(word: &AtomicU32, operation: u32, value: u32) {
    // SAFETY: the kernel only reads.
    let _ = unsafe { sys::call(Sysno::futex, [sys::input(word), operation.into(), value.into()]) };
}

/// Returns whether it became true in time.
fn spin_until(is_true: impl Fn() -> bool) -> bool {
    let began = sys::cycles();
    while !is_true() {
        if sys::cycles().wrapping_sub(began) > SPIN_CYCLES {
            return false;
        }
        core::hint::spin_loop();
    }
    true
}

/// Gives the calling thread a stack for its signal handlers.
///
/// # Safety
/// The stack must stay allocated, and be used for nothing else.
unsafe fn use_for_signals(stack: u64) {
    // SAFETY: the caller's promise.
    let _ =
        unsafe { sys::call(Sysno::sigaltstack, [sys::input(&[stack, 0, SIGNAL_STACK as u64])]) };
}

fn allocate_stack(size: usize) -> u64 {
    alloc::vec::Vec::<u8>::with_capacity(size).leak().as_ptr() as u64
}

/// The same for the first thread.
pub fn allocate_signal_stack() {
    // SAFETY: it has just been allocated, and is never freed.
    unsafe { use_for_signals(allocate_stack(SIGNAL_STACK)) };
}

/// What the workers share during a run.
struct Run {
    replay: *mut Replay,
    jobs: Jobs,
    /// The current task, while the machine's CPU serves jobs.
    current: Saved,
    /// Why the run ends.
    halt: Option<Reason>,
    idle: u32,
}

/// Proof that the calling thread holds the lock.
struct Guard;

impl Deref for Guard {
    type Target = Run;

    fn deref(&self) -> &Run {
        // SAFETY: see `RUN`, and `unlocked` borrows the guard mutably.
        unsafe { &*RUN.load(Relaxed) }
    }
}

impl DerefMut for Guard {
    fn deref_mut(&mut self) -> &mut Run {
        // SAFETY: as for `deref`.
        unsafe { &mut *RUN.load(Relaxed) }
    }
}

impl Guard {
    fn take() -> Self {
        let try_to = || {
            LOCK.load(Relaxed) == FREE
                && LOCK.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
        };
        if !spin_until(try_to) {
            while LOCK.swap(AWAITED, Acquire) != FREE {
                futex(&LOCK, FUTEX_WAIT_PRIVATE, AWAITED);
            }
        }
        Self
    }

    /// # Safety
    /// `work` must not use the heap.
    unsafe fn unlocked(&mut self, work: impl FnOnce()) {
        if LOCK.swap(FREE, Release) == AWAITED {
            futex(&LOCK, FUTEX_WAKE_PRIVATE, 1);
        }
        work();
        *self = Self::take();
    }

    fn await_news(&mut self) {
        let seen = NEWS.load(Relaxed);
        self.idle += 1;
        let wait = || {
            if !spin_until(|| NEWS.load(Relaxed) != seen) {
                futex(&NEWS, FUTEX_WAIT_PRIVATE, seen);
            }
        };
        // SAFETY: waiting does not use the heap.
        unsafe { self.unlocked(wait) };
        self.idle -= 1;
    }

    /// Does one piece of work, or waits for one.
    fn work(&mut self, lane: &mut Lane) {
        self.apply_events();
        if self.halt.is_none()
            && let Some((task, mut job)) = self.jobs.start_next()
        {
            if self.jobs.is_any_ready() {
                self.wake(1);
            }
            self.run_job(&mut job, lane);
            self.jobs.finish(task, job);
            if self.halt.is_some() {
                self.wake(i32::MAX as u32);
            }
        } else if !self.is_over() || lane.number() != 0 {
            self.await_news();
        }
    }

    fn run_job(&mut self, job: &mut Job, lane: &mut Lane) {
        job.thread.load(&mut self.replay().machine.cpu);
        while job.length - job.ran > Lane::OVERSHOOT && self.halt.is_none() {
            let (budget, before) = (job.length - job.ran - Lane::OVERSHOOT, job.ran);
            let mut exit = self.replay().machine.begin_stretch(lane, budget.min(POLL_INTERVAL));
            if exit.is_ok() {
                // SAFETY: a lane does not use the heap.
                unsafe { self.unlocked(|| lane.run(|| false, |_, _| {})) };
                self.replay().machine.end_stretch(lane);
                job.ran += lane.ran();
                exit = Err(self.replay().machine.follow_stretch(lane));
            }
            let replay = self.replay();
            let count = replay.machine.cpu.count;
            let stop = match exit {
                Err(LaneExit::Step) => replay.machine.step(),
                Err(LaneExit::Stop(stop)) => Some(stop),
                _ => None,
            };
            job.ran += core::mem::replace(&mut replay.machine.cpu.count, count) - count;
            replay.note_progress(job.ran - before);
            // The commit meets it again, and deals with it.
            if stop.is_some() {
                break;
            }
        }
        job.thread.update(&mut self.replay().machine.cpu);
    }
}

impl Run {
    fn current_and_replay(&mut self) -> (&mut Saved, &mut Replay) {
        // SAFETY: `Workers::run` has lent it for as long as this lives.
        (&mut self.current, unsafe { &mut *self.replay })
    }

    fn replay(&mut self) -> &mut Replay {
        self.current_and_replay().1
    }

    fn is_over(&self) -> bool {
        self.halt.is_some() && !self.jobs.is_any_running()
    }

    fn wake(&self, most: u32) {
        if self.idle != 0 {
            NEWS.fetch_add(1, Relaxed);
            futex(&NEWS, FUTEX_WAKE_PRIVATE, most);
        }
    }

    /// Whether the next event commits a job.
    fn is_at_commit(&mut self) -> bool {
        let task = self.replay().task;
        self.jobs.has(task) && {
            let (Replay { frame, offset, .. }, mut event) = (self.replay(), Event::BLANK);
            event.decode(&frame[*offset..]).is_ok() && matches!(event.kind, Kind::Commit { .. })
        }
    }

    fn is_blocked(&mut self) -> bool {
        let task = self.replay().task;
        self.halt.is_some() || self.jobs.is_unfinished(task) && self.is_at_commit()
    }

    fn apply_events(&mut self) {
        if self.is_blocked() {
            return;
        }
        let (current, replay) = self.current_and_replay();
        current.load(&mut replay.machine.cpu);
        while !self.is_blocked() {
            self.halt = self.advance().err();
        }
        let (current, replay) = self.current_and_replay();
        current.update(&mut replay.machine.cpu);
        if self.halt.is_some() {
            self.replay().machine.memory.lanes.stop_all();
            self.wake(i32::MAX as u32);
        }
    }

    fn advance(&mut self) -> Progress {
        let task = self.replay().task;
        if self.is_at_commit()
            && let Some(job) = self.jobs.take_finished(task)
        {
            let replay = self.replay();
            job.thread.load(&mut replay.machine.cpu);
            (replay.ran, replay.machine.cpu.count) = (job.ran, replay.machine.cpu.count + job.ran);
        }
        let replay = self.replay();
        replay.advance_once(&Goal::default())?;
        if core::mem::take(&mut replay.has_begun_stretch) {
            if replay.offset > replay.frame.len() / 2 {
                replay.frame.drain(..core::mem::take(&mut replay.offset));
            }
            let found = find_commit(task, (&mut replay.frame, replay.offset), &mut replay.channel);
            let commit = found.map(|(passed, length)| (replay.applied + passed, length));
            if let Some(job) = commit.and_then(|it| Job::new(&mut replay.machine.cpu, it)) {
                self.jobs.add(task, job);
            }
        }
        Ok(())
    }
}

/// What a new worker starts from. It lies at the top of that worker's stack.
struct NewWorker {
    lane: Box<Lane>,
    signal_stack: u64,
}

/// `clone`, where the child calls [`worker_main`] with its first stack pointer.
#[unsafe(naked)]
unsafe extern "C" fn clone_onto(flags: u64, stack: *mut NewWorker) -> i64 {
    naked_asm!("mov eax, {}", "syscall", "test rax, rax", "jz 2f", "ret", "2: mov rdi, rsp", "call {}",
        const Sysno::clone as u32, sym worker_main);
}

/// # Safety
/// Only a thread that [`Workers::add`] has made may call it.
unsafe extern "C" fn worker_main(new: &mut NewWorker) -> ! {
    // SAFETY: the stack was allocated for this.
    unsafe { use_for_signals(new.signal_stack) };
    let mut guard = Guard::take();
    loop {
        guard.work(&mut new.lane);
    }
}

/// The workers of this process.
#[derive(Default)]
pub struct Workers {
    own_lane: Option<Lane>,
    others: usize,
    /// How many of those wait for news.
    idle: u32,
}

impl Workers {
    pub fn are_several(&self) -> bool {
        self.others != 0
    }

    /// Starts one more. Without it the replay is only slower, so a failure is ignored.
    pub fn add(&mut self, replay: &mut Replay) {
        // SAFETY: each number is opened once, or again after a fork has left its worker behind.
        let mut open = |number| unsafe { replay.machine.open_lane(number, Mode::UncheckedLane) };
        self.own_lane = self.own_lane.take().or_else(|| open(0));
        let Some(lane) = self.own_lane.as_ref().and_then(|_| open(self.others + 1)) else { return };
        let new = NewWorker { lane: lane.into(), signal_stack: allocate_stack(SIGNAL_STACK) };
        let top = allocate_stack(STACK) + (STACK - size_of::<NewWorker>()) as u64;
        let top = (top & !15) as *mut NewWorker;
        // SAFETY: nothing else uses the stack, and the thread touches only that until it has the lock.
        let made = unsafe {
            top.write(new);
            clone_onto(WORKER_FLAGS.into(), top)
        };
        self.others += usize::from(made > 0);
    }

    /// For the child of a `fork`, which has no other thread.
    pub fn forget(&mut self) {
        (self.others, self.idle) = (0, 0);
    }

    /// Replays up to the next halt. Nothing may be observed, and there must be several workers.
    pub fn run(&mut self, replay: &mut Replay) -> Reason {
        let lane = self.own_lane.as_mut().expect("it is opened before a worker starts");
        let (current, jobs) = (Saved::of(&mut replay.machine.cpu), Jobs::default());
        replay.has_begun_stretch = false;
        let mut run = Run { replay, jobs, current, halt: None, idle: self.idle };
        RUN.store(&raw mut run, Relaxed);
        let mut guard = Guard;
        while !guard.is_over() {
            guard.work(lane);
        }
        run.current.load(&mut replay.machine.cpu);
        self.idle = run.idle;
        run.halt.expect("the run is over")
    }
}
