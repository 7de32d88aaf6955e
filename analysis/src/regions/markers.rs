//! Converts between counts and PinPoints' markers, which name a moment as an instruction's Nth run.
//!
//! A marker's instruction is often in the hottest loop, where a breakpoint would cost far more
//! than the replay. So runs are summed from the engine's block counts.

use std::ops::Range;
use std::sync::Arc;

use pinball_format::event;
use pinball_replayer::history::{CHECKPOINT_MEMORY, Checkpoints};
use pinball_replayer::{
    Blocks, Count, Error, Goal, Listener, Observation, Reason, Recording, Session,
};
use rustc_hash::FxHashMap;

use super::region::{Marker, Span, plain_field};
use super::runs::Runs;

/// The image of code that is in no file. Its offsets are addresses.
const ANONYMOUS: &str = "anonymous";
/// Instructions between two checkpoints of a search.
const STRIDE: u64 = 1 << 26;
/// Fewer instructions are not worth a replay of their own, which translates all code anew.
pub(crate) const WORTH_A_REPLAY: u64 = 1_500_000_000;

/// A mapping of an image that is loaded at `base`.
#[derive(Clone)]
struct File {
    image: Arc<str>,
    base: u64,
    addresses: Range<u64>,
}

/// How often a marker's instruction has run in some parts of a replay.
fn runs_of<'a>(marker: &Marker, parts: impl IntoIterator<Item = &'a Runs>) -> u64 {
    let offset = if marker.image == ANONYMOUS { marker.address } else { marker.offset };
    parts.into_iter().map(|runs| runs.at(&marker.image, offset)).fold(0, u64::saturating_add)
}

/// The runs between *stations*: rising counts, each soon after a checkpoint. A search for markers can
/// start at any of them.
#[derive(Default)]
pub struct Ledger(Vec<(u64, Arc<Runs>)>);

impl Ledger {
    /// `runs` are those since the last station.
    pub(crate) fn add(&mut self, station: u64, runs: Runs) {
        self.0.push((station, runs.into()));
    }

    pub(crate) fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn up_to(&self, count: u64) -> &[(u64, Arc<Runs>)] {
        &self.0[..self.0.partition_point(|&(station, _)| station <= count)]
    }

    /// The last station that is not after `count`, or 0.
    fn station_for(&self, count: u64) -> u64 {
        self.up_to(count).last().map_or(0, |&(station, _)| station)
    }

    /// Groups rising counts by the replay that is to mark them.
    pub fn group(&self, counts: impl IntoIterator<Item = u64>) -> Vec<Vec<u64>> {
        let mut groups = Vec::<Vec<u64>>::new();
        for count in counts {
            let station = self.station_for(count);
            let goes_on = |group: &&mut Vec<u64>| {
                station <= group[group.len() - 1]
                    || station - self.station_for(group[0]) < WORTH_A_REPLAY
            };
            match groups.last_mut().filter(goes_on) {
                Some(group) => group.push(count),
                None => groups.push(vec![count]),
            }
        }
        groups
    }
}

/// A replay that counts runs by image.
pub(crate) struct Counter {
    pub session: Session,
    /// The mappings of files, in rising order.
    files: Vec<File>,
}

impl Counter {
    /// Counts a process, or one of its threads, from `count` on. That is reached from a checkpoint.
    pub fn open_at(
        recording: &Arc<Recording>,
        (process, thread): (u32, Option<u32>),
        count: u64,
    ) -> Result<Self, Error> {
        let mut session = Session::open(recording, process)?;
        let (blocks, process) = (Blocks::Counted, Some(process));
        session.observe(Observation { blocks, process, thread, ..Observation::default() })?;
        if Count(count) > session.count() {
            session.seek(Count(count), &mut ())?;
            session.end_slice(&mut ())?;
            session.take_runs()?;
        }
        let mut counter = Self { session, files: Vec::new() };
        counter.list_files()?;
        Ok(counter)
    }

    /// A replay that stands at `count`.
    fn restore(checkpoints: &mut Checkpoints, count: u64) -> Result<Self, Error> {
        let mut counter = Self { session: checkpoints.restore(Count(count))?, files: Vec::new() };
        counter.list_files()?;
        counter.run_to(count).map(|_| counter)
    }

    fn count(&self) -> u64 {
        self.session.count().0
    }

    fn list_files(&mut self) -> Result<(), Error> {
        let mut bases = FxHashMap::default();
        self.files.clear();
        for mapping in self.session.mappings()? {
            let Some(source) = mapping.source.filter(|_| !mapping.name.is_empty()) else {
                continue;
            };
            let path = String::from_utf8_lossy(&mapping.name);
            let image = plain_field(path.rsplit('/').next().unwrap_or(&path)).into();
            let base = *bases.entry(source.object).or_insert(mapping.range.start);
            self.files.push(File { image, base, addresses: mapping.range.range() });
        }
        Ok(())
    }

    fn file_at(&self, address: u64) -> Option<&File> {
        let index = self.files.partition_point(|file| file.addresses.end <= address);
        self.files.get(index).filter(|file| file.addresses.contains(&address))
    }

    fn marker_at(&self, address: u64) -> Marker {
        let (image, base) = self.file_at(address).map_or((ANONYMOUS, 0), |it| (&it.image, it.base));
        Marker { address, image: image.into(), offset: address.wrapping_sub(base), count: 0 }
    }

