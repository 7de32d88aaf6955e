//! The step `check`: the regions against the whole run, on a cache and a branch predictor.

use std::io::Write;
use std::thread;

use pinball_replayer::{Blocks, Count, Error, Observation};

use super::context::Context;
use super::error::StepError;
use super::step::{self, Step};
use super::warmup::{self, ColdCost};
use crate::estimate::{ColdStart, Estimate, Misses, Sample, estimate};
use crate::subject::Subject;

pub fn check(context: Context) -> Result<Option<Estimate>, StepError> {
    let bounds = context.slice_bounds();
    let progress = |done| context.observer.progress(Step::Check, done as u64, bounds.len() as u64);
    let (slices, regions) = thread::scope(|scope| {
        let whole = scope.spawn(|| measure(context.subject, &bounds[1..], progress));
        let regions = context.for_each_region(Step::Check, |region, subject| {
            let ends = [region.start, region.start + region.length];
            let slice = bounds.partition_point(|&start| start < region.start);
            Ok(Sample { weight: region.weight, slice, misses: measure(subject, &ends, drop)?[1] })
        });
        (whole.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), regions)
    });
    let (slices, regions) = (slices?, regions?);
    context.directory.write(step::MISSES, |out| {
        writeln!(out, "slice,instructions,cache_misses,branch_misses")?;
        slices.iter().enumerate().try_for_each(|(slice, Misses { instructions, cache, branch })| {
            writeln!(out, "{slice},{instructions},{cache},{branch}")
        })
    })?;
    let cold_start = context.settings.warmup.map(|_| cold_start(context)).transpose()?;
    Ok(estimate(&slices, &regions, context.settings.seed).map(|it| Estimate { cold_start, ..it }))
}

/// The small models forget quickly, so they do not show that a last-level cache starts cold.
fn cold_start(context: Context) -> Result<ColdStart, StepError> {
    let regions = &context.directory.state.regions;
    let ranges = Vec::from_iter(regions.iter().map(|it| it.start..it.start + it.length));
    let measured = warmup::measure(context, &ranges)?;
    let errors =
        regions.iter().zip(&measured).map(|(it, cost)| it.weight * cost.error_after(it.warmup));
    let needed_warmup = measured.iter().map(ColdCost::needed_warmup).max().unwrap_or(0);
    Ok(ColdStart { error: errors.sum(), needed_warmup })
}

/// The misses in each stretch of a process up to one of `ends`, on models that start empty.
fn measure(
    subject: &Subject,
    ends: &[u64],
    progress: impl Fn(usize),
) -> Result<Vec<Misses>, Error> {
    let mut session = subject.open()?;
    session.observe(Observation { blocks: Blocks::Modelled, ..Observation::default() })?;
    let mut count = subject.process.first_count;
    let stretch = |(index, &end): (usize, &u64)| {
        session.run_to(Count(end), &mut ())?;
        let misses = session.take_reuse()?.misses;
        progress(index + 1);
        let instructions = end.saturating_sub(std::mem::replace(&mut count, end));
        Ok(Misses { instructions, cache: misses.cache, branch: misses.branch })
    };
    ends.iter().enumerate().map(stretch).collect()
}
