//! Cuts region pinballs out of a replay.
//!
//! A fork of the replay runs through the region and notes the pages that it touches. The replay
//! itself still stands at the region's first count, and gives those pages and the registers. The
//! events in between are copied, digests included, so a region checks itself against its source.

mod events;
mod memory;
mod store;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinball_format::event::{Event, Kind, Start, Topic};
use pinball_format::{Header, Manifest, Process, Region, WriteError, WriteOptions, Writer};
use pinball_guest::Count;

use self::store::{Kept, Tables};

use crate::waiting::Silent;
use crate::{Client, Error, Goal, Halt, Point, Recording, Session};

/// Why a region was not cut.
#[derive(Debug, thiserror::Error)]
pub enum SliceError {
    /// The source does not replay, or has no such point.
    #[error(transparent)]
    Replay(#[from] Error),
    /// The region could not be written.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// No region can cover that range. The text has the cause and the remedy.
    #[error("{0}")]
    Range(String),
}

impl From<pinball_format::Problem> for SliceError {
    fn from(problem: pinball_format::Problem) -> Self {
        Self::Replay(problem.into())
    }
}

/// How regions are written.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The command to name as their maker.
    pub origin: &'static str,
    /// Keep every page and whole files, not only what the region touches.
    pub fat: bool,
    /// As for any pinball.
    pub write: WriteOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self { origin: "slice", fat: false, write: WriteOptions::default() }
    }
}

/// A region to cut, and where to.
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    /// The directory to make.
    pub dir: PathBuf,
    /// The counts, which [`fit`] has checked.
    pub region: Region,
}

impl Cut {
    /// Where the warm-up begins.
    pub fn first_count(&self) -> u64 {
        self.region.start - self.region.warmup
    }
}

fn listed(recording: &Recording, process: u32) -> Result<&Process, Error> {
    recording.pinball().manifest().process(process).ok_or(Error::NoSuchProcess(process))
}

/// Cuts a region's warm-up and length short where the process begins and ends.
pub fn fit(recording: &Recording, process: u32, wanted: Region) -> Result<Region, SliceError> {
    let &Process { first_count, instructions, .. } = listed(recording, process)?;
    let Region { start, warmup, length, weight } = wanted;
    if !(first_count..instructions).contains(&start) {
        return Err(SliceError::Range(format!(
            "no region can start at {start}: process {process} runs from count {first_count} to \
             {instructions}; start between them"
        )));
    } else if length == 0 {
        return Err(SliceError::Range("a region cannot be empty; give a length from 1".into()));
    }
    let (warmup, length) = (warmup.min(start - first_count), length.min(instructions - start));
    Ok(Region { start, warmup, length, weight })
}

/// Cuts one region, which begins `warmup` instructions before `start`.
pub fn slice(
    recording: &Arc<Recording>,
    process: u32,
    (start, length, warmup): (&Point, u64, u64),
    dir: &Path,
    options: Options,
    client: &mut dyn Client,
) -> Result<Manifest, SliceError> {
    let start = match *start {
        Point::Count(count) => count,
        // The last instruction, whether it is the exit or a signal follows it.
        Point::End => listed(recording, process)?.instructions.saturating_sub(1),
        _ => start.seek(&mut Session::open_for(recording, process, client)?, client)?.count.0,
    };
    let region = fit(recording, process, Region { start, warmup, length, weight: None })?;
    let cut = Cut { dir: dir.into(), region };
    Cutter::new(options).cut(&mut Session::open_for(recording, process, client)?, &cut, client)
}

/// The count of `start`, and the length from there to `end`.
pub fn between(
    recording: &Arc<Recording>,
    process: u32,
    start: &Point,
    end: &Point,
    client: &mut dyn Client,
) -> Result<(Point, u64), Error> {
    let mut session = Session::open_for(recording, process, client)?;
    let start = start.seek(&mut session, client)?.count;
    Ok((Point::Count(start.0), end.length_from(&mut session, client)?))
}

/// Cuts any number of regions from one replay, in the order of their first counts.
pub struct Cutter {
    options: Options,
    tables: Tables,
}

impl Cutter {
    /// It serves one pinball.
    pub fn new(options: Options) -> Self {
        Self { options, tables: Tables::default() }
    }

    /// Takes `session` to the first count of `cut`, and leaves it there.
    pub fn cut(
        &mut self,
        session: &mut Session,
        cut: &Cut,
        client: &mut dyn Client,
    ) -> Result<Manifest, SliceError> {
        let header = header(session, cut.region, self.options.origin)?;
        let mut writer = Writer::create(&cut.dir, header, self.options.write)?;
        match self.write(session, cut, &mut writer, client) {
            Ok(()) => Ok(writer.finish(None)?),
            Err(error) => {
                writer.abandon();
                Err(error)
            }
        }
    }

