//! How long a thread runs, and which runs next.

use core::ops::Range;

use pinball_engine::Limit;
use pinball_guest::Count;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Instructions between two looks at the clock and the waiting threads. Each look splits a fragment,
/// and one in every million instructions would cost a compiler 4%.
const SHORTEST_TICK: u64 = 1 << 12;
const LONGEST_TICK: u64 = 1 << 23;
/// Ticks grow or shrink until they take this long, by the time stamp counter: 1 to 10 ms.
const TICK_DURATION: Range<u64> = 1 << 22..1 << 25;
/// Now and then a signal cannot end the run. Soon after one, the next must not wait this long.
const TICK_AFTER_SIGNAL: u64 = 1 << 15;
/// The longest while another thread may come back from a call, and wait for its turn.
const LONGEST_SHARED_TICK: u64 = 1 << 21;
/// A system call takes about as long as this many instructions.
const CALL_COST: u64 = 2000;
/// A chaotic slice that lets a thread finish what it is doing.
const LONG_CHAOTIC_SLICE: u64 = 1 << 21;

pub struct Schedule {
    dice: ChaCha8Rng,
    is_chaotic: bool,
    /// The count at which the current thread's turn ends.
    slice_end: u64,
    /// It ends just there, not at the next convenient place.
    ends_exactly: bool,
    /// The length that suits the guest's speed, and the time of the last tick.
    pace: u64,
    ticked_at: u64,
    last_signal: Option<u64>,
    /// The count at which this tick began, and its length less the cost of the calls since then.
    last_tick: u64,
    tick_length: u64,
}

impl Schedule {
    pub fn new(chaos: Option<u64>, process: u32) -> Self {
        let mut dice = ChaCha8Rng::seed_from_u64(chaos.unwrap_or(0));
        dice.set_stream(process.into());
        Self {
            dice,
            is_chaotic: chaos.is_some(),
            slice_end: 0,
            ends_exactly: false,
            pace: 1 << 18,
            ticked_at: 0,
            last_signal: None,
            last_tick: 0,
            tick_length: 0,
        }
    }

    /// A number whose logarithm is spread evenly over a range.
    fn draw(&mut self, bits: Range<u32>) -> u64 {
        let least = 1 << (bits.start + self.dice.next_u32() % (bits.end - bits.start));
        least + self.dice.next_u64() % least
    }

    /// Slices vary even without chaos, or a thread that always holds a lock when its slice ends
    /// would starve the others.
    pub fn start_slice(&mut self, count: u64) {
        self.start_tick(count);
        self.ends_exactly = self.is_chaotic;
        self.slice_end = count
            + match self.is_chaotic {
                false => self.draw(19..24),
                true if self.dice.next_u32().is_multiple_of(3) => LONG_CHAOTIC_SLICE,
                true => self.draw(0..17),
            };
    }

    /// Many races lie between a new thread's first steps and what its parent does next.
    pub fn start_slice_after_birth(&mut self, count: u64) {
        self.start_slice(count);
        if self.is_chaotic && !self.dice.next_u32().is_multiple_of(4) {
            self.slice_end = count + self.draw(7..15);
        }
    }

    /// Now and then a thread that yields gives way a few instructions later instead, since it may
    /// always hold a lock when it yields. Returns whether this is such a time.
    pub fn postpones_yield(&mut self, count: u64) -> bool {
        let postpones = self.dice.next_u32().is_multiple_of(4);
        if postpones {
            (self.slice_end, self.ends_exactly) = (count + self.draw(3..9), true);
        }
        postpones
    }

    /// The place in the queue of the thread that runs next.
    pub fn pick(&mut self) -> u32 {
        if self.is_chaotic { self.dice.next_u32() } else { 0 }
    }

    pub fn note_signal(&mut self, count: u64) {
        self.last_signal = Some(count);
        self.last_tick = self.last_tick.min(count);
        self.tick_length = self.tick_length.min(count - self.last_tick + TICK_AFTER_SIGNAL);
    }

    #[inline]
    pub fn note_call(&mut self) {
        self.tick_length = self.tick_length.saturating_sub(CALL_COST);
    }

    /// Ends a tick at the time `now`, and starts the next.
    pub fn tick(&mut self, count: u64, now: u64) {
        let pace = match now.wrapping_sub(core::mem::replace(&mut self.ticked_at, now)) {
            took if took < TICK_DURATION.start => self.pace * 2,
            took => self.pace / (took / TICK_DURATION.end + 1).min(16),
        };
        self.pace = pace.clamp(SHORTEST_TICK, LONGEST_TICK);
        self.start_tick(count);
    }

    fn start_tick(&mut self, count: u64) {
        let calm = self.last_signal.map_or(u64::MAX, |last| count.saturating_sub(last) / 32);
        (self.last_tick, self.tick_length) = (count, self.pace.min(calm.max(TICK_AFTER_SIGNAL)));
    }

    #[inline]
    pub fn limit(&self, is_alone: bool) -> Limit {
        let longest = if is_alone { LONGEST_TICK } else { LONGEST_SHARED_TICK };
        let tick_at = self.last_tick + self.tick_length.min(longest);
        match (is_alone || self.slice_end > tick_at, self.ends_exactly) {
            (true, _) => Limit::About(Count(tick_at)),
            (false, true) => Limit::Exactly(Count(self.slice_end)),
            (false, false) => Limit::About(Count(self.slice_end)),
        }
    }

    pub fn is_over(&self, count: u64, is_wanted_urgently: bool) -> bool {
        count >= self.slice_end || is_wanted_urgently && !self.is_chaotic
    }
}