    /// Adds the runs on the way to `runs`, and returns the marker of the first code among them.
    pub fn run_adding(
        &mut self,
        count: u64,
        runs: &mut Runs,
        listener: &mut dyn Listener,
    ) -> Result<Option<Marker>, Error> {
        let goal = Goal { count: Some((self.session.process(), Count(count))), ..Goal::default() };
        let mut first = None;
        loop {
            let halt = self.session.run(Goal { code: true, ..goal }, listener)?;
            let taken = self.session.take_runs()?;
            first = first.or_else(|| taken.first().map(|(code, _)| self.marker_at(code.start)));
            let file_of = |&(code, _): &(event::Span, u64)| self.file_at(code.start);
            let start_of = |it: &_| file_of(it).map(|file| file.addresses.start);
            for group in taken.chunk_by(|one, next| start_of(one) == start_of(next)) {
                let (image, base) = file_of(&group[0])
                    .map_or_else(|| (ANONYMOUS.into(), 0), |it| (Arc::clone(&it.image), it.base));
                let offsets =
                    |it: Range<u64>| it.start.wrapping_sub(base)..it.end.wrapping_sub(base);
                runs.add(&image, group.iter().map(|(code, n)| (offsets(code.range()), *n)));
            }
            if !matches!(halt.reason, Reason::Code | Reason::Replaced) {
                return Ok(first);
            }
            self.list_files()?;
        }
    }

    /// Replays to `count`, and returns what ran on the way.
    fn run_to(&mut self, count: u64) -> Result<Runs, Error> {
        let mut runs = Runs::default();
        self.run_adding(count, &mut runs, &mut ()).map(|_| runs)
    }
}

/// The count just before `marker`'s instruction has its `left`th run within `counts`.
fn bisect(
    checkpoints: &mut Checkpoints,
    marker: &Marker,
    mut left: u64,
    mut counts: Range<u64>,
) -> Result<u64, Error> {
    while counts.end.saturating_sub(counts.start) > 1 {
        let middle = counts.start.midpoint(counts.end);
        let mut ahead = Counter::restore(checkpoints, counts.start)?;
        match left.checked_sub(runs_of(marker, [&ahead.run_to(middle)?])) {
            Some(rest @ 1..) => {
                checkpoints.add(&mut ahead.session)?;
                (counts.start, left) = (middle, rest);
            }
            _ => counts.end = middle,
        }
    }
    Ok(counts.start)
}

/// The count at each marker; `None` for one that the process never reaches.
pub fn resolve(
    recording: &Arc<Recording>,
    process: u32,
    markers: &[&Marker],
) -> Result<Vec<Option<u64>>, Error> {
    let mut counter = Counter::open_at(recording, (process, None), 0)?;
    let mut left = Vec::from_iter(markers.iter().map(|marker| marker.count));
    let mut found = Vec::from_iter(left.iter().map(|&left| (left == 0).then(|| counter.count())));
    let mut checkpoints = Checkpoints::new(CHECKPOINT_MEMORY);
    while found.contains(&None) && !counter.session.is_over() {
        checkpoints.restart(&mut counter.session)?;
        let start = counter.count();
        let runs = counter.run_to(start.saturating_add(STRIDE))?;
        for ((marker, left), found) in markers.iter().zip(&mut left).zip(&mut found) {
            let before = std::mem::replace(left, left.saturating_sub(runs_of(marker, [&runs])));
            if before != 0 && *left == 0 {
                *found = Some(bisect(&mut checkpoints, marker, before, start..counter.count())?);
            }
        }
    }
    Ok(found)
}

/// A count with its marker.
pub struct MarkedCount {
    count: u64,
    marker: Marker,
    before: Vec<Arc<Runs>>,
}

impl MarkedCount {
    pub fn until(&self, end: &Self) -> Span {
        let before = self.before.iter().map(Arc::as_ref);
        Span {
            start: self.marker.clone(),
            end: end.marker.clone(),
            end_relative_count: end.marker.count.saturating_sub(runs_of(&end.marker, before)),
            length: end.count - self.count,
        }
    }
}

/// A replay that finds the markers of counts, in rising order.
pub struct Marking {
    counter: Counter,
    /// The runs up to the last mark, and since.
    earlier: Vec<Arc<Runs>>,
    runs: Runs,
}

impl Marking {
    /// Stands at the last of the ledger's stations from which `count` can be reached.
    pub fn open(
        recording: &Arc<Recording>,
        process: u32,
        ledger: &Ledger,
        count: u64,
    ) -> Result<Self, Error> {
        let counter = Counter::open_at(recording, (process, None), ledger.station_for(count))?;
        let earlier = ledger.up_to(count).iter().map(|(_, runs)| Arc::clone(runs)).collect();
        Ok(Self { counter, earlier, runs: Runs::default() })
    }

    /// Replays to `count`. The caller may look at the session and fork it.
    pub fn run_to(&mut self, count: u64) -> Result<&mut Session, Error> {
        self.counter.run_adding(count, &mut self.runs, &mut ())?;
        Ok(&mut self.counter.session)
    }

    /// Runs one instruction to see which it is, since a switch or a signal may come before it.
    /// At the end of the process, the marker is one that is never reached.
    pub fn mark(&mut self) -> Result<MarkedCount, Error> {
        self.earlier.push(std::mem::take(&mut self.runs).into());
        let (count, before) = (self.counter.count(), self.earlier.clone());
        let rip = self.counter.session.position().map_or(0, |halt| halt.registers.pc().0);
        let next = self.counter.run_adding(count + 1, &mut self.runs, &mut ())?;
        let next = next.unwrap_or_else(|| self.counter.marker_at(rip));
        let marker = Marker { count: runs_of(&next, before.iter().map(Arc::as_ref)) + 1, ..next };
        Ok(MarkedCount { count, marker, before })
    }
}
