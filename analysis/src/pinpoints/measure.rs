//! The step `check`: the regions against the whole run, on a cache and a branch predictor.

use std::io::Write;
use std::sync::Arc;
use std::thread;

use pinball_replayer::{Blocks, Error, Observation, Recording, Session};

use super::steps::why;
use super::{Run, Step, Subject, Why, state};
use crate::estimate::{Misses, estimate};

impl Run<'_> {
    pub fn check(&mut self) -> Result<(), Why> {
        let Subject { recording, process } = self.subject();
        let bounds = self.slice_bounds();
        let progress = |done| self.host.progress(Step::Check, done as u64, bounds.len() as u64);
        let (slices, regions) = thread::scope(|scope| {
            let whole = scope.spawn(|| measure(recording, process.index, &bounds[1..], progress));
            let regions = self.for_each_region(Step::Check, |region, recording| {
                let ends = [region.start, region.start + region.length];
                Ok((region.weight, measure(recording, process.index, &ends, drop).map_err(why)?[1]))
            });
            (whole.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), regions)
        });
        let (slices, regions) = (slices.map_err(why)?, regions?);
        self.directory.write(state::MISSES, |out| {
            writeln!(out, "slice,instructions,cache_misses,branch_misses")?;
            slices.iter().enumerate().try_for_each(
                |(slice, Misses { instructions, cache, branch })| {
                    writeln!(out, "{slice},{instructions},{cache},{branch}")
                },
            )
        })?;
        self.directory.state.check = estimate(&slices, &regions, self.settings.seed);
        Ok(())
    }
}

/// The misses in each stretch of a pinball up to one of `ends`, on models that start empty.
fn measure(
    recording: &Arc<Recording>,
    process: u32,
    ends: &[u64],
    progress: impl Fn(usize),
) -> Result<Vec<Misses>, Error> {
    let mut session = Session::open(recording, process)?;
    session.observe(Observation { blocks: Blocks::Modelled, ..Observation::default() })?;
    let mut count = session.position().map_or(0, |halt| halt.count);
    let stretch = |(index, &end): (usize, &u64)| {
        session.run_to(end, &mut ())?;
        let (cache, branch) = session.take_misses()?;
        progress(index + 1);
        let instructions = end.saturating_sub(std::mem::replace(&mut count, end));
        Ok(Misses { instructions, cache, branch })
    };
    ends.iter().enumerate().map(stretch).collect()
}
