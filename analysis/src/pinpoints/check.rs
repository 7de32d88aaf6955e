//! The step `check`: the regions against the whole run, on a cache and a branch predictor.

use std::io::Write;
use std::thread;

use pinball_replayer::{Blocks, Error, Observation};

use super::context::Context;
use super::error::StepError;
use super::step::{self, Step};
use crate::estimate::{Estimate, Misses, estimate};
use crate::subject::Subject;

pub fn check(context: Context) -> Result<Option<Estimate>, StepError> {
    let bounds = context.slice_bounds();
    let progress = |done| context.observer.progress(Step::Check, done as u64, bounds.len() as u64);
    let (slices, regions) = thread::scope(|scope| {
        let whole = scope.spawn(|| measure(context.subject, &bounds[1..], progress));
        let regions = context.for_each_region(Step::Check, |region, subject| {
            let ends = [region.start, region.start + region.length];
            Ok((region.weight, measure(subject, &ends, drop)?[1]))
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
    Ok(estimate(&slices, &regions, context.settings.seed))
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
        session.run_to(end, &mut ())?;
        let (cache, branch) = session.take_misses()?;
        progress(index + 1);
        let instructions = end.saturating_sub(std::mem::replace(&mut count, end));
        Ok(Misses { instructions, cache, branch })
    };
    ends.iter().enumerate().map(stretch).collect()
}
