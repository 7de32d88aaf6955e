//! Block vectors, projected as they arrive so that a long run needs little memory.

use std::path::Path;

use pinball_files::InputError;
use rustc_hash::FxHashMap;

use super::kmeans::{DIMENSIONS, Vector};
use crate::bb::{self, BlockCount};
use crate::random::{Draws, Purpose};

/// A compiler has a few hundred thousand blocks. This many rows take 135 MB.
const MOST_CACHED_ROWS: usize = 900_000;

/// The slices of a run, in order.
pub struct Slices {
    pub(super) seed: u64,
    pub(super) vectors: Vec<Vector>,
    lengths: Vec<u64>,
    /// A cache of the projection's rows. Each follows from the seed and its block's number alone.
    directions: FxHashMap<u64, Vector>,
}

impl Slices {
    /// `seed` decides the projection and the clustering.
    pub fn new(seed: u64) -> Self {
        Self { seed, vectors: Vec::new(), lengths: Vec::new(), directions: FxHashMap::default() }
    }

    /// The slices of a `.bb` file.
    pub fn read(file: &Path, seed: u64) -> Result<Self, InputError> {
        let mut slices = Self::new(seed);
        bb::read(file, |blocks| slices.push(blocks))?;
        Ok(slices)
    }

    pub fn push(&mut self, blocks: &[BlockCount]) {
        let total: u128 = blocks.iter().map(|count| u128::from(count.instructions)).sum();
        let mut vector = [0.0; DIMENSIONS];
        for count in blocks.iter().filter(|count| count.instructions > 0) {
            if self.directions.len() == MOST_CACHED_ROWS {
                self.directions.clear();
            }
            let direction = self.directions.entry(count.block).or_insert_with(|| {
                let mut draws = Draws::new(self.seed, Purpose::Projection, count.block);
                std::array::from_fn(|_| draws.signed_unit())
            });
            let share = count.instructions as f64 / total as f64;
            vector.iter_mut().zip(direction).for_each(|(sum, part)| *sum += share * *part);
        }
        self.vectors.push(vector);
        self.lengths.push(total.try_into().unwrap_or(u64::MAX));
    }

    /// The instructions in each slice. Those before a slice add up to its start.
    pub fn lengths(&self) -> &[u64] {
        &self.lengths
    }

    /// The slices that may be picked: all but the empty ones and a short last one.
    pub fn full(&self) -> Vec<usize> {
        let end = self.short_last().map_or(self.lengths.len(), |(slice, _)| slice);
        (0..end).filter(|&slice| self.lengths[slice] > 0).collect()
    }

    /// The last slice, if it is short, and its length as a share of a full one.
    pub(super) fn short_last(&self) -> Option<(usize, f64)> {
        let last = self.lengths.iter().rposition(|&length| length > 0)?;
        let others = || self.lengths[..last].iter().copied().filter(|&length| length > 0);
        let (shortest, longest) = (others().min()?, others().max()?);
        // Slices that end on a block's edge vary a little, and the last may be the least by chance.
        let drift = (longest - shortest).min(shortest / 100);
        let length = self.lengths[last];
        (length < shortest - drift).then(|| (last, length as f64 / shortest as f64))
    }
}
