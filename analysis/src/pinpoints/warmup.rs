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

use iced_x86::FlowControl;
use pinball_replayer::tool::{self, Block, Tool, Wants};
use pinball_replayer::{Count, Error};
use rayon::prelude::*;

use super::context::Context;
use super::error::StepError;
use crate::cache::{Cache, LINE_BYTES, Lookup, lines};
use crate::subject::Subject;

/// What one core of a simulated machine commonly has behind its first level, with room to spare.
const CACHE_BYTES: u64 = 8 << 20;
/// The counters of a gshare predictor.
const COUNTERS: usize = 1 << 16;
/// How far back a warm-up may reach, unless three slices are longer.
const LONGEST: u64 = 300_000_000;
/// Warm-ups are multiples of a slice divided by this.
const STEPS_PER_SLICE: u64 = 10;
/// The share of a region's cycles that false misses may add.
const TOLERANCE: f64 = 0.005;

// A rough model of a region's time, in cycles, by which the two kinds of miss are weighed.
const INSTRUCTION_CYCLES: f64 = 0.5;
const CACHE_MISS_CYCLES: f64 = 100.0;
const BRANCH_MISS_CYCLES: f64 = 15.0;

/// What a region would lose by starting cold.
#[derive(Clone, Debug, Default)]
pub struct Reuse {
    /// Its cycles with everything warm.
    cycles: f64,
    /// The false misses' cycles, by how many steps of warm-up would avoid them, less one.
    by_distance: Vec<f64>,
    step: u64,
    /// The cycles of the misses that might be hits if the models had started earlier.
    uncertain: f64,
}

impl Reuse {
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

    #[cold]
    fn add_false_miss(&mut self, distance: u64, cycles: f64) {
        let index = (distance.saturating_sub(1) / self.step) as usize;
        self.by_distance.resize(self.by_distance.len().max(index + 1), 0.0);
        self.by_distance[index] += cycles;
    }
}

/// One for each of `regions`, which do not overlap.
pub fn measure(context: Context, regions: &[Range<u64>]) -> Result<Vec<Reuse>, StepError> {
    let slice_size = context.settings.slice_size;
    let reach = LONGEST.max(slice_size.saturating_mul(3));
    // A step is never so small that the longest warm-up has more than 100,000 of them.
    let step = slice_size.div_ceil(STEPS_PER_SLICE).max(reach / 100_000);
    let mut measured = measure_back_to(context, regions, slice_size, step)?;
    let is_unsure = |reuse: &Reuse| reuse.uncertain > TOLERANCE / 2.0 * reuse.cycles;
    let unsure = Vec::from_iter((0..regions.len()).filter(|&index| is_unsure(&measured[index])));
    let ranges = Vec::from_iter(unsure.iter().map(|&index| regions[index].clone()));
    for (index, reuse) in unsure.into_iter().zip(measure_back_to(context, &ranges, reach, step)?) {
        measured[index] = Reuse { uncertain: 0.0, ..reuse };
    }
    Ok(measured)
}

/// Runs the models from `reach` instructions before each region.
fn measure_back_to(
    context: Context,
    regions: &[Range<u64>],
    reach: u64,
    step: u64,
) -> Result<Vec<Reuse>, StepError> {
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
) -> Result<Vec<Reuse>, Error> {
    let (mut session, mut models) = (subject.open()?, Models::new(reach));
    let mut reached = subject.process.first_count;
    let each = |region: &Range<u64>| {
        if region.start.saturating_sub(reach) > reached {
            session.observe(Default::default())?;
            session.seek(Count(region.start - reach), &mut ())?;
            models = Models { has_skipped: true, ..Models::new(reach) };
        }
        models.region_start = 0;
        tool::run(&mut session, &mut models, Some(Count(region.start)))?;
        let cycles = (region.end - region.start) as f64 * INSTRUCTION_CYCLES;
        models.region_start = region.start;
        models.reuse = Reuse { cycles, step, ..Reuse::default() };
        tool::run(&mut session, &mut models, Some(Count(region.end)))?;
        reached = region.end;
        Ok(models.reuse.clone())
    };
    regions.iter().map(each).collect()
}

