//! Buffers the event streams, writes them in frames of whole events, and keeps their summary.

use std::collections::BTreeMap;

use super::sink::{Growing, Sink};
use crate::event::{Ending, Event, Kind, Topic};
use crate::index::{Label, Place};
use crate::limits::{MAX_EVENT_BYTES, MAX_FRAME_BYTES, MAX_PROCESSES};
use crate::manifest::{Cause, Stop};
use crate::name::FileName;
use crate::summary::{KILLED, Notes, StreamSummary, Summary};
use crate::wire;

/// A frame is cut once it has this much, which leaves room for the event that crosses the line.
const FRAME_BYTES: usize = MAX_FRAME_BYTES - MAX_EVENT_BYTES;
/// Events that come in such a batch make a frame of their own, which saves copying them.
const UNBUFFERED_BYTES: usize = FRAME_BYTES / 4;
/// All streams are flushed once they hold this much between them.
const MAX_PENDING_BYTES: usize = 16 << 20;

struct OpenStream {
    file: Growing,
    pending: Vec<u8>,
    /// Where the stream stood before those events.
    start: Option<Place>,
    summary: StreamSummary,
}

#[derive(Default)]
pub struct StreamsWriter {
    pub notes: Notes,
    open: BTreeMap<u32, Box<OpenStream>>,
    closed: BTreeMap<u32, StreamSummary>,
    pending_bytes: usize,
    /// The lowest stream on disk, and its process's count at its last event there.
    reached: Option<(u32, u64)>,
}

impl StreamsWriter {
    pub fn reached(&self) -> u64 {
        self.reached.map_or(0, |(_, count)| count)
    }

    pub fn has_stream(&self, stream: u32) -> bool {
        self.open.contains_key(&stream) || self.closed.contains_key(&stream)
    }

    pub fn append(&mut self, sink: &mut Sink, stream: u32, mut encoded: &[u8]) -> Result<(), Stop> {
        while !encoded.is_empty() {
            self.open_stream(stream)?;
            let open = self.open.get_mut(&stream).expect("it was just opened");
            let taken;
            (taken, encoded) = encoded.split_at(open.take_events(encoded, &mut self.notes)?);
            if open.pending.is_empty() && taken.len() >= UNBUFFERED_BYTES {
                self.write_frame(sink, stream, Some(taken))?;
                continue;
            }
            open.pending.extend_from_slice(taken);
            self.pending_bytes += taken.len();
            if open.pending.len() >= FRAME_BYTES || open.summary.is_at_checkpoint() {
                self.write_frame(sink, stream, None)?;
            }
        }
        if self.pending_bytes > MAX_PENDING_BYTES {
            self.flush(sink)?;
        }
        Ok(())
    }

    fn open_stream(&mut self, stream: u32) -> Result<(), Stop> {
        let name = FileName::Events(stream);
        if self.open.contains_key(&stream) {
            return Ok(());
        }
        if self.closed.contains_key(&stream) {
            return Err(Stop::new(Cause::WriteFailed, name, "events came after it was closed"));
        }
        if self.open.len() + self.closed.len() >= MAX_PROCESSES {
            return Err(too_many_processes(name));
        }
        let summary = StreamSummary::new(stream);
        let open = OpenStream {
            file: Growing::new(name),
            pending: Vec::new(),
            start: summary.place(),
            summary,
        };
        self.open.insert(stream, Box::new(open));
        Ok(())
    }

    /// Writes `events`, or else those that are pending.
    fn write_frame(
        &mut self,
        sink: &mut Sink,
        stream: u32,
        events: Option<&[u8]>,
    ) -> Result<(), Stop> {
        let Some(open) = self.open.get_mut(&stream) else { return Ok(()) };
        let events = events.unwrap_or(&open.pending);
        if events.is_empty() {
            return Ok(());
        }
        let (contents, mut encoded) = (std::mem::take(&mut open.summary.contents), Vec::new());
        let label: Label =
            std::mem::replace(&mut open.start, open.summary.place()).zip(Some(contents));
        wire::encode(&label, &mut encoded);
        sink.frame(&mut open.file, &encoded, events)?;
        self.pending_bytes -= open.pending.len();
        open.pending.clear();
        if self.reached.is_none_or(|(lowest, _)| stream <= lowest) {
            self.reached = Some((stream, open.summary.tracker.count_of(stream).unwrap_or(0)));
        }
        Ok(())
    }

    /// Parents go first, so that a child on disk finds its fork there.
    pub fn flush(&mut self, sink: &mut Sink) -> Result<(), Stop> {
        // There may be thousands of streams, so only the busy ones keep their memory.
        self.open.values_mut().for_each(|open| open.pending.shrink_to(4 * open.pending.len()));
        for stream in self.open.keys().copied().collect::<Vec<_>>() {
            self.write_frame(sink, stream, None)?;
        }
        Ok(())
    }

    pub fn close(&mut self, sink: &mut Sink, stream: u32, ending: Ending) -> Result<(), Stop> {
        let Some(open) = self.open.get(&stream) else { return Ok(()) };
        let mut epitaph = Vec::new();
        for kind in open.summary.epitaph(ending) {
            Event { kind, ..Event::BLANK }.encode(&mut epitaph);
        }
        self.append(sink, stream, &epitaph)?;
        self.write_frame(sink, stream, None)?;
        if let Some(open) = self.open.remove(&stream) {
            sink.close(&open.file);
            self.closed.insert(stream, open.summary);
        }
        Ok(())
    }

    /// Closes every stream.
    pub fn finish(&mut self, sink: &mut Sink) -> Result<Summary, Stop> {
        while let Some(&stream) = self.open.keys().next() {
            self.close(sink, stream, KILLED)?;
        }
        Ok(Summary::join(std::mem::take(&mut self.closed).into_values()))
    }
}

pub fn too_many_processes(file: FileName) -> Stop {
    let detail = format!("the pinball reached the format's limit of {MAX_PROCESSES} processes");
    Stop::new(Cause::SizeLimit, file, detail)
}

impl OpenStream {
    /// Follows events until they or the frame's room run out, or up to a checkpoint, which ends a frame.
    /// Returns how many bytes that was.
    fn take_events(&mut self, encoded: &[u8], notes: &mut Notes) -> Result<usize, Stop> {
        let name = FileName::Events(self.summary.owner);
        let refuse = |detail: String| Stop::new(Cause::WriteFailed, name, detail);
        let (mut event, mut taken) = (Event::BLANK, 0);
        while taken < encoded.len() && self.pending.len() + taken < FRAME_BYTES {
            let length = event
                .decode(&encoded[taken..])
                .map_err(|error| refuse(format!("an event is garbled ({error})")))?;
            if length > MAX_EVENT_BYTES {
                return Err(refuse(format!("an event has {length} bytes")));
            }
            // The event is kept all the same: `dump` can then show what went wrong.
            if let Err(disorder) = self.summary.follow(&event) {
                if self.summary.start.is_none() {
                    return Err(refuse(format!("its first event {disorder}")));
                }
                notes.add(Topic::Lost, &format!("an event of {name} {disorder}"));
            }
            if let Kind::Note { topic, text } = event.kind {
                notes.add(topic, text);
            }
            taken += length;
            if self.summary.is_at_checkpoint() {
                break;
            }
        }
        Ok(taken)
    }
}
