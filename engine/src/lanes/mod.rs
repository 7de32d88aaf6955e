//! *Lanes* let the threads of an address space run translated code side by side.
//!
//! All else still happens under one lock of the caller's, whose holder alone uses [`Lanes`]. A lane runs a
//! *stretch* of instructions outside that lock, and touches only memory that it has the
//! [rights](rights) to. Whoever needs that memory first stops the lane. So stretches have the same result
//! if they run one after another, in the order in which they have stopped.

pub(crate) mod rights;

use core::cell::{Cell, RefCell};
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use linux_raw_sys::general::{FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE};
use pinball_guest::{GuestAddr, GuestRange};

use self::rights::{LaneSet, Rights, members};
use crate::layout::{Layout, high, lane};
use crate::sys::{self, Sysno};

/// For a longer range it is cheaper to stop all lanes than to search their tables.
const LONGEST_SEARCHED: u64 = 2 << 20;
/// A lane that has not stopped after this many cycles has probably lost its core.
const SPIN_CYCLES: u64 = 1 << 15;

/// The value of [`Signals::go`] that lets a lane go on: the sign bit of either width.
const GO: u64 = 0x8000_0000_8000_0000;

const IDLE: u32 = 0;
const RUNNING: u32 = 1;
/// It is running, and the holder of the lock sleeps until it stops.
const AWAITED: u32 = 2;

/// What a running lane shares with other threads.
#[repr(C)]
pub(crate) struct Signals {
    /// Each budget test reads it, and fails if it is 0.
    go: AtomicU64,
    state: AtomicU32,
}

impl Signals {
    /// # Safety
    /// `area` must be that of a lane, and mapped.
    pub unsafe fn of(area: u64) -> &'static Self {
        // SAFETY: the caller's promise. Zeros are valid, and an area is never unmapped.
        unsafe { &*((area + lane::SIGNALS) as *const Self) }
    }

    pub fn ask_to_stop(&self) {
        self.go.store(0, Relaxed);
    }

    /// The last thing that a lane does in a stretch.
    pub fn note_stop(&self) {
        if self.state.swap(IDLE, Release) == AWAITED {
            self.futex(FUTEX_WAKE_PRIVATE, 1);
        }
    }

    fn await_stop(&self) {
        let began = sys::cycles();
        while self.state.load(Acquire) != IDLE {
            if sys::cycles().wrapping_sub(began) > SPIN_CYCLES {
                let _ = self.state.compare_exchange(RUNNING, AWAITED, Relaxed, Relaxed);
                self.futex(FUTEX_WAIT_PRIVATE, AWAITED);
            }
            core::hint::spin_loop();
        }
    }

    fn futex(&self, operation: u32, value: u32) {
        let arguments = [sys::input(&self.state), operation.into(), value.into()];
        // SAFETY: the kernel only reads.
        let _ = unsafe { sys::call(Sysno::futex, arguments) };
    }
}

/// The lanes of an address space.
pub struct Lanes {
    /// The address of the first lane's area.
    start: u64,
    rights: RefCell<Rights>,
    /// Those that have begun a stretch, and are not known to have stopped.
    running: Cell<LaneSet>,
    /// Those that we have stopped, and that the caller has not yet heard of.
    stopped: Cell<LaneSet>,
}

impl Lanes {
    /// How many there can be.
    pub const MOST: usize = lane::MOST as usize;

    pub(crate) fn new(layout: Layout) -> Self {
        let start = layout.high + high::LANES.start;
        Self { start, rights: Rights::new(start).into(), running: 0.into(), stopped: 0.into() }
    }

    pub(crate) fn area(&self, number: usize) -> u64 {
        self.start + number as u64 * lane::SIZE
    }

    fn signals(&self, number: usize) -> &'static Signals {
        // SAFETY: only a lane that is open begins a stretch.
        unsafe { Signals::of(self.area(number)) }
    }

    /// Whether any may be running.
    #[inline]
    pub fn is_any_running(&self) -> bool {
        self.running.get() != 0
    }

    /// Whether [`Self::take_stopped`] has something to say.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.stopped.get() != 0
    }

    /// A lane that was stopped for the sake of the lock's holder. Its stretch comes before whatever
    /// that has done since.
    pub fn take_stopped(&self) -> Option<usize> {
        let number = members(self.stopped.get()).next()?;
        self.stopped.update(|set| set & !(1 << number));
        Some(number)
    }

    /// Makes a lane end its stretch soon, if it is running one.
    pub fn ask_to_stop(&self, number: usize) {
        if self.running.get() >> number & 1 != 0 {
            self.signals(number).ask_to_stop();
        }
    }

    /// Returns when no lane is running.
    #[inline]
    pub fn stop_all(&self) {
        if self.is_any_running() {
            self.stop(LaneSet::MAX);
        }
    }

    /// Stops the lanes that may write `range` or, if the caller `writes`, read it.
    #[inline]
    pub(crate) fn stop_users(&self, range: &Range<GuestAddr>, writes: bool) {
        if self.is_any_running() {
            self.find_and_stop(range, writes);
        }
    }

    #[cold]
    fn find_and_stop(&self, range: &Range<GuestAddr>, writes: bool) {
        self.stop(match range.length() {
            0 => 0,
            1..=LONGEST_SEARCHED => {
                self.rights.borrow_mut().users(range, writes, self.running.get())
            }
            _ => LaneSet::MAX,
        });
    }

    #[cold]
    fn stop(&self, lanes: LaneSet) {
        let lanes = lanes & self.running.get();
        members(lanes).for_each(|number| self.signals(number).ask_to_stop());
        members(lanes).for_each(|number| self.signals(number).await_stop());
        self.running.update(|set| set & !lanes);
        self.stopped.update(|set| set | lanes);
    }

    /// Gives a lane that has missed the right to an address. Returns whether another lane has lost one.
    pub(crate) fn acquire(&self, number: usize, address: GuestAddr, writes: bool) -> bool {
        let mut rights = self.rights.borrow_mut();
        let (slots, losers) = rights.claim(number, (address, writes), sys::cycles());
        self.stop(losers);
        rights.grant(number, (slots, writes), losers);
        losers != 0
    }

    pub(crate) fn begin_stretch(&self, number: usize) {
        self.signals(number).go.store(GO, Relaxed);
        self.signals(number).state.store(RUNNING, Relaxed);
        self.running.update(|set| set | 1 << number);
    }

    /// Returns false if [`Self::take_stopped`] has told of this stretch.
    pub(crate) fn end_stretch(&self, number: usize) -> bool {
        let is_news = (self.running.get() | self.stopped.get()) >> number & 1 != 0;
        self.running.update(|set| set & !(1 << number));
        self.stopped.update(|set| set & !(1 << number));
        is_news
    }
}
