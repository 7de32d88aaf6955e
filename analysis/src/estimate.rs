//! Weighted regions against the whole run, and against as many slices drawn at random.

use pinball_format::units::show_count;
use serde::{Deserialize, Serialize};

use crate::random::{Draws, Purpose};

/// One draw could be lucky, so the error of random slices is a mean over many.
const RANDOM_DRAWS: usize = 1000;

/// The check fails on a larger error.
const MOST_ERROR: f64 = 0.1;
/// An error of fewer misses per thousand instructions costs no time worth speaking of.
const NEGLIGIBLE_MISSES: f64 = 0.1;
/// The check fails if a warm-up that the user gave adds more than this share to the cycles.
const MOST_COLD_START: f64 = 0.05;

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
    /// Only for a warm-up that was given, not measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cold_start: Option<ColdStart>,
}

/// What the warm-up leaves cold in a last-level cache and a large predictor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColdStart {
    /// The share that this adds to the regions' cycles, roughly.
    pub error: f64,
    /// The longest warm-up that any region needs.
    pub needed_warmup: u64,
}

/// What a region counted on fresh models, after its own warm-up.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub weight: f64,
    /// Which slice of the whole run it is.
    pub slice: usize,
    pub misses: Misses,
}

/// Why the regions do not stand for the run.
#[derive(Debug, thiserror::Error)]
pub enum Inaccuracy {
    #[error(
        "the warm-up is too short: starting cold adds about {:.0}% to the regions' cycles; leave out \
         --warmup, or give {}",
        .0.error * 100.0, show_count(.0.needed_warmup)
    )]
    ColdStart(ColdStart),
    #[error(
        "the regions' {0} misses are {1:.0}% off, since they start cold; give a longer --warmup"
    )]
    Warmup(&'static str, f64),
    #[error(
        "the regions' {0} misses are {1:.0}% off, since the slices of a cluster differ; raise --max-k, \
         or try another --slice-size or --seed"
    )]
    Selection(&'static str, f64),
}

impl Estimate {
    pub fn judge(&self) -> Result<(), Inaccuracy> {
        if let Some(cold_start) = self.cold_start.filter(|it| it.error > MOST_COLD_START) {
            return Err(Inaccuracy::ColdStart(cold_start));
        }
        for (name, Comparison { whole, regions, warm_regions, error, .. }) in
            [("cache", self.cache), ("branch", self.branch)]
        {
            let is_off =
                |rate: f64| (rate - whole).abs() > NEGLIGIBLE_MISSES.max(MOST_ERROR * whole);
            let percent = 100.0 * error.unwrap_or(1.0);
            match (is_off(regions), is_off(warm_regions)) {
                (false, _) => {}
                (true, false) => return Err(Inaccuracy::Warmup(name, percent)),
                (true, true) => return Err(Inaccuracy::Selection(name, percent)),
            }
        }
        Ok(())
    }
}

/// Misses per thousand instructions. Errors are shares of `whole`, and absent where that is 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub whole: f64,
    pub regions: f64,
    /// What the same slices counted within the whole run, where they were perfectly warm.
    #[serde(default)]
    pub warm_regions: f64,
    pub error: Option<f64>,
    pub random_error: Option<f64>,
}

/// `slices` come from one pass over the whole run, and none is empty. `None` if there is nothing
/// to compare.
pub fn estimate(slices: &[Misses], regions: &[Sample], seed: u64) -> Option<Estimate> {
    let counts =
        |it: &&Sample| it.weight > 0.0 && it.misses.instructions > 0 && it.slice < slices.len();
    let regions = Vec::from_iter(regions.iter().filter(counts).copied());
    (!regions.is_empty()).then(|| Estimate {
        cache: compare(slices, &regions, seed, |misses| misses.cache),
        branch: compare(slices, &regions, seed, |misses| misses.branch),
        cold_start: None,
    })
}

fn compare(
    slices: &[Misses],
    regions: &[Sample],
    seed: u64,
    misses: fn(&Misses) -> u64,
) -> Comparison {
    let rate = |stretches: &[Misses]| {
        let instructions: u64 = stretches.iter().map(|stretch| stretch.instructions).sum();
        1000.0 * stretches.iter().map(misses).sum::<u64>() as f64 / instructions as f64
    };
    let whole = rate(slices);
    let weight: f64 = regions.iter().map(|it| it.weight).sum();
    let mean = |of: &dyn Fn(&Sample) -> Misses| {
        regions.iter().map(|it| it.weight * rate(&[of(it)])).sum::<f64>() / weight
    };
    let weighted = mean(&|it| it.misses);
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
        warm_regions: mean(&|it| slices[it.slice]),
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
        let of = |slice_number, cache| {
            let rare = Sample { weight: 0.25, slice: slice_number, misses: slice(cache) };
            estimate(&slices, &[Sample { weight: 0.75, slice: 0, misses: slice(0) }, rare], 1)
                .unwrap()
        };
        let found = of(3, 44);
        // Two random slices give 0 or 20, and both are 10 off.
        let cache = Comparison {
            whole: 10.0,
            regions: 11.0,
            warm_regions: 10.0,
            error: Some(0.1),
            random_error: Some(1.0),
        };
        assert_eq!(found.cache, cache);
        assert_eq!(found.branch.error, None);
        assert!(found.judge().is_ok());
        assert!(matches!(of(3, 48).judge(), Err(Inaccuracy::Warmup("cache", _))));
        assert!(matches!(of(2, 0).judge(), Err(Inaccuracy::Selection("cache", _))));
    }
}
