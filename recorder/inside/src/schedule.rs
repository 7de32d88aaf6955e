//! How long a thread runs, and which runs next.

use pinball_engine::Limit;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Instructions between two looks for signals and waiting threads: a fraction of a millisecond.
const TICK: u64 = 1 << 20;
/// The same, while signals are frequent.
const SHORT_TICK: u64 = 1 << 15;
/// Ticks stay short for this many instructions after a signal.
const ALERT: u64 = 1 << 23;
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
    alert_until: u64,
    /// The count of the next tick.
    tick_at: u64,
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
            alert_until: 0,
            tick_at: 0,
        }
    }

    /// A number whose logarithm is spread evenly over a range.
    fn draw(&mut self, bits: core::ops::Range<u32>) -> u64 {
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
        self.alert_until = count + ALERT;
        self.tick_at = self.tick_at.min(count + SHORT_TICK);
    }

    #[inline]
    pub fn note_call(&mut self) {
        self.tick_at = self.tick_at.saturating_sub(CALL_COST);
    }

    pub fn start_tick(&mut self, count: u64) {
        self.tick_at = count + if count < self.alert_until { SHORT_TICK } else { TICK };
    }

    #[inline]
    pub fn limit(&self, is_alone: bool) -> Limit {
        match (is_alone || self.slice_end > self.tick_at, self.ends_exactly) {
            (true, _) => Limit::About(self.tick_at),
            (false, true) => Limit::Exactly(self.slice_end),
            (false, false) => Limit::About(self.slice_end),
        }
    }

    pub fn is_over(&self, count: u64, is_wanted_urgently: bool) -> bool {
        count >= self.slice_end || is_wanted_urgently && !self.is_chaotic
    }
}
