//! The step `trace`: traces of each region with its warm-up, and the script that simulates them.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use pinball_files::{OutputError, create_private_dir};

use super::context::Context;
use super::error::StepError;
use super::step::{self, Step};
use super::threads::Turns;
use crate::subject::Subject;
use crate::summary::{Region, Trace};
use crate::trace::{self, Extent, Filter, Format};

/// Returns each region's traces, that of its busiest thread first.
pub fn trace(context: Context, format: Format) -> Result<Vec<Vec<Trace>>, StepError> {
    let directory = context.directory;
    create_private_dir(&directory.path(step::TRACES))?;
    let all = context.for_each_region(Step::Trace, |region, subject| {
        trace_region(context, format, region, subject)
    })?;
    directory.write(step::TRACE_TABLE, |out| {
        writeln!(out, "file,weight,warmup,length,thread")?;
        all.iter().flatten().try_for_each(|Trace { file, weight, warmup, length, thread }| {
            let thread = thread.map_or("all".into(), |thread| thread.to_string());
            writeln!(out, "{file},{weight},{warmup},{length},{thread}")
        })
    })?;
    if format == Format::Champsim {
        directory.write(step::SIMULATE, |out| out.write_all(include_bytes!("simulate.sh")))?;
        let script = directory.path(step::SIMULATE);
        fs::set_permissions(&script, Permissions::from_mode(0o700))
            .map_err(|cause| OutputError::unwritable(&script, cause))?;
    }
    Ok(all)
}

fn trace_region(
    context: Context,
    format: Format,
    region: &Region,
    subject: &Subject,
) -> Result<Vec<Trace>, StepError> {
    let write = |name: String, thread, weight| {
        let file = format!("{}/{name}.{}", step::TRACES, step::trace_ending(format));
        let (filter, path) =
            (Filter { thread, ..Filter::default() }, context.directory.path(&file));
        let extent = Extent { warmup_end: Some(region.start), end: None };
        let written =
            trace::write(&mut subject.open()?, extent, format, &filter, &path, &mut drop)?;
        Ok(Trace {
            file,
            weight,
            warmup: written.warmup,
            length: written.records - written.warmup,
            thread,
        })
    };
    if !format.is_of_one_thread() {
        return Ok(vec![write(region.id().into(), None, region.weight)?]);
    }
    let busy = Turns::of(subject)?.busy_in(&(region.start..region.start + region.length));
    let total: u64 = busy.iter().map(|&(_, ran)| ran).sum();
    let each = |(rank, &(thread, ran)): (usize, &(u32, u64))| {
        let name =
            if rank == 0 { region.id().into() } else { format!("{}.t{thread}", region.id()) };
        write(name, Some(thread), region.weight * (ran as f64 / total as f64))
    };
    busy.iter().enumerate().map(each).collect()
}
