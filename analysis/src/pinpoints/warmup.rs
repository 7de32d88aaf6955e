//! Measures how much warm-up each region needs.
//!
//! A last-level cache and a branch predictor run over the region and a long stretch before it, and
//! each line and counter remembers when it was last used. A hit in the region on one that was last
//! used N instructions before the region would be a miss after any warm-up shorter than N. The
//! warm-up is the shortest at which such false misses cost next to nothing.
//!
//! The long stretch costs most of the time, so one slice is tried first. That is enough where
//! hardly any miss could have been a hit after a longer stretch.

use std::ops::Range;

use pinball_replayer::{Blocks, Count, Error, Misses, Observation, Reuse};
use rayon::prelude::*;

use super::context::Context;
use super::error::StepError;
use crate::subject::Subject;

/// How far back a warm-up may reach, unless three slices are longer.
const LONGEST: u64 = 300_000_000;
/// Warm-ups are multiples of a slice divided by this.
const STEPS_PER_SLICE: u64 = 10;
/// The models date a last use to within a step divided by this.
const PRECISION_PER_STEP: u64 = 8;
/// A finer date would cost much time and memory.
const FINEST_PRECISION: u32 = 2_000;
/// The share of a region's cycles that false misses may add.
const TOLERANCE: f64 = 0.005;

// A rough model of a region's time, in cycles, by which the two kinds of miss are weighed.
const INSTRUCTION_CYCLES: f64 = 0.5;
const CACHE_MISS_CYCLES: f64 = 100.0;
const BRANCH_MISS_CYCLES: f64 = 15.0;

fn cycles_of(misses: Misses) -> f64 {
    misses.cache as f64 * CACHE_MISS_CYCLES + misses.branch as f64 * BRANCH_MISS_CYCLES
}

/// What a region would lose by starting cold.
#[derive(Clone, Debug)]
pub struct ColdCost {
    /// Its cycles with everything warm.
    cycles: f64,
    /// The false misses' cycles, by how many steps of warm-up would avoid them, less one.
    by_distance: Vec<f64>,
    step: u64,
    /// The cycles of the misses that might be hits if the models had started earlier.
    uncertain: f64,
}

impl ColdCost {
    fn new(region: &Range<u64>, reuse: &Reuse, reach: u64, step: u64) -> Self {
        let cycles =
            (region.end - region.start) as f64 * INSTRUCTION_CYCLES + cycles_of(reuse.misses);
        let mut cost =
            Self { cycles, by_distance: Vec::new(), step, uncertain: cycles_of(reuse.cold) };
        for &(last_used, hits) in &reuse.hits {
            match region.start.saturating_sub(last_used.0) {
                distance if distance <= reach => cost.add_false_misses(distance, cycles_of(hits)),
                _ => cost.uncertain += cycles_of(hits),
            }
        }
        cost
    }

    /// The share that false misses add to the region's cycles after this warm-up.
    pub fn error_after(&self, warmup: u64) -> f64 {
        let avoided = warmup.div_ceil(self.step) as usize;
        self.by_distance.iter().skip(avoided).sum::<f64>() / self.cycles
    }

    /// At least one step, for the small structures that are not modelled.
    pub fn needed_warmup(&self) -> u64 {
        let (mut steps, mut lost) = (self.by_distance.len(), self.uncertain);
        while steps > 1 && lost + self.by_distance[steps - 1] <= TOLERANCE * self.cycles {
            steps -= 1;
            lost += self.by_distance[steps];
        }
        steps.max(1) as u64 * self.step
    }

    fn add_false_misses(&mut self, distance: u64, cycles: f64) {
        let index = (distance.saturating_sub(1) / self.step) as usize;
        self.by_distance.resize(self.by_distance.len().max(index + 1), 0.0);
        self.by_distance[index] += cycles;
    }
}

/// One for each of `regions`, which do not overlap.
pub fn measure(context: Context, regions: &[Range<u64>]) -> Result<Vec<ColdCost>, StepError> {
    let slice_size = context.settings.slice_size;
    let reach = LONGEST.max(slice_size.saturating_mul(3));
    // A step is never so small that the longest warm-up has more than 100,000 of them.
    let step = slice_size.div_ceil(STEPS_PER_SLICE).max(reach / 100_000);
    let mut measured = measure_back_to(context, regions, slice_size, step)?;
    let is_unsure = |cost: &ColdCost| cost.uncertain > TOLERANCE / 2.0 * cost.cycles;
    let unsure = Vec::from_iter((0..regions.len()).filter(|&index| is_unsure(&measured[index])));
    let ranges = Vec::from_iter(unsure.iter().map(|&index| regions[index].clone()));
    for (index, cost) in unsure.into_iter().zip(measure_back_to(context, &ranges, reach, step)?) {
        measured[index] = ColdCost { uncertain: 0.0, ..cost };
    }
    Ok(measured)
}

/// Runs the models from `reach` instructions before each region.
fn measure_back_to(
    context: Context,
    regions: &[Range<u64>],
    reach: u64,
    step: u64,
) -> Result<Vec<ColdCost>, StepError> {
    let mut sorted = regions.to_vec();
    sorted.sort_by_key(|region| region.start);
    let shares = sorted.par_chunks(sorted.len().div_ceil(context.settings.jobs).max(1));
    let measure = |share| measure_in_one_replay(context.subject, share, reach, step);
    let measured: Result<Vec<_>, Error> = context.pool()?.install(|| shares.map(measure).collect());
    let measured = measured?.concat();
    let position = |region: &Range<u64>| sorted.partition_point(|it| it.start < region.start);
    Ok(regions.iter().map(|region| measured[position(region)].clone()).collect())
}

fn measure_in_one_replay(
    subject: &Subject,
    regions: &[Range<u64>],
    reach: u64,
    step: u64,
) -> Result<Vec<ColdCost>, Error> {
    let precision =
        u32::try_from(step / PRECISION_PER_STEP).unwrap_or(u32::MAX).max(FINEST_PRECISION);
    let blocks = Blocks::ModelledWithReuse { precision };
    let mut session = subject.open()?;
    let (mut reached, mut has_skipped) = (subject.process.first_count, false);
    let each = |region: &Range<u64>| {
        if region.start.saturating_sub(reach) > reached {
            session.observe(Observation::default())?;
            session.seek(Count(region.start - reach), &mut ())?;
            has_skipped = true;
        }
        // Models that are running already are kept.
        session.observe(Observation {
            blocks,
            process: Some(subject.index()),
            ..Observation::default()
        })?;
        session.run_to(Count(region.start), &mut ())?;
        session.take_reuse()?;
        session.run_to(Count(region.end), &mut ())?;
        reached = region.end;
        let mut reuse = session.take_reuse()?;
        if !has_skipped {
            // No longer warm-up reaches before the start of the process.
            reuse.cold = Misses::default();
        }
        Ok(ColdCost::new(region, &reuse, reach, step))
    };
    regions.iter().map(each).collect()
}