    fn write(
        &mut self,
        session: &mut Session,
        cut: &Cut,
        writer: &mut Writer,
        client: &mut dyn Client,
    ) -> Result<(), SliceError> {
        let recording = Arc::clone(session.recording());
        let first = Point::Count(cut.first_count()).seek(session, client)?;
        let mut ahead = session.fork()?;
        ahead.observe(Default::default())?;
        if !self.options.fat {
            ahead.track_touches()?;
        }
        let last = run_through(&mut ahead, cut.region, client)?;
        let length = last.count.0.saturating_sub(cut.region.start);
        if length == 0 {
            return Err(SliceError::Range(format!(
                "the pinball is good only up to count {}; start before that",
                last.count
            )));
        }
        writer.set_region(Region { length, ..cut.region });
        let (touches, last_stream) = (ahead.touches()?, ahead.stream());
        drop(ahead);

        let mut kept = Kept::new(&recording, &mut self.tables, self.options.fat);
        touches.objects.iter().for_each(|&(object, span)| kept.add(object, span.range()));
        let mut out = Output { writer, process: session.process() };
        write_start(session, &first, &mut out)?;
        memory::write(session, (!self.options.fat).then_some(&touches.pages), &mut kept, &mut out)?;
        out.emit(Kind::Ready)?;
        let bounds = [(session.stream(), &first), (last_stream, &last)];
        events::copy(&recording, bounds, &mut kept, &mut out)?;
        let notes = &recording.pinball().manifest().notes;
        for note in notes.iter().filter(|note| note.topic == Topic::VendorSpecific) {
            writer.note(note.topic, &note.text);
        }
        kept.store(writer)
    }
}

fn header(session: &Session, region: Region, origin: &str) -> Result<Header, Error> {
    let (recording, process) = (session.recording(), session.process());
    let mut header = recording.pinball().header().clone();
    if process != recording.first_process() {
        header.command.clone_from(&listed(recording, process)?.command);
    }
    Ok(Header { region: Some(region), origin: origin.into(), ..header })
}

/// A region that ends with its process takes in how the process ended.
fn run_through(
    session: &mut Session,
    region: Region,
    client: &mut dyn Client,
) -> Result<Halt, Error> {
    let end = region.start + region.length;
    let mut listener = Silent::new(client, session, Some(Count(end)));
    let process = listed(session.recording(), session.process())?;
    if end == process.instructions && process.ending.is_some() {
        session.run(Goal::default(), &mut listener)
    } else {
        session.run_to(Count(end), &mut listener)
    }
}

/// Writes every thread's registers. A task is born with the current one's vector registers, so
/// those are set before each birth; switching to each task instead would change the digest.
fn write_start(session: &mut Session, at: &Halt, out: &mut Output) -> Result<(), SliceError> {
    let mut threads = session.threads()?;
    let tid = threads.iter().find(|thread| thread.task == at.task).map_or(0, |thread| thread.tid);
    let &Halt { task, count: Count(count), chain, components, .. } = at;
    out.emit(Kind::Start(Start { task, tid, count, forked: false, chain, components }))?;
    // A `vfork` child's region leaves out the parent whose memory it runs in.
    let is_in_parent = session.stream() != session.process();
    threads.retain(|thread| thread.task == task || !is_in_parent);
    let others = threads.iter().filter(|thread| thread.task != task);
    for &crate::Thread { task, tid, count: Count(count), registers, .. } in others {
        out.emit(Kind::Vectors(session.vectors(task)?))?;
        out.emit(Kind::Birth { task, tid, count, registers })?;
    }
    for thread in threads.iter().filter(|thread| thread.name[0] != 0) {
        let name = thread.name.split(|&byte| byte == 0).next().unwrap_or_default();
        out.emit(Kind::Name { task: thread.task, name })?;
    }
    out.emit(Kind::Vectors(session.vectors(task)?))?;
    Ok(out.emit(Kind::Registers(at.registers))?)
}

/// The region's one stream.
struct Output<'a> {
    writer: &'a mut Writer,
    process: u32,
}

impl Output<'_> {
    fn emit(&mut self, kind: Kind) -> Result<(), WriteError> {
        self.append(&Event { ran: 0, at_call: false, digest: None, kind })
    }

    fn append(&mut self, event: &Event) -> Result<(), WriteError> {
        self.writer.append(self.process, event)
    }
}