struct Models {
    /// Each line notes the count at which it was last used.
    cache: Cache<u64>,
    /// Each has two bits of its branch's bias, and the count at which it was last used.
    counters: Vec<(u8, u64)>,
    history: usize,
    /// The address of a conditional branch that has just run, and of the instruction after it.
    branch: Option<(u64, u64)>,
    /// The line of code that was fetched last.
    fetched: u64,
    /// 0 outside a region, so that nothing lies before it.
    region_start: u64,
    reach: u64,
    /// Whether the process ran before the models started.
    has_skipped: bool,
    reuse: Reuse,
}

impl Models {
    /// Weakly not taken.
    const COLD_COUNTER: u8 = 1;

    fn new(reach: u64) -> Self {
        let (cache, counters) = (Cache::new(CACHE_BYTES), vec![(Self::COLD_COUNTER, 0); COUNTERS]);
        let (history, branch, fetched, region_start, reuse) = Default::default();
        Self {
            cache,
            counters,
            history,
            branch,
            fetched,
            region_start,
            reach,
            has_skipped: false,
            reuse,
        }
    }

    #[inline]
    fn access(&mut self, line: u64, count: u64) {
        let (lookup, last_used) = self.cache.access(line);
        let last_used = std::mem::replace(last_used, count);
        match lookup {
            Lookup::Hit => self.hit(last_used, CACHE_MISS_CYCLES),
            Lookup::Miss(evicted) => {
                self.reuse.cycles += CACHE_MISS_CYCLES;
                // A set that has filled up would have lost any older line anyway.
                if evicted.is_none() && self.has_skipped {
                    self.reuse.uncertain += CACHE_MISS_CYCLES;
                }
            }
        }
    }

    #[inline]
    fn predict(&mut self, address: u64, is_taken: bool, count: u64) {
        let (bias, last_used) = &mut self.counters[(address as usize ^ self.history) % COUNTERS];
        let (is_right, last_used) = ((*bias >= 2) == is_taken, std::mem::replace(last_used, count));
        *bias = if is_taken { (*bias + 1).min(3) } else { bias.saturating_sub(1) };
        self.history = self.history << 1 | usize::from(is_taken);
        self.reuse.cycles += if is_right { 0.0 } else { BRANCH_MISS_CYCLES };
        // A cold counter predicts a branch that is not taken just as well.
        if last_used < self.region_start && is_right && is_taken {
            self.hit(last_used, BRANCH_MISS_CYCLES);
        } else if last_used == 0 && is_taken && self.has_skipped {
            self.reuse.uncertain += BRANCH_MISS_CYCLES;
        }
    }

    #[inline]
    fn hit(&mut self, last_used: u64, cycles: f64) {
        match self.region_start.saturating_sub(last_used) {
            0 => {}
            distance if distance <= self.reach => self.reuse.add_false_miss(distance, cycles),
            _ => self.reuse.uncertain += cycles,
        }
    }
}

impl Tool for Models {
    fn wants(&self) -> Wants {
        Wants::default().accesses()
    }

    #[inline]
    fn block(&mut self, block: &Block) {
        let (start, last) =
            (block.instructions[0].ip(), &block.instructions[block.instructions.len() - 1]);
        if let Some((address, after)) = self.branch {
            self.predict(address, start != after, block.count);
        }
        let is_conditional = last.flow_control() == FlowControl::ConditionalBranch;
        self.branch = is_conditional.then(|| (last.ip(), last.next_ip()));
        for line in lines(start, last.next_ip().wrapping_sub(start)) {
            if std::mem::replace(&mut self.fetched, line) != line {
                self.access(line, block.count);
            }
        }
        block.accesses().for_each(|it| self.access(it.address / LINE_BYTES, block.count));
    }
}
