//! Makes the streams and the page store of a pinball from a [spool](crate::spool).
//!
//! A process whose birth has been dropped becomes a *root*, and starts from its oldest checkpoint. A
//! forked child that has none gets a *prologue*: its ancestors' events up to the fork.

use std::collections::{BTreeSet, HashSet};

use rangemap::RangeSet;

use super::contents::Contents;
use super::sink::Sink;
use crate::checkpoint::{self, Part};
use crate::event::{Ending, Event, Kind, ObjectId, Source, Span, Topic};
use crate::limits::MAX_PIECE_BYTES;
use crate::manifest::{Cause, Stop};
use crate::name::FileName;
use crate::problem::Problem;
use crate::read::spool::{Segment, SpoolReader};
use crate::spool::Label;
use crate::tracker::Tracker;

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self { cause: Cause::WriteFailed, file: problem.file, detail: problem.message, reached: 0 }
    }
}

/// Streams that the spool has not closed end as `open_ending` says, or else stay open.
pub fn assemble(
    spool: &SpoolReader,
    sink: &mut Sink,
    out: &mut Contents,
    open_ending: Option<Ending>,
) -> Result<(), Stop> {
    let mut assembly = Assembly { spool, sink, out, born: BTreeSet::new(), used: HashSet::new() };
    for last in spool.last_segments() {
        assembly.copy_stream(&spool.run_up_to(last, false), open_ending)?;
    }
    assembly.copy_objects()?;
    let notes = &mut assembly.out.streams.notes;
    spool.manifest.notes.iter().for_each(|note| notes.add_unless_known(note));
    Ok(())
}

/// Takes a run of whole events.
type Emit<'e, 'a> = &'e mut dyn FnMut(&mut Assembly<'a>, &[u8]) -> Result<(), Stop>;

struct Assembly<'a> {
    spool: &'a SpoolReader<'a>,
    sink: &'a mut Sink,
    out: &'a mut Contents,
    /// The processes whose births have been copied.
    born: BTreeSet<u32>,
    /// The objects that copied events name.
    used: HashSet<ObjectId>,
}

fn encode(kind: Kind) -> Vec<u8> {
    let mut bytes = Vec::new();
    Event { kind, ..Event::BLANK }.encode(&mut bytes);
    bytes
}

/// Shows each event with its bytes.
fn for_each(
    mut events: &[u8],
    mut visit: impl FnMut(&Event, &[u8]) -> Result<(), Stop>,
) -> Result<(), Stop> {
    let mut event = Event::BLANK;
    while !events.is_empty() {
        let length = event.decode(events).map_err(|error| {
            Stop::new(
                Cause::WriteFailed,
                FileName::Manifest,
                format!("an event is garbled ({error})"),
            )
        })?;
        visit(&event, &events[..length])?;
        events = &events[length..];
    }
    Ok(())
}

impl<'a> Assembly<'a> {
    fn copy_stream(&mut self, run: &[Segment], open_ending: Option<Ending>) -> Result<(), Stop> {
        let [first, ..] = run else { return Ok(()) };
        let (stream, is_from_birth) = (first.id.0, first.id.1 == 0);
        let mut origin = Vec::new();
        if !is_from_birth || stream != 0 && !self.born.contains(&stream) {
            origin = encode(Kind::Origin { parent: first.lineage.parent, command: &first.command });
            if is_from_birth && first.lineage.is_forked {
                // A child that was born while its parent's segments were being read has no fork yet.
                let Some(ranges) = self.write_prologue(first)? else { return Ok(()) };
                origin.extend(ranges.into_iter().flat_map(|it| encode(Kind::Inherited(it.into()))));
            }
        }
        let mut tracker = Tracker::default();
        for segment in run {
            self.copy_segment(segment, segment.id == first.id, &mut |this, events| {
                this.append(stream, events, &mut origin, &mut tracker)
            })?;
            let next = run.iter().find(|it| it.id.1 == segment.id.1.wrapping_add(1));
            next.map(|next| self.copy_checkpoint(next, tracker.count())).transpose()?;
        }
        let last = &run[run.len() - 1];
        let ending = match last.frames.iter().rfind(|it| !matches!(it.label, Label::Checkpoint(_)))
        {
            Some(frame) if let Label::Closed(ending) = frame.label => Some(ending),
            Some(frame) if let Label::Arrival = frame.label => {
                self.out.streams.append(self.sink, stream, &last.body(frame)?)?;
                open_ending
            }
            _ => open_ending,
        };
        ending.map_or(Ok(()), |ending| self.out.streams.close(self.sink, stream, ending))
    }

    /// Appends events to a stream. `origin` goes after its first.
    fn append(
        &mut self,
        stream: u32,
        events: &[u8],
        origin: &mut Vec<u8>,
        tracker: &mut Tracker,
    ) -> Result<(), Stop> {
        let mut first_length = None;
        for_each(events, |event, bytes| {
            first_length.get_or_insert(bytes.len());
            tracker.follow(event);
            match event.kind {
                Kind::Fork { process } => _ = self.born.insert(process),
                Kind::Birth { task, .. } => _ = self.born.insert(task.process),
                ref other => self.note_use(other),
            }
            Ok(())
        })?;
        let (first, rest) = events.split_at(first_length.unwrap_or(0));
        [first, &std::mem::take(origin), rest]
            .into_iter()
            .try_for_each(|part| self.out.streams.append(self.sink, stream, part))
    }

