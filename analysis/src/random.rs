//! Seeded draws that are the same in every release.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Keeps the draws of different users of one seed apart.
#[derive(Clone, Copy)]
pub enum Purpose {
    Projection = 1,
    Centres = 2,
    Baseline = 3,
}

pub struct Draws(ChaCha8Rng);

impl Draws {
    pub fn new(seed: u64, purpose: Purpose, stream: u64) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        key[8] = purpose as u8;
        let mut generator = ChaCha8Rng::from_seed(key);
        generator.set_stream(stream);
        Self(generator)
    }

    /// Uniform in [-1, 1).
    pub fn signed_unit(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 52) as f64 - 1.0
    }

    /// Uniform in `0..limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.0.next_u64()) * limit as u128) >> 64) as usize
    }

    /// `count` different numbers below `limit`, by Floyd's method.
    pub fn distinct(&mut self, count: usize, limit: usize) -> Vec<usize> {
        let mut chosen = Vec::new();
        for top in limit.saturating_sub(count)..limit {
            let draw = self.below(top + 1);
            chosen.push(if chosen.contains(&draw) { top } else { draw });
        }
        chosen
    }
}
