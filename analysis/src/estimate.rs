//! Weighted regions against the whole run, and against as many slices drawn at random.

use serde::{Deserialize, Serialize};

use crate::random::{Draws, Purpose};

/// One draw could be lucky, so the error of random slices is a mean over many.
const RANDOM_DRAWS: usize = 1000;

/// What the models counted over a stretch of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Misses {
    pub instructions: u64,
    pub cache: u64,
    pub branch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub cache: Comparison,
    pub branch: Comparison,
}

/// Misses per thousand instructions. Errors are shares of `whole`, and absent where that is 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub whole: f64,
    pub regions: f64,
    pub error: Option<f64>,
    pub random_error: Option<f64>,
}

/// `slices` come from one pass over the whole run. Each of `regions` has its weight, and was
/// counted on fresh models after its own warm-up. `None` if either has no instruction.
pub fn estimate(slices: &[Misses], regions: &[(f64, Misses)], seed: u64) -> Option<Estimate> {
    let slices: Vec<_> = slices.iter().copied().filter(|slice| slice.instructions > 0).collect();
    let regions: Vec<_> = regions
        .iter()
        .copied()
        .filter(|(weight, at)| *weight > 0.0 && at.instructions > 0)
        .collect();
    (!slices.is_empty() && !regions.is_empty()).then(|| Estimate {
        cache: compare(&slices, &regions, seed, |misses| misses.cache),
        branch: compare(&slices, &regions, seed, |misses| misses.branch),
    })
}

fn compare(
    slices: &[Misses],
    regions: &[(f64, Misses)],
    seed: u64,
    misses: fn(&Misses) -> u64,
) -> Comparison {
    let rate = |stretches: &[Misses]| {
        let instructions: u64 = stretches.iter().map(|stretch| stretch.instructions).sum();
        1000.0 * stretches.iter().map(misses).sum::<u64>() as f64 / instructions as f64
    };
    let whole = rate(slices);
    let weight: f64 = regions.iter().map(|(weight, _)| weight).sum();
    let weighted = regions.iter().map(|&(own, at)| own * rate(&[at])).sum::<f64>() / weight;
    let mut draws = Draws::new(seed, Purpose::Baseline, 0);
    let random_miss = |_| {
        let drawn = draws.distinct(regions.len(), slices.len());
        (rate(&drawn.into_iter().map(|slice| slices[slice]).collect::<Vec<_>>()) - whole).abs()
    };
    let random = (0..RANDOM_DRAWS).map(random_miss).sum::<f64>() / RANDOM_DRAWS as f64;
    let share = |difference: f64| (whole > 0.0).then(|| difference.abs() / whole);
    Comparison {
        whole,
        regions: weighted,
        error: share(weighted - whole),
        random_error: share(random),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_are_weighted_and_random_slices_are_not() {
        let slice = |cache| Misses { instructions: 1000, cache, branch: 0 };
        let slices = [slice(0), slice(0), slice(0), slice(40)];
        let found = estimate(&slices, &[(0.75, slice(0)), (0.25, slice(44))], 1).unwrap();
        // Two random slices give 0 or 20, and both are 10 off.
        let cache =
            Comparison { whole: 10.0, regions: 11.0, error: Some(0.1), random_error: Some(1.0) };
        assert_eq!(found.cache, cache);
        assert_eq!(found.branch.error, None);
    }
}