    fn note_use(&mut self, kind: &Kind) {
        if let Kind::Map { source: Some(source), .. } | Kind::Load { source, .. } = kind {
            self.used.insert(source.object);
        }
    }

    fn store(&mut self, object: ObjectId, offset: u64, bytes: &[u8]) -> Result<(), Stop> {
        self.out.store.store(self.sink, Source { object, offset }, bytes)
    }

    /// The first segment of a run begins with its checkpoint, if it has one.
    fn copy_segment(
        &mut self,
        segment: &Segment,
        is_first: bool,
        emit: Emit<'_, 'a>,
    ) -> Result<(), Stop> {
        if is_first && segment.id.1 != 0 {
            self.restore(segment, emit)?;
        }
        for frame in &segment.frames {
            match frame.label {
                Label::Events => emit(self, &segment.body(frame)?)?,
                Label::Blob(id) => self.store(id, 0, &segment.body(frame)?)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Turns a checkpoint into a start state. In a spool, each has all of its pages.
    fn restore(&mut self, segment: &Segment, emit: Emit<'_, 'a>) -> Result<(), Stop> {
        for (_, frame) in segment.checkpoint().filter(|(part, _)| **part == Part::Events) {
            emit(self, &segment.body(frame)?)?;
        }
        for (part, frame) in segment.checkpoint() {
            let Part::Pages(runs) = part else { continue };
            let bytes = segment.body(frame)?;
            let mut source = Source { object: ObjectId::of(&bytes), offset: 0 };
            self.store(source.object, 0, &bytes)?;
            for &range in runs {
                emit(self, &encode(Kind::Load { range, source }))?;
                source.offset = source.offset.saturating_add(range.length);
            }
        }
        emit(self, &encode(Kind::Ready))
    }

    /// Keeps a later checkpoint as one.
    fn copy_checkpoint(&mut self, segment: &Segment, count: u64) -> Result<(), Stop> {
        for (part, frame) in segment.checkpoint() {
            let label = checkpoint::Label { count, part: part.clone() };
            self.out.checkpoints.append(self.sink, segment.id.0, &label, &segment.body(frame)?);
        }
        Ok(())
    }

    /// Returns the ranges that the prologue maps; `None` if the spool lacks a part of it.
    fn write_prologue(&mut self, child: &Segment) -> Result<Option<RangeSet<u64>>, Stop> {
        // Each ancestor's segments, with the child at whose fork they end.
        let (mut runs, mut heir) = (Vec::new(), Some((child.id.0, child.lineage)));
        while let Some((process, lineage)) = heir {
            let born_in = lineage.born_in.filter(|&(stream, _)| stream < process);
            let run = born_in.map_or(Vec::new(), |last| self.spool.run_up_to(last, true));
            let Some(first) = run.first() else { return Ok(None) };
            heir =
                (first.id.1 == 0 && first.lineage.is_forked).then_some((first.id.0, first.lineage));
            runs.push((run, process));
        }
        let mut prologue = Prologue::new(child.id.0);
        for (run, process) in runs.into_iter().rev() {
            let mut has_forked = false;
            for segment in &run {
                self.copy_segment(segment, segment.id == run[0].id, &mut |this, events| {
                    for_each(events, |event, bytes| {
                        if !has_forked {
                            has_forked = event.kind == Kind::Fork { process };
                            prologue.add(this, &event.kind, bytes)?;
                        }
                        Ok(())
                    })
                })?;
            }
            if !has_forked {
                return Ok(None);
            }
        }
        prologue.store_piece(self).map(|()| Some(prologue.ranges))
    }

    fn copy_objects(&mut self) -> Result<(), Stop> {
        for pages in self.spool.objects() {
            let Some(id) = pages.any_object().filter(|id| self.used.contains(id)) else { continue };
            if let Some(file) = pages.object(id) {
                self.out.store.describe(self.sink, id, &file.path, file.size)?;
            }
            for (offset, _) in pages.pieces(id) {
                self.store(id, offset, &pages.read_piece(id, offset)?)?;
            }
        }
        if !self.used.iter().all(|&id| self.out.store.contains(id)) {
            self.out.streams.notes.add(Topic::Lost, "a mapped file was not in the window");
        }
        Ok(())
    }
}

/// An object whose pieces are whole events.
struct Prologue {
    at: Source,
    piece: Vec<u8>,
    ranges: RangeSet<u64>,
}

impl Prologue {
    fn new(process: u32) -> Self {
        let at = Source { object: ObjectId::of_prologue(process), offset: 0 };
        Self { at, piece: Vec::new(), ranges: RangeSet::new() }
    }

    fn add(&mut self, assembly: &mut Assembly, kind: &Kind, encoded: &[u8]) -> Result<(), Stop> {
        if self.piece.len() + encoded.len() > MAX_PIECE_BYTES {
            self.store_piece(assembly)?;
        }
        self.piece.extend(encoded);
        assembly.note_use(kind);
        let mapped = match *kind {
            Kind::Map { range, .. } => Some(range),
            Kind::Move { range, to } => Some(Span { start: to, ..range }),
            _ => None,
        };
        self.ranges.extend(mapped.map(Span::range).filter(|it| !it.is_empty()));
        Ok(())
    }

    fn store_piece(&mut self, assembly: &mut Assembly) -> Result<(), Stop> {
        assembly.store(self.at.object, self.at.offset, &self.piece)?;
        self.at.offset += std::mem::take(&mut self.piece).len() as u64;
        Ok(())
    }
}
