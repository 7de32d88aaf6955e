//! The steps `slice` and `verify-regions`: from the selected slices to pinballs that replay.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use crossbeam::channel::{Sender, bounded};
use pinball_files::create_private_dir;
use pinball_format::WriteOptions;
use pinball_replayer::slice::{Cut, Cutter, Options};
use pinball_replayer::{Error, Session, replay_all};
use rayon::prelude::*;

use super::context::Context;
use super::error::StepError;
use super::sampling::regions_of;
use super::step::{self, Step};
use super::threads::Turns;
use super::warmup::{self, ColdCost};
use crate::regions::markers::{Ledger, MarkedCount, Marking};
use crate::regions::{self, Counts, Markers, Region, Regions};
use crate::simpoint::{Point, Selection};
use crate::summary;

pub fn slice(
    context: Context,
    selection: &Selection,
    ledger: &Ledger,
) -> Result<Vec<summary::Region>, StepError> {
    let Context { directory, subject, .. } = context;
    let ((listed, workload), dir) = (regions_of(context, selection), directory.path(step::REGIONS));
    create_private_dir(&dir)?;
    let ranges =
        Vec::from_iter(listed.iter().map(|it| it.bounds.start..it.bounds.start + it.bounds.length));
    let mut cuts = regions::cuts(subject, &Regions::ByCount(listed.clone()), None, &dir)?;
    let warmups =
        BTreeMap::from_iter(ranges.iter().map(|it| it.start).zip(warmups(context, &ranges)?));
    cuts.iter_mut().for_each(|cut| cut.region.warmup = warmups[&cut.region.start]);
    let marks = cut_and_mark(context, &cuts, ledger)?;
    let (mut by_address, mut made) = (Vec::new(), Vec::new());
    for (region, Point { multiplier, .. }) in
        listed.into_iter().zip(selection.points.iter().copied())
    {
        let Region { id, thread, slice, weight, bounds: Counts { start, length } } = region;
        let warmup = warmups[&start];
        let span = |from, to| marks[&from].until(&marks[&to]);
        let bounds = Markers {
            span: span(start, start + length),
            warmup: (warmup > 0).then(|| span(start - warmup, start)),
            multiplier: multiplier.unwrap_or(weight * workload.slices as f64),
        };
        by_address.push(Region { id, thread, slice, weight, bounds });
        let path = format!("{}/{id}", step::REGIONS);
        let (trace, traces) = Default::default();
        made.push(summary::Region {
            path,
            start,
            length,
            warmup,
            weight,
            multiplier,
            trace,
            traces,
        });
    }
    directory
        .write(step::BY_ADDRESS, |out| regions::write_by_address(out, &by_address, workload))?;
    Ok(made)
}

/// The warm-up of each region. A measured one is long enough for each of the region's threads to
/// run its share of it, and at least a tenth of a slice, since threads are simulated apart.
fn warmups(context: Context, regions: &[Range<u64>]) -> Result<Vec<u64>, StepError> {
    let Context { settings, subject, .. } = context;
    let available = |region: &Range<u64>| region.start - subject.process.first_count;
    if let Some(given) = settings.warmup {
        return Ok(regions.iter().map(|region| given.min(available(region))).collect());
    }
    let turns = (subject.process.threads > 1).then(|| Turns::of(subject)).transpose()?;
    let each = |(region, cost): (&Range<u64>, ColdCost)| {
        let (needed, length) = (cost.needed_warmup(), (region.end - region.start) as f64);
        let of_threads = turns.iter().flat_map(|turns| {
            turns.busy_in(region).into_iter().map(move |(thread, ran)| {
                let own = (needed as f64 * ran as f64 / length) as u64;
                region.start
                    - turns.warmup_start(
                        thread,
                        region.start,
                        own.max(settings.slice_size.div_ceil(10)),
                    )
            })
        });
        of_threads.fold(needed, u64::max).min(available(region))
    };
    Ok(regions.iter().zip(warmup::measure(context, regions)?).map(each).collect())
}

/// Replays from the nearest checkpoints find the markers of the regions' bounds. They leave a fork
/// at the start of each region, from which another thread cuts it.
fn cut_and_mark(
    context: Context,
    cuts: &[Cut],
    ledger: &Ledger,
) -> Result<BTreeMap<u64, MarkedCount>, StepError> {
    let options = Options { write: WriteOptions::derived(false), ..Options::default() };
    // Each fork holds memory, so the replay waits while all cutters are busy.
    let (forks, waiting) = bounded::<(Session, &Cut)>(1);
    thread::scope(|scope| {
        let cutters = Vec::from_iter((0..context.settings.jobs.min(cuts.len())).map(|_| {
            let (waiting, mut cutter) = (waiting.clone(), Cutter::new(options));
            let cut = move |(mut fork, cut)| cutter.cut(&mut fork, cut, &mut ()).map(drop);
            scope.spawn(move || waiting.into_iter().try_for_each(cut))
        }));
        drop(waiting);
        let marks = mark(context, (cuts, ledger), forks);
        for cutter in cutters {
            cutter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        marks
    })
}

fn mark<'c>(
    context: Context,
    (cuts, ledger): (&'c [Cut], &Ledger),
    forks: Sender<(Session, &'c Cut)>,
) -> Result<BTreeMap<u64, MarkedCount>, StepError> {
    let Context { subject, observer, .. } = context;
    let stops = BTreeSet::from_iter(cuts.iter().flat_map(|cut| {
        [cut.first_count(), cut.region.start, cut.region.start + cut.region.length]
    }));
    let (total, done) = (stops.len() as u64, AtomicU64::new(0));
    let mark_group = |group: Vec<u64>| -> Result<Vec<_>, Error> {
        let mut marking = Marking::open(&subject.recording, subject.index(), ledger, group[0])?;
        let mut marks = Vec::new();
        for count in group {
            let session = marking.run_to(count)?;
            for cut in cuts.iter().filter(|cut| cut.first_count() == count) {
                if forks.send((session.fork()?, cut)).is_err() {
                    // Every cutter has failed, and the caller reports why.
                    return Ok(marks);
                }
            }
            marks.push((count, marking.mark()?));
            observer.progress(Step::Slice, done.fetch_add(1, Ordering::Relaxed) + 1, total);
        }
        Ok(marks)
    };
    let groups = ledger.group(stops).into_par_iter().with_max_len(1);
    let marks: Result<Vec<_>, _> = context.pool()?.install(|| groups.map(mark_group).collect());
    Ok(marks?.into_iter().flatten().collect())
}

/// Checks every byte of a pinball.
pub fn verify(dir: &Path) -> Result<(), StepError> {
    let problem = pinball_format::verify(dir)?.problems.into_iter().next();
    problem.map_or(Ok(()), |problem| Err(problem.into()))
}

pub fn verify_regions(context: Context) -> Result<(), StepError> {
    let replayed = context.for_each_region(Step::VerifyRegions, |region, subject| {
        verify(&context.directory.path(&region.path))?;
        Ok(replay_all(&subject.recording, 1, &mut |_, _| Ok(()))?)
    });
    replayed.map(drop)
}
