//! What every step after `verify` is given.

use std::sync::atomic::{AtomicU64, Ordering};

use pinball_replayer::Recording;
use rayon::prelude::*;

use super::directory::Directory;
use super::error::StepError;
use super::settings::{Observer, Settings};
use super::step::Step;
use crate::subject::Subject;
use crate::summary::Region;

/// A step writes its files, and returns what is to be noted in the directory's state.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub observer: &'a dyn Observer,
    pub directory: &'a Directory,
    /// The process of the whole pinball that regions are cut from.
    pub subject: &'a Subject,
}

impl Context<'_> {
    /// The counts at which the slices begin, and then the last count.
    pub fn slice_bounds(&self) -> Vec<u64> {
        if let Some(bounds) = &self.directory.state.uneven_bounds {
            return bounds.clone();
        }
        let process = &self.subject.process;
        let starts = process.first_count..process.instructions;
        starts.step_by(self.settings.slice_size as usize).chain([process.instructions]).collect()
    }

    /// Threads for `--jobs` regions at a time.
    pub fn pool(&self) -> Result<rayon::ThreadPool, StepError> {
        Ok(rayon::ThreadPoolBuilder::new().num_threads(self.settings.jobs).build()?)
    }

    /// Opens each region's pinball, and returns what `work` makes of it, in the regions' order.
    pub fn for_each_region<T: Send>(
        &self,
        step: Step,
        work: impl Fn(&Region, &Subject) -> Result<T, StepError> + Sync,
    ) -> Result<Vec<T>, StepError> {
        let (regions, done) = (&self.directory.state.regions, AtomicU64::new(0));
        let each = |region: &Region| {
            let recording = Recording::open(&self.directory.path(&region.path), false)?;
            let result = work(region, &Subject::choose(recording, Some(self.subject.index()))?)?;
            let done = done.fetch_add(1, Ordering::Relaxed) + 1;
            self.observer.progress(step, done, regions.len() as u64);
            Ok(result)
        };
        let named = |region: &Region| {
            each(region).map_err(|error| StepError::Region(region.path.clone(), Box::new(error)))
        };
        self.pool()?.install(|| regions.par_iter().with_max_len(1).map(named).collect())
    }
}
