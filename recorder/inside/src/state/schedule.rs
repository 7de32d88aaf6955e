//! How long a thread runs, and which runs next.
//!
//! A thread keeps the turn for a *slice*. Within it, the guest comes back to our loop at every *tick*,
//! where we look at the clock and at the waiting threads. A chaotic schedule depends only on its seed.

use core::ops::Range;

use pinball_engine::Limit;
use pinball_guest::Count;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// The bounds of a tick, in instructions. Each tick splits a fragment, and one in every million
/// instructions would cost a compiler 4%.
const SHORTEST_TICK: u64 = 1 << 12;
const LONGEST_TICK: u64 = 1 << 23;
/// Ticks grow or shrink until they take this long, by the time stamp counter: 1 to 10 ms.
const TICK_DURATION: Range<u64> = 1 << 22..1 << 25;
/// A signal sometimes has to wait for the next tick, so ticks are this short just after one.
const TICK_AFTER_SIGNAL: u64 = 1 << 15;
/// The longest tick while there are other threads, which may be waiting after a system call.
const LONGEST_SHARED_TICK: u64 = 1 << 21;
/// A system call takes about as long as this many instructions.
const CALL_COST: u64 = 2000;
/// A chaotic slice that lets a thread finish what it is doing.
const LONG_CHAOTIC_SLICE: u64 = 1 << 21;

pub struct Schedule {
    random: ChaCha8Rng,
    is_chaotic: bool,
    /// The count at which the current thread's turn ends.
    slice_end: Count,
    /// It ends just there, not at the next convenient place.
    ends_exactly: bool,
    /// The length that suits the guest's speed, and the time of the last tick.
    pace: u64,
    ticked_at: u64,
    last_signal: Option<Count>,
    /// The count at which this tick began, and its length less the cost of the calls since then.
    last_tick: Count,
    tick_length: u64,
}

impl Schedule {
    pub fn new(chaos: Option<u64>, process: u32) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(chaos.unwrap_or(0));
        random.set_stream(process.into());
        Self {
            random,
            is_chaotic: chaos.is_some(),
            slice_end: Count::ZERO,
            ends_exactly: false,
            pace: 1 << 18,
            ticked_at: 0,
            last_signal: None,
            last_tick: Count::ZERO,
            tick_length: 0,
        }
    }

    /// A number whose logarithm is spread evenly over a range.
    fn draw(&mut self, bits: Range<u32>) -> u64 {
        let least = 1 << (bits.start + self.random.next_u32() % (bits.end - bits.start));
        least + self.random.next_u64() % least
    }

    /// Slices vary even without chaos, or a thread that always holds a lock when its slice ends
    /// would starve the others.
    pub fn start_slice(&mut self, count: Count) {
        self.start_tick(count);
        self.ends_exactly = self.is_chaotic;
        self.slice_end = count
            + match self.is_chaotic {
                false => self.draw(19..24),
                true if self.random.next_u32().is_multiple_of(3) => LONG_CHAOTIC_SLICE,
                true => self.draw(0..17),
            };
    }

    /// Many races lie between a new thread's first steps and what its parent does next.
    pub fn start_slice_after_birth(&mut self, count: Count) {
        self.start_slice(count);
        if self.is_chaotic && !self.random.next_u32().is_multiple_of(4) {
            self.slice_end = count + self.draw(7..15);
        }
    }

    /// Now and then a thread that yields gives way a few instructions later instead, since it may
    /// always hold a lock when it yields. Returns whether this is such a time.
    pub fn postpones_yield(&mut self, count: Count) -> bool {
        let postpones = self.random.next_u32().is_multiple_of(4);
        if postpones {
            (self.slice_end, self.ends_exactly) = (count + self.draw(3..9), true);
        }
        postpones
    }

    /// The place in the queue of the thread that runs next.
    pub fn pick(&mut self) -> u32 {
        if self.is_chaotic { self.random.next_u32() } else { 0 }
    }

    /// The cycles for which a call that seldom blocks keeps other threads waiting. They are many in
    /// a chaotic schedule, which must not depend on the speed of the machine.
    pub fn patience(&self) -> u64 {
        if self.is_chaotic { 1 << 28 } else { 1 << 21 }
    }

    /// Makes the next ticks short, since one signal or completion is often followed by another.
    pub fn note_signal(&mut self, count: Count) {
        self.last_signal = Some(count);
        self.last_tick = self.last_tick.min(count);
        self.tick_length = self.tick_length.min(count - self.last_tick + TICK_AFTER_SIGNAL);
    }

    #[inline]
    pub fn note_call(&mut self) {
        self.tick_length = self.tick_length.saturating_sub(CALL_COST);
    }

    /// Ends a tick at the time `now`, and starts the next.
    pub fn tick(&mut self, count: Count, now: u64) {
        let pace = match now.wrapping_sub(core::mem::replace(&mut self.ticked_at, now)) {
            took if took < TICK_DURATION.start => self.pace * 2,
            took => self.pace / (took / TICK_DURATION.end + 1).min(16),
        };
        self.pace = pace.clamp(SHORTEST_TICK, LONGEST_TICK);
        self.start_tick(count);
    }

    fn start_tick(&mut self, count: Count) {
        let calm =
            self.last_signal.map_or(u64::MAX, |last| last.budget_until(count).unwrap_or(0) / 32);
        (self.last_tick, self.tick_length) = (count, self.pace.min(calm.max(TICK_AFTER_SIGNAL)));
    }

    #[inline]
    pub fn limit(&self, is_alone: bool) -> Limit {
        let longest = if is_alone { LONGEST_TICK } else { LONGEST_SHARED_TICK };
        let tick_at = self.last_tick + self.tick_length.min(longest);
        match (is_alone || self.slice_end > tick_at, self.ends_exactly) {
            (true, _) => Limit::About(tick_at),
            (false, true) => Limit::Exactly(self.slice_end),
            (false, false) => Limit::About(self.slice_end),
        }
    }

    pub fn is_over(&self, count: Count, is_wanted_urgently: bool) -> bool {
        count >= self.slice_end || is_wanted_urgently && !self.is_chaotic
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The end of each of many slices, with the place of the thread that runs next.
    fn draws(chaos: Option<u64>, process: u32) -> Vec<(u64, u32)> {
        let mut schedule = Schedule::new(chaos, process);
        let draw = |_| {
            schedule.start_slice(Count::ZERO);
            (schedule.slice_end.0, schedule.pick())
        };
        (0..300).map(draw).collect()
    }

    #[test]
    fn a_seed_and_a_process_decide_a_chaotic_schedule() {
        assert_eq!(draws(Some(7), 0), draws(Some(7), 0));
        assert_ne!(draws(Some(7), 0), draws(Some(8), 0));
        assert_ne!(draws(Some(7), 0), draws(Some(7), 1));
        assert!(draws(Some(7), 0).iter().any(|&(length, _)| length == 1));
    }

    #[test]
    fn without_chaos_threads_run_in_order_for_long_slices() {
        assert!(draws(None, 0).iter().all(|&(length, place)| length >= 1 << 19 && place == 0));
    }

    #[test]
    fn only_a_calm_schedule_gives_way_to_a_thread_that_is_back_from_a_call() {
        for chaos in [None, Some(1)] {
            let mut schedule = Schedule::new(chaos, 0);
            schedule.start_slice(Count(10));
            assert!(!schedule.is_over(Count(10), false));
            assert_eq!(schedule.is_over(Count(10), true), chaos.is_none());
        }
    }
}
