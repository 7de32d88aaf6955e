//! The steps `profile` and `cluster`: from a replay to the slices that stand for it.

use pinball_files::OutputFile;
use pinball_replayer::Error;

use super::context::Context;
use super::error::StepError;
use super::settings::Method;
use super::step::{self, Step};
use crate::regions::markers::Ledger;
use crate::regions::{self, Counts, Region, Workload};
use crate::simpoint::{self, Selection, Slices};
use crate::{bb, bbv, looppoint};

/// What [`profile`] has found, besides the vectors in their file.
pub struct Profile {
    /// The vectors, projected.
    pub slices: Slices,
    /// Their bounds, if those are uneven.
    pub bounds: Option<Vec<u64>>,
    pub ledger: Ledger,
}

/// Writes the block vectors. This is also the replay that shows the whole pinball to be exact.
pub fn profile(context: Context) -> Result<Profile, StepError> {
    let Context { settings, observer, directory, subject } = context;
    let slices = subject.instructions().div_ceil(settings.slice_size);
    if slices > bb::MOST_SLICES as u64 {
        return Err(StepError::TooManySlices(slices));
    }
    let mut out = OutputFile::create(&directory.path(step::VECTORS))?;
    let mut slices = Slices::new(settings.seed);
    let each = |blocks: &[_]| {
        slices.push(blocks);
        bb::write_slice(&mut out, blocks)
    };
    let progress = |count: u64| {
        let done = count.saturating_sub(subject.process.first_count);
        observer.progress(Step::Profile, done, subject.instructions());
    };
    let slicing =
        bbv::Slicing { thread: None, slice_size: settings.slice_size, jobs: settings.jobs };
    let found = match settings.method {
        Method::SimPoint => {
            bbv::for_each_slice(subject, slicing, each, progress).map(|ledger| (None, ledger))
        }
        Method::LoopPoint => {
            looppoint::for_each_slice(subject, settings.slice_size, each, progress)
                .map(|bounds| (Some(bounds), Ledger::default()))
        }
    };
    let (bounds, ledger) = match found {
        Err(Error::Output(cause)) => return Err(out.error(cause).into()),
        other => other?,
    };
    out.commit()?;
    Ok(Profile { slices, bounds, ledger })
}

/// `slices` are what [`profile`] has just returned, if it ran.
pub fn cluster(context: Context, slices: Option<Slices>) -> Result<Selection, StepError> {
    let Context { settings, directory, .. } = context;
    let read = || Slices::read(&directory.path(step::VECTORS), settings.seed);
    let slices = slices.map_or_else(read, Ok)?;
    let selection = simpoint::select(&slices, settings.clusters);
    let mut selection = selection.ok_or(StepError::NoInstructions)?;
    if settings.method == Method::LoopPoint {
        selection.weigh_by_length(slices.lengths());
    }
    selection.keep_coverage(settings.coverage);
    directory.write(step::SIMPOINTS, |out| selection.write_simpoints(out))?;
    directory.write(step::WEIGHTS, |out| selection.write_weights(out))?;
    let (regions, workload) = regions_of(context, &selection);
    directory.write(step::BY_COUNT, |out| regions::write_by_count(out, &regions, workload))?;
    Ok(selection)
}

/// The selected slices as counts of the process.
pub fn regions_of(context: Context, selection: &Selection) -> (Vec<Region<Counts>>, Workload) {
    let (subject, bounds) = (context.subject, context.slice_bounds());
    let mut lengths = Vec::from_iter(bounds.windows(2).map(|pair| pair[1] - pair[0]));
    let workload = Workload { instructions: subject.instructions(), slices: lengths.len() };
    // Someone may have added lines to the vectors; such a region is refused when it is cut.
    lengths.resize(selection.labels.len(), 0);
    let thread = (subject.process.threads == 1).then_some(0);
    let mut regions = regions::from_selection(selection, &lengths, thread);
    regions.iter_mut().for_each(|region| region.bounds.start += subject.process.first_count);
    (regions, workload)
}
