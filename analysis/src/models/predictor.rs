//! gshare: 16,384 two-bit counters, chosen by a branch's address and the last 14 outcomes.

const COUNTERS: usize = 1 << 14;

#[derive(Clone)]
pub struct Predictor {
    counters: Box<[u8; COUNTERS]>,
    history: usize,
}

impl Default for Predictor {
    fn default() -> Self {
        Self { counters: Box::new([1; COUNTERS]), history: 0 }
    }
}

impl Predictor {
    /// Learns the outcome of a conditional branch, and returns whether it had expected the other.
    #[inline]
    pub fn mispredicts(&mut self, address: u64, taken: bool) -> bool {
        let counter = &mut self.counters[(address as usize ^ self.history) % COUNTERS];
        let expected = *counter >= 2;
        *counter = if taken { (*counter + 1).min(3) } else { counter.saturating_sub(1) };
        self.history = self.history << 1 | usize::from(taken);
        expected != taken
    }
}

#[cfg(test)]
mod tests {
    use super::Predictor;

    #[test]
    fn a_short_loop_is_learnt_and_a_long_one_misses_its_exit() {
        for (period, misses) in [(5, 0), (50, 20)] {
            let mut predictor = Predictor::default();
            let mut run =
                || (1..=1000).filter(|n| predictor.mispredicts(64, n % period != 0)).count();
            run();
            assert_eq!(run(), misses);
        }
    }
}
