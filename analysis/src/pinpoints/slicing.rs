//! The steps `slice` and `verify-regions`: from the selected slices to pinballs that replay.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::thread;

use crossbeam::channel::{Sender, bounded};
use pinball_files::create_private_dir;
use pinball_format::WriteOptions;
use pinball_replayer::slice::{Cut, Cutter, Options};
use pinball_replayer::{Error, Session, replay_all};

use super::context::Context;
use super::error::StepError;
use super::sampling::regions_of;
use super::step::{self, Step};
use crate::regions::markers::{MarkedCount, Marking};
use crate::regions::{self, Counts, Markers, Region, Regions};
use crate::simpoint::Selection;
use crate::summary;

pub fn slice(context: Context, selection: &Selection) -> Result<Vec<summary::Region>, StepError> {
    let Context { settings, directory, subject, .. } = context;
    let ((listed, workload), dir) = (regions_of(context, selection), directory.path(step::REGIONS));
    create_private_dir(&dir)?;
    let by_count = Regions::ByCount(listed.clone());
    let cuts = regions::cuts(subject, &by_count, Some(settings.warmup), &dir)?;
    let marks = cut_and_mark(context, &cuts)?;
    let (mut by_address, mut made) = (Vec::new(), Vec::new());
    for Region { id, thread, slice, weight, bounds: Counts { start, length } } in listed {
        let warmup = settings.warmup.min(start - subject.process.first_count);
        let span = |from, to| marks[&from].until(&marks[&to]);
        let bounds = Markers {
            span: span(start, start + length),
            warmup: (warmup > 0).then(|| span(start - warmup, start)),
            multiplier: weight * workload.slices as f64,
        };
        by_address.push(Region { id, thread, slice, weight, bounds });
        let path = format!("{}/{id}", step::REGIONS);
        made.push(summary::Region { path, start, length, warmup, weight, trace: None });
    }
    directory
        .write(step::BY_ADDRESS, |out| regions::write_by_address(out, &by_address, workload))?;
    Ok(made)
}

/// One replay finds the markers of the regions' bounds. It leaves a fork at the start of each
/// region, from which another thread cuts it.
fn cut_and_mark(context: Context, cuts: &[Cut]) -> Result<BTreeMap<u64, MarkedCount>, StepError> {
    let options = Options { write: WriteOptions::derived(false), ..Options::default() };
    // Each fork holds memory, so the replay waits while all cutters are busy.
    let (forks, waiting) = bounded::<(Session, &Cut)>(1);
    thread::scope(|scope| {
        let cutters = Vec::from_iter((0..context.settings.jobs.min(cuts.len())).map(|_| {
            let (waiting, mut cutter) = (waiting.clone(), Cutter::new(options));
            let cut = move |(mut fork, cut)| cutter.cut(&mut fork, cut).map(drop);
            scope.spawn(move || waiting.into_iter().try_for_each(cut))
        }));
        drop(waiting);
        let marks = mark(context, cuts, forks);
        for cutter in cutters {
            cutter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(marks?)
    })
}

fn mark<'c>(
    Context { subject, observer, .. }: Context,
    cuts: &'c [Cut],
    forks: Sender<(Session, &'c Cut)>,
) -> Result<BTreeMap<u64, MarkedCount>, Error> {
    let stops = BTreeSet::from_iter(cuts.iter().flat_map(|cut| {
        [cut.first_count(), cut.region.start, cut.region.start + cut.region.length]
    }));
    let mut marking = Marking::open(&subject.recording, subject.index())?;
    let mut marks = BTreeMap::new();
    for &count in &stops {
        let session = marking.run_to(count)?;
        for cut in cuts.iter().filter(|cut| cut.first_count() == count) {
            if forks.send((session.fork()?, cut)).is_err() {
                // Every cutter has failed, and the caller reports why.
                return Ok(marks);
            }
        }
        marks.insert(count, marking.mark()?);
        observer.progress(Step::Slice, count, stops.last().copied().unwrap_or(count));
    }
    Ok(marks)
}

/// Checks every byte of a pinball.
pub fn verify(dir: &Path) -> Result<(), StepError> {
    let problem = pinball_format::verify(dir)?.problems.into_iter().next();
    problem.map_or(Ok(()), |problem| Err(problem.into()))
}

pub fn verify_regions(context: Context) -> Result<(), StepError> {
    let replayed = context.for_each_region(Step::VerifyRegions, |region, subject| {
        verify(&context.directory.path(&region.path))?;
        Ok(replay_all(&subject.recording, &mut |_, _| Ok(()))?)
    });
    replayed.map(drop)
}
