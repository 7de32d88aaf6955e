//! What each step does.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use pinball_replayer::slice::{Cut, Cutter, Options};
use pinball_replayer::{Error, Recording, Session, replay_all};

use super::state::{self, unwritable};
use super::{Run, Source, Step, Subject, Why, in_parallel};
use crate::regions::markers::{Marking, Moment};
use crate::regions::{self, Counts, Markers, Region, Regions, Workload};
use crate::simpoint::{self, Selection, Slices};
use crate::{bb, bbv, summary};

pub fn why(error: impl ToString) -> Why {
    error.to_string()
}

impl Run<'_> {
    pub fn perform(&mut self, step: Step) -> Result<(), Why> {
        match (step, &self.settings.source) {
            (Step::Log, Source::Command(command, cpu)) => {
                self.host.record(command, cpu, &self.whole())
            }
            (Step::Log, Source::Pinball(_)) => Ok(()),
            (Step::Verify, _) => verify(&self.whole()),
            (Step::Profile, _) => self.profile(),
            (Step::Cluster, _) => self.cluster(),
            (Step::Slice, _) => self.slice(),
            (Step::VerifyRegions, _) => self.verify_regions(),
            (Step::Trace, _) => self.trace(),
            (Step::Check, _) => self.check(),
        }
    }

    /// This is also the replay that shows the whole pinball to be exact.
    fn profile(&mut self) -> Result<(), Why> {
        let subject @ Subject { recording, process } = self.subject();
        let path = self.directory.path(state::VECTORS);
        let mut out = BufWriter::new(File::create(&path).map_err(|it| unwritable(&path, it))?);
        let slice_size = self.settings.slice_size;
        let slicing = bbv::Slicing { process: process.index, thread: None, slice_size };
        let progress = |count: u64| {
            let done = count.saturating_sub(process.first_count);
            self.host.progress(Step::Profile, done, subject.instructions());
        };
        let mut slices = Slices::new(self.settings.seed);
        let each = |blocks: &[_]| {
            slices.push(blocks);
            bb::write_slice(&mut out, blocks)
        };
        match bbv::for_each_slice(recording, slicing, each, progress) {
            Ok(_) => {
                self.slices = Some(slices);
                out.flush().map_err(|error| unwritable(&path, error))
            }
            Err(Error::Output(error)) => Err(unwritable(&path, error)),
            Err(error) => Err(why(error)),
        }
    }

    fn cluster(&mut self) -> Result<(), Why> {
        let vectors = self.directory.path(state::VECTORS);
        let read = || Slices::read(&vectors, self.settings.seed).map_err(why);
        let slices = self.slices.take().map_or_else(read, Ok)?;
        let nothing = "the process ran no instruction; choose another with --process";
        let mut selection = simpoint::select(&slices, self.settings.clusters).ok_or(nothing)?;
        selection.keep_coverage(self.settings.coverage);
        self.directory.write(state::SIMPOINTS, |out| selection.write_simpoints(out))?;
        self.directory.write(state::WEIGHTS, |out| selection.write_weights(out))?;
        let (regions, workload) = self.regions_of(&selection);
        let write = |out: &mut _| regions::write_by_count(out, &regions, workload);
        self.directory.write(state::BY_COUNT, write)?;
        self.directory.state.selection = Some(selection);
        Ok(())
    }

    /// The counts at which the slices begin, and then the last count.
    pub fn slice_bounds(&self) -> Vec<u64> {
        let process = &self.subject().process;
        let starts = process.first_count..process.instructions;
        starts.step_by(self.settings.slice_size as usize).chain([process.instructions]).collect()
    }

    fn regions_of(&self, selection: &Selection) -> (Vec<Region<Counts>>, Workload) {
        let (subject, bounds) = (self.subject(), self.slice_bounds());
        let mut lengths = Vec::from_iter(bounds.windows(2).map(|pair| pair[1] - pair[0]));
        let workload = Workload { instructions: subject.instructions(), slices: lengths.len() };
        // The vectors may have been edited since; such a region is refused when it is cut.
        lengths.resize(selection.labels.len(), 0);
        let thread = (subject.process.threads == 1).then_some(0);
        let mut regions = regions::from_selection(selection, &lengths, thread);
        regions.iter_mut().for_each(|region| region.bounds.start += subject.process.first_count);
        (regions, workload)
    }

    fn slice(&mut self) -> Result<(), Why> {
        let selection = self.directory.state.selection.as_ref();
        let (listed, workload) =
            self.regions_of(selection.ok_or("no clusters; remove resume.json")?);
        let (Subject { recording, process }, dir) =
            (self.subject(), self.directory.path(state::REGIONS));
        fs::create_dir_all(&dir).map_err(|error| unwritable(&dir, error))?;
        let subject = regions::Subject { recording, process: process.index };
        let by_count = Regions::ByCount(listed.clone());
        let cuts = regions::cuts(subject, &by_count, Some(self.settings.warmup), &dir);
        let moments = self.cut_and_mark(&cuts.map_err(why)?)?;
        let (mut by_address, mut made) = (Vec::new(), Vec::new());
        for Region { id, thread, slice, weight, bounds: Counts { start, length } } in listed {
            let warmup = self.settings.warmup.min(start - process.first_count);
            let span = |from, to| moments[&from].until(&moments[&to]);
            let bounds = Markers {
                span: span(start, start + length),
                warmup: (warmup > 0).then(|| span(start - warmup, start)),
                multiplier: weight * workload.slices as f64,
            };
            by_address.push(Region { id, thread, slice, weight, bounds });
            let path = format!("{}/{id}", state::REGIONS);
            made.push(summary::Region { path, start, length, warmup, weight, trace: None });
        }
        let write = |out: &mut _| regions::write_by_address(out, &by_address, workload);
        self.directory.write(state::BY_ADDRESS, write)?;
        self.directory.state.regions = made;
        Ok(())
    }

    /// One replay finds the markers of the regions' bounds. It leaves a fork at the start of each,
    /// from which other threads cut.
    fn cut_and_mark(&self, cuts: &[Cut]) -> Result<BTreeMap<u64, Moment>, Why> {
        let (forks, waiting) = crossbeam::channel::bounded::<(Session, &Cut)>(1);
        thread::scope(|scope| {
            let cutters = Vec::from_iter((0..self.settings.jobs.min(cuts.len())).map(|_| {
                let (waiting, mut cutter) = (waiting.clone(), Cutter::new(Options::default()));
                let cut = move |(mut fork, cut)| cutter.cut(&mut fork, cut).map(drop);
                scope.spawn(move || waiting.into_iter().try_for_each(cut))
            }));
            drop(waiting);
            let moments = self.mark(cuts, forks);
            for cutter in cutters {
                cutter.join().unwrap_or_else(|it| std::panic::resume_unwind(it)).map_err(why)?;
            }
            moments
        })
    }

    fn mark<'c>(
        &self,
        cuts: &'c [Cut],
        forks: crossbeam::channel::Sender<(Session, &'c Cut)>,
    ) -> Result<BTreeMap<u64, Moment>, Why> {
        let Subject { recording, process } = self.subject();
        let stops = BTreeSet::from_iter(cuts.iter().flat_map(|cut| {
            [cut.first_count(), cut.region.start, cut.region.start + cut.region.length]
        }));
        let mut marking = Marking::open(recording, process.index).map_err(why)?;
        let mut moments = BTreeMap::new();
        for &count in &stops {
            let session = marking.run_to(count).map_err(why)?;
            for cut in cuts.iter().filter(|cut| cut.first_count() == count) {
                forks.send((session.fork().map_err(why)?, cut)).map_err(why)?;
            }
            moments.insert(count, marking.mark().map_err(why)?);
            self.host.progress(Step::Slice, count, stops.last().copied().unwrap_or(count));
        }
        Ok(moments)
    }

    fn verify_regions(&self) -> Result<(), Why> {
        let replay = |region: &summary::Region, recording: &Arc<Recording>| {
            verify(&self.directory.path(&region.path))?;
            replay_all(recording, &mut |_, _| Ok(())).map(drop).map_err(why)
        };
        self.for_each_region(Step::VerifyRegions, replay).map(drop)
    }

    pub fn for_each_region<T: Send>(
        &self,
        step: Step,
        work: impl Fn(&summary::Region, &Arc<Recording>) -> Result<T, Why> + Sync,
    ) -> Result<Vec<T>, Why> {
        let (regions, done) = (&self.directory.state.regions, AtomicU64::new(0));
        let results = in_parallel(regions, self.settings.jobs, |region| {
            let recording = Recording::open(&self.directory.path(&region.path), false).map_err(why);
            let result = recording.and_then(|recording| work(region, &recording));
            self.host.progress(
                step,
                done.fetch_add(1, Ordering::Relaxed) + 1,
                regions.len() as u64,
            );
            result.map_err(|why| format!("{}: {why}", region.path))
        });
        results.into_iter().collect()
    }
}

fn verify(dir: &std::path::Path) -> Result<(), Why> {
    let report = pinball_format::verify(dir).map_err(why)?;
    report.problems.first().map_or(Ok(()), |problem| Err(why(problem)))
}
