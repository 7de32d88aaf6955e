//! The step `trace`: a trace of each region with its warm-up, and the script that simulates them.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use pinball_files::{OutputError, OutputFile, create_private_dir};
use pinball_format::Tracker;
use pinball_replayer::Error;

use super::context::Context;
use super::error::StepError;
use super::step::{self, Step};
use crate::subject::Subject;
use crate::summary::Region;
use crate::trace::{self, Filter, Format};

/// A row of `traces.csv`. The lengths count records, and a `rep` instruction has many.
struct Traced {
    file: String,
    weight: f64,
    warmup: u64,
    length: u64,
}

/// Returns the path of each region's trace.
pub fn trace(context: Context) -> Result<Vec<String>, StepError> {
    let directory = context.directory;
    create_private_dir(&directory.path(step::TRACES))?;
    let all =
        context.for_each_region(Step::Trace, |region, it| trace_region(context, region, it))?;
    directory.write(step::TRACE_TABLE, |out| {
        writeln!(out, "file,weight,warmup,length")?;
        all.iter().try_for_each(|Traced { file, weight, warmup, length }| {
            writeln!(out, "{file},{weight},{warmup},{length}")
        })
    })?;
    directory.write(step::SIMULATE, |out| out.write_all(include_bytes!("simulate.sh")))?;
    let script = directory.path(step::SIMULATE);
    fs::set_permissions(&script, Permissions::from_mode(0o700))
        .map_err(|cause| OutputError::unwritable(&script, cause))?;
    Ok(all.into_iter().map(|traced| traced.file).collect())
}

fn trace_region(context: Context, region: &Region, subject: &Subject) -> Result<Traced, StepError> {
    let file = format!("{}/{}.champsim.xz", step::TRACES, region.id());
    let mut out = OutputFile::create(&context.directory.path(&file))?;
    let filter = Filter { thread: busiest_thread(subject, region.start)?, ..Filter::default() };
    let mut session = subject.open()?;
    let mut records_until = |count| match trace::write(
        &mut session,
        count,
        Format::Champsim,
        &filter,
        &mut out,
        &mut drop,
    ) {
        Err(Error::Output(cause)) => Err(StepError::from(out.error(cause))),
        other => Ok(other?.records),
    };
    let (warmup, length) = (records_until(Some(region.start))?, records_until(None)?);
    out.commit()?;
    Ok(Traced { file, weight: region.weight, warmup, length })
}

/// The thread of a region that runs the most from the count `start` on.
fn busiest_thread(subject: &Subject, start: u64) -> Result<Option<u32>, Error> {
    let process = subject.index();
    let (mut events, mut tracker) =
        (subject.recording.pinball().events(process)?, Tracker::default());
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
