//! From the regions of a file to the counts of a pinball.

use std::path::Path;
use std::sync::Arc;

use pinball_format::event::Task;
use pinball_replayer::slice::{Cut, SliceError, fit};
use pinball_replayer::{Recording, ThreadClock};

use super::{Counts, Marker, Markers, Region, Regions, markers};

/// What regions are cut from.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub recording: &'a Arc<Recording>,
    pub process: u32,
}

/// A cut to `dir/ID` for each region, by first count. `warmup` replaces any that the file has.
pub fn cuts(
    subject: Subject,
    regions: &Regions,
    warmup: Option<u64>,
    dir: &Path,
) -> Result<Vec<Cut>, SliceError> {
    let found: Vec<_> = match regions {
        Regions::ByCount(regions) => {
            regions.iter().map(|region| subject.by_count(region)).collect::<Result<_, _>>()?
        }
        Regions::ByAddress(regions) => subject.by_address(regions)?,
    };
    let mut cuts = Vec::new();
    for (id, mut region) in found {
        region.warmup = warmup.unwrap_or(region.warmup);
        let region = fit(subject.recording, subject.process, region).map_err(|why| of(id, why))?;
        cuts.push(Cut { dir: dir.join(id.to_string()), region });
    }
    cuts.sort_by_key(Cut::first_count);
    Ok(cuts)
}

fn of(id: u64, why: impl std::fmt::Display) -> SliceError {
    SliceError::Range(format!("region {id}: {why}"))
}

type Found = (u64, pinball_format::Region);

fn found<B>(region: &Region<B>, warmup: u64, start: u64, end: u64) -> Found {
    let (length, weight) = (end.saturating_sub(start), Some(region.weight));
    (region.id, pinball_format::Region { start, warmup, length, weight })
}

impl Subject<'_> {
    /// The thread whose own counts a region has, where they are not the process's.
    fn own_thread<B>(self, region: &Region<B>) -> Option<u32> {
        let listed = self.recording.pinball().manifest().process(self.process);
        region.thread.filter(|&thread| thread != 0 || listed.is_some_and(|it| it.threads > 1))
    }

    fn by_count(self, region: &Region<Counts>) -> Result<Found, SliceError> {
        let (start, end) = (region.bounds.start, region.bounds.start + region.bounds.length);
        let Some(thread) = self.own_thread(region) else { return Ok(found(region, 0, start, end)) };
        let mut clock = ThreadClock::new(self.recording, Task { process: self.process, thread })?;
        let after_first = clock.count_at(start + 1)?.ok_or_else(|| {
            let why = format!("thread {thread} never passes count {start}");
            of(region.id, format!("{why}; give the file's own pinball, or write global"))
        })?;
        let end = clock.count_at(end)?.unwrap_or(clock.latest());
        Ok(found(region, 0, after_first - 1, end))
    }

    fn by_address(self, regions: &[Region<Markers>]) -> Result<Vec<Found>, SliceError> {
        if let Some(region) = regions.iter().find(|region| self.own_thread(region).is_some()) {
            return Err(of(region.id, "addresses are counted over all threads; write global"));
        }
        let all = Vec::from_iter(regions.iter().flat_map(|Region { bounds, .. }| {
            [
                &bounds.warmup.as_ref().unwrap_or(&bounds.span).start,
                &bounds.span.start,
                &bounds.span.end,
            ]
        }));
        let counts = markers::resolve(self.recording, self.process, &all)?;
        let each = |(region, &[first, start, end]): (&Region<Markers>, &[Option<u64>; 3])| {
            let span = &region.bounds.span;
            let start = start.ok_or_else(|| of(region.id, never_reached(&span.start)))?;
            let warmup = region.bounds.warmup.as_ref().map_or(0, |warmup| warmup.length);
            let warmup = first.map_or(warmup, |first| start.saturating_sub(first));
            match end {
                Some(end) if end <= start => {
                    Err(of(region.id, "it ends before it starts here; give the file's own pinball"))
                }
                _ => Ok(found(
                    region,
                    warmup,
                    start,
                    end.unwrap_or(start.saturating_add(span.length)),
                )),
            }
        };
        regions.iter().zip(counts.as_chunks().0).map(each).collect()
    }
}

fn never_reached(Marker { image, offset, count, .. }: &Marker) -> String {
    format!(
        "{image}+{offset:#x} does not run {count} times; give a pinball of the program and input \
         that the file was made from"
    )
}
