//! The step `trace`: a ChampSim trace of each region with its warm-up, and how to simulate them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;

use pinball_format::Tracker;
use pinball_replayer::{Error, Recording, Session};

use super::state::{self, unwritable};
use super::steps::why;
use super::{Run, Step, Why};
use crate::summary::Region;
use crate::trace::{self, Compression, Filter, Format, Sink};

/// ChampSim counts records, and a `rep` instruction has many.
struct Traced {
    file: String,
    weight: f64,
    warmup: u64,
    length: u64,
}

impl Run<'_> {
    pub fn trace(&mut self) -> Result<(), Why> {
        let dir = self.directory.path(state::TRACES);
        fs::create_dir_all(&dir).map_err(|error| unwritable(&dir, error))?;
        let all = self.for_each_region(Step::Trace, |region, it| self.trace_region(region, it))?;
        self.directory.write(state::TRACE_TABLE, |out| {
            writeln!(out, "file,weight,warmup,length")?;
            all.iter().try_for_each(|Traced { file, weight, warmup, length }| {
                writeln!(out, "{file},{weight},{warmup},{length}")
            })
        })?;
        self.directory.write(state::SIMULATE, |out| {
            all.iter().try_for_each(|Traced { file, warmup, length, .. }| {
                let counts =
                    format!("--warmup-instructions {warmup} --simulation-instructions {length}");
                writeln!(out, "champsim {counts} {file}")
            })
        })?;
        let regions = self.directory.state.regions.iter_mut();
        regions.zip(all).for_each(|(region, traced)| region.trace = Some(traced.file));
        Ok(())
    }

    fn trace_region(&self, region: &Region, recording: &Arc<Recording>) -> Result<Traced, Why> {
        let id = region.path.rsplit('/').next().unwrap_or(&region.path);
        let file = format!("{}/{id}{}", state::TRACES, state::TRACE_ENDING);
        let path = self.directory.path(&file);
        let sink = File::create(&path).and_then(|out| Sink::new(out, Compression::of(&path)));
        let mut sink = sink.map_err(|error| unwritable(&path, error))?;
        let process = recording.first_process();
        let thread = busiest_thread(recording, process, region.start).map_err(why)?;
        let filter = Filter { thread, ..Filter::default() };
        let mut session = Session::open(recording, process).map_err(why)?;
        let mut records_until = |count| {
            let written =
                trace::write(&mut session, count, Format::Champsim, &filter, &mut sink, &mut drop);
            match written {
                Ok(written) => Ok(written.records),
                Err(Error::Output(error)) => Err(unwritable(&path, error)),
                Err(error) => Err(why(error)),
            }
        };
        let (warmup, length) = (records_until(Some(region.start))?, records_until(None)?);
        sink.finish().map_err(|error| unwritable(&path, error))?;
        Ok(Traced { file, weight: region.weight, warmup, length })
    }
}

/// The thread of a region that runs the most from the count `start` on.
fn busiest_thread(recording: &Recording, process: u32, start: u64) -> Result<Option<u32>, Error> {
    let (mut events, mut tracker) = (recording.pinball().events(process)?, Tracker::default());
    let mut instructions = BTreeMap::<u32, u64>::new();
    while let Some(event) = events.next_event()? {
        let (task, count) = (tracker.task(), tracker.count());
        if task.process == process {
            let ran = event.ran + u64::from(event.kind.completes_instruction());
            *instructions.entry(task.thread).or_default() +=
                ran.saturating_sub(start.saturating_sub(count));
        }
        tracker.follow(&event);
    }
    Ok(instructions.into_iter().max_by_key(|&(_, ran)| ran).map(|(thread, _)| thread))
}
