//! From the regions of a file to the counts of a pinball.

use std::path::Path;

use pinball_replayer::Error;
use pinball_replayer::slice::{Cut, SliceError, fit};

use super::markers;
use super::region::{Counts, Marker, Markers, Region, Regions};
use crate::subject::Subject;

/// Why a file's regions cannot be cut from a pinball.
#[derive(Debug, thiserror::Error)]
pub enum CutsError {
    #[error(transparent)]
    Replay(#[from] Error),
    #[error("region {0}: {1}")]
    Region(u64, Misfit),
}

/// How a region does not fit the pinball.
#[derive(Debug, thiserror::Error)]
pub enum Misfit {
    #[error(
        "thread {thread} never passes count {start}; give the file's own pinball, or write global"
    )]
    ThreadEnds { thread: u32, start: u64 },
    #[error("addresses are counted over all threads; write global")]
    AddressOfThread,
    #[error(
        "{}+{:#x} does not run {} times; give a pinball of the program and input that the file \
         was made from",
        .0.image, .0.offset, .0.count
    )]
    NeverReached(Marker),
    #[error("it ends before it starts here; give the file's own pinball")]
    Backwards,
    #[error(transparent)]
    Range(Box<SliceError>),
}

/// A cut to `dir/ID` for each region, by first count. `warmup` replaces any that the file has.
pub fn cuts(
    subject: &Subject,
    regions: &Regions,
    warmup: Option<u64>,
    dir: &Path,
) -> Result<Vec<Cut>, CutsError> {
    let located: Vec<_> = match regions {
        Regions::ByCount(regions) => {
            regions.iter().map(|region| by_count(subject, region)).collect::<Result<_, _>>()?
        }
        Regions::ByAddress(regions) => by_address(subject, regions)?,
    };
    let mut cuts = Vec::new();
    for (id, mut region) in located {
        region.warmup = warmup.unwrap_or(region.warmup);
        let region = fit(&subject.recording, subject.index(), region)
            .map_err(|error| CutsError::Region(id, Misfit::Range(error.into())))?;
        cuts.push(Cut { dir: dir.join(id.to_string()), region });
    }
    cuts.sort_by_key(Cut::first_count);
    Ok(cuts)
}

/// A region's id, and its counts in the process.
type Located = (u64, pinball_format::Region);

fn located<B>(region: &Region<B>, warmup: u64, start: u64, end: u64) -> Located {
    let (length, weight) = (end.saturating_sub(start), Some(region.weight));
    (region.id, pinball_format::Region { start, warmup, length, weight })
}

/// The thread whose own instructions a region counts, unless those are the process's.
fn own_thread<B>(subject: &Subject, region: &Region<B>) -> Option<u32> {
    region.thread.filter(|&thread| thread != 0 || subject.process.threads > 1)
}

fn by_count(subject: &Subject, region: &Region<Counts>) -> Result<Located, CutsError> {
    let (start, end) = (region.bounds.start, region.bounds.start + region.bounds.length);
    let Some(thread) = own_thread(subject, region) else {
        return Ok(located(region, 0, start, end));
    };
    let mut clock = subject.clock(thread)?;
    let ends_early = CutsError::Region(region.id, Misfit::ThreadEnds { thread, start });
    let after_first = clock.count_at(start + 1)?.ok_or(ends_early)?;
    let end = clock.count_at(end)?.unwrap_or(clock.latest());
    Ok(located(region, 0, after_first - 1, end))
}

fn by_address(subject: &Subject, regions: &[Region<Markers>]) -> Result<Vec<Located>, CutsError> {
    if let Some(region) = regions.iter().find(|region| own_thread(subject, region).is_some()) {
        return Err(CutsError::Region(region.id, Misfit::AddressOfThread));
    }
    let all = Vec::from_iter(regions.iter().flat_map(|Region { bounds, .. }| {
        let Markers { span, warmup, .. } = bounds;
        [&warmup.as_ref().unwrap_or(span).start, &span.start, &span.end]
    }));
    let counts = markers::resolve(&subject.recording, subject.index(), &all)?;
    let each = |(region, &[first, start, end]): (&Region<Markers>, &[Option<u64>; 3])| {
        let (span, misfit) = (&region.bounds.span, |misfit| CutsError::Region(region.id, misfit));
        let start = start.ok_or_else(|| misfit(Misfit::NeverReached(span.start.clone())))?;
        let warmup = region.bounds.warmup.as_ref().map_or(0, |warmup| warmup.length);
        let warmup = first.map_or(warmup, |first| start.saturating_sub(first));
        match end.unwrap_or(start.saturating_add(span.length)) {
            end if end <= start => Err(misfit(Misfit::Backwards)),
            end => Ok(located(region, warmup, start, end)),
        }
    };
    regions.iter().zip(counts.as_chunks().0).map(each).collect()
}
