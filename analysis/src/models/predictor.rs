//! gshare: 16,384 two-bit counters, chosen by a branch's address and the last 14 outcomes.

const COUNTERS: usize = 1 << 14;
/// What a counter becomes, if its branch is not taken and if it is.
const NEXT: [[u8; 2]; 4] = [[0, 1], [0, 2], [1, 3], [2, 3]];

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
    /// Learns whether conditional branches at these addresses were taken, in turn, and returns how
    /// often it had expected the other.
    pub fn misses(&mut self, outcomes: impl Iterator<Item = (u64, bool)>) -> u64 {
        let (mut history, mut misses) = (self.history, 0);
        for (address, taken) in outcomes {
            let counter = &mut self.counters[(address as usize ^ history) % COUNTERS];
            misses += u64::from((*counter >= 2) != taken);
            *counter = NEXT[usize::from(*counter % 4)][usize::from(taken)];
            history = history << 1 | usize::from(taken);
        }
        self.history = history;
        misses
    }
}

#[cfg(test)]
mod tests {
    use super::Predictor;

    #[test]
    fn a_short_loop_is_learnt_and_a_long_one_misses_its_exit() {
        for (period, misses) in [(5, 0), (50, 20)] {
            let mut predictor = Predictor::default();
            let mut run = || predictor.misses((1..=1000).map(|n| (64, n % period != 0)));
            run();
            assert_eq!(run(), misses);
        }
    }
}
