//! Writes a [spool](crate::spool), and deletes what has left the window. Nothing waits in memory, so all that has
//! come is there when the recorder is killed.

mod retention;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use self::retention::{Life, Needed};
use super::sink::{Growing, Sink};
use super::store::StoreWriter;
use crate::checkpoint::{self, Part};
use crate::event::{Ending, Event, Kind, ObjectId, Source};
use crate::limits::{MAX_EVENT_BYTES, MAX_FRAME_BYTES};
use crate::manifest::{Cause, Stop};
use crate::name::FileName;
use crate::spool::{Label, Lineage};
use crate::summary::Notes;
use crate::tracker::Tracker;
use crate::wire;

/// The time that a child has to log its start, and a file to be mapped once it has been announced.
const GRACE: Duration = Duration::from_secs(5);

struct Segment {
    file: Growing,
    began: Instant,
    /// The count of its checkpoint.
    count: u64,
    /// Above the sequence numbers of its outputs.
    next_output: u64,
}

struct Stream {
    life: Life,
    segments: BTreeMap<u32, Segment>,
    tracker: Tracker,
    command: Vec<u8>,
    /// The files that it has mapped or inherited. It would not announce them again.
    objects: BTreeSet<ObjectId>,
    has_arrival: bool,
}

struct Object {
    number: u32,
    store: StoreWriter,
    announced_at: Instant,
}

pub struct Spool {
    length: Duration,
    streams: BTreeMap<u32, Stream>,
    objects: HashMap<ObjectId, Object>,
    next_object: u32,
    /// Runs of pages, until the events that load them come. Each has the number of those.
    blobs: HashMap<ObjectId, (Vec<u8>, u32)>,
    /// Files that are no longer needed, with their sizes.
    dropped: Vec<(FileName, u64)>,
    /// No output from this sequence number on has been dropped.
    pub first_output: u64,
}

impl Spool {
    pub fn new(length: Duration) -> Self {
        let (streams, objects, next_object, blobs, dropped, first_output) = Default::default();
        Self { length, streams, objects, next_object, blobs, dropped, first_output }
    }

    pub fn append(
        &mut self,
        sink: &mut Sink,
        stream: u32,
        mut encoded: &[u8],
        notes: &mut Notes,
    ) -> Result<(), Stop> {
        let mut this = self.streams.remove(&stream).unwrap_or_else(Stream::new);
        if this.segments.is_empty() {
            this.life.ended_at = None;
            this.begin_segment(sink, stream)?;
        }
        (this.life.active_at, this.has_arrival) = (Instant::now(), false);
        let (mut event, mut taken) = (Event::BLANK, 0);
        while taken < encoded.len() {
            taken += event.decode(&encoded[taken..]).map_err(|error| {
                Stop::new(
                    Cause::WriteFailed,
                    FileName::Events(stream),
                    format!("an event is garbled ({error})"),
                )
            })?;
            this.tracker.follow(&event);
            if !matches!(event.kind, Kind::Syscall(_) | Kind::Write { .. }) {
                self.follow(sink, (stream, &mut this), &event.kind, notes)?;
            }
            let is_checkpoint = matches!(event.kind, Kind::Checkpoint);
            if is_checkpoint || taken == encoded.len() || taken >= MAX_FRAME_BYTES - MAX_EVENT_BYTES
            {
                this.write(sink, &Label::Events, &encoded[..taken])?;
                (encoded, taken) = (&encoded[taken..], 0);
            }
            if is_checkpoint {
                this.begin_segment(sink, stream)?;
            }
        }
        self.streams.insert(stream, this);
        Ok(())
    }

    fn follow(
        &mut self,
        sink: &mut Sink,
        (stream, this): (u32, &mut Stream),
        kind: &Kind,
        notes: &mut Notes,
    ) -> Result<(), Stop> {
        match *kind {
            Kind::Note { topic, text } => notes.add(topic, text),
            Kind::Exec { command, .. } => this.command = command.into(),
            Kind::Map { source: Some(Source { object, .. }), .. } => {
                this.objects.insert(object);
                // Every later checkpoint maps it again, as it does a file.
                if let Some((bytes, _)) = self.blobs.remove(&object) {
                    self.announce(object).store(sink, Source { object, offset: 0 }, &bytes)?;
                }
            }
            Kind::Load { source, .. } => match self.blobs.remove(&source.object) {
                Some((bytes, loads)) => {
                    this.write(sink, &Label::Blob(source.object), &bytes)?;
                    self.blobs.extend((loads > 1).then_some((source.object, (bytes, loads - 1))));
                }
                None => _ = this.objects.insert(source.object),
            },
            Kind::Output { sequence, .. } => {
                let next = &mut this.last_segment().next_output;
                *next = sequence.saturating_add(1).max(*next);
            }
            Kind::Fork { process } => self.expect_child(process, (stream, this), true),
            Kind::Birth { task, .. } if task.process != this.tracker.task().process => {
                self.expect_child(task.process, (stream, this), false)
            }
            _ => {}
        }
        Ok(())
    }

    fn expect_child(&mut self, process: u32, (stream, parent): (u32, &Stream), is_forked: bool) {
        let child = self.streams.entry(process).or_insert_with(Stream::new);
        let born_in = parent.segments.keys().next_back().map(|&number| (stream, number));
        child.life.lineage =
            Lineage { parent: Some(parent.tracker.task().process), born_in, is_forked };
        child.objects.extend(&parent.objects);
        if child.segments.is_empty() {
            child.life.ended_at = Some(Instant::now() + GRACE);
            child.command.clone_from(&parent.command);
        }
    }

    fn begun(&mut self, stream: u32) -> Option<&mut Stream> {
        self.streams.get_mut(&stream).filter(|it| !it.segments.is_empty())
    }

    /// Notes the call that a stream's process waits in, once.
    pub fn append_arrival(
        &mut self,
        sink: &mut Sink,
        stream: u32,
        encoded: &[u8],
    ) -> Result<(), Stop> {
        let Some(this) = self.begun(stream).filter(|it| !it.has_arrival) else { return Ok(()) };
        this.has_arrival = true;
        this.write(sink, &Label::Arrival, encoded)
    }

    pub fn close(&mut self, sink: &mut Sink, stream: u32, ending: Ending) -> Result<(), Stop> {
        let Some(this) = self.begun(stream) else { return Ok(()) };
        this.life.ended_at = Some(Instant::now());
        this.write(sink, &Label::Closed(ending), &[])
    }

    pub fn append_checkpoint(
        &mut self,
        sink: &mut Sink,
        stream: u32,
        label: &checkpoint::Label,
        body: &[u8],
    ) -> Result<(), Stop> {
        let Some(Stream { life, segments, .. }) = self.begun(stream) else { return Ok(()) };
        let Some((&number, segment)) = segments.iter_mut().rfind(|(_, it)| it.count == label.count)
        else {
            return Ok(());
        };
        if let Part::End { .. } = label.part {
            life.segments.insert(number, Some(segment.began));
        }
        segment.write(sink, &Label::Checkpoint(label.part.clone()), body)
    }

    pub fn describe(
        &mut self,
        sink: &mut Sink,
        id: ObjectId,
        path: &[u8],
        size: u64,
    ) -> Result<(), Stop> {
        self.announce(id).describe(sink, id, path, size)
    }

    fn announce(&mut self, id: ObjectId) -> &mut StoreWriter {
        let object = self.objects.entry(id).or_insert_with(|| {
            self.next_object = self.next_object.wrapping_add(1);
            let (number, store) =
                (self.next_object, StoreWriter::new(FileName::Object(self.next_object)));
            Object { number, store, announced_at: Instant::now() }
        });
        object.announced_at = Instant::now();
        &mut object.store
    }

    pub fn store_of(&self, id: ObjectId) -> Option<&StoreWriter> {
        self.objects.get(&id).map(|it| &it.store)
    }

    pub fn store(&mut self, sink: &mut Sink, at: Source, bytes: &[u8]) -> Result<(), Stop> {
        match self.objects.get_mut(&at.object) {
            Some(object) => return object.store.store(sink, at, bytes),
            None => self.blobs.entry(at.object).or_insert_with(|| (bytes.into(), 0)).1 += 1,
        }
        Ok(())
    }

    /// Forgets what has left the window. Its files stay until [`Self::delete_dropped`].
    pub fn drop_old(&mut self) {
        let now = Instant::now();
        let needed = Needed::of(
            self.streams.iter().map(|(&stream, it)| (stream, &it.life)),
            self.length,
            now,
        );
        self.streams.retain(|&stream, Stream { life, segments, .. }| {
            segments.retain(|&number, segment| {
                if !needed.is_in_span((stream, number)) {
                    self.first_output = self.first_output.max(segment.next_output);
                }
                if !needed.has((stream, number)) {
                    life.segments.remove(&number);
                    self.dropped.push((FileName::Segment(stream, number), segment.file.length));
                }
                needed.has((stream, number))
            });
            !segments.is_empty() || needed.has((stream, 0))
        });
        self.objects.retain(|id, object| {
            let stays = now - object.announced_at < GRACE
                || self.streams.values().any(|it| it.objects.contains(id));
            self.dropped.extend(
                (!stays).then_some((FileName::Object(object.number), object.store.file.length)),
            );
            stays
        });
    }

    /// Does nothing while a reader holds the spool.
    pub fn delete_dropped(&mut self, sink: &mut Sink) {
        let names = Vec::from_iter(self.dropped.iter().map(|&(name, _)| name));
        if !names.is_empty() && sink.disk.delete(&names, false) {
            sink.written -= self.dropped.drain(..).map(|(_, size)| size).sum::<u64>();
        }
    }
}

impl Stream {
    fn new() -> Self {
        let (lineage, active_at) = (Lineage::default(), Instant::now());
        let life = Life { lineage, segments: BTreeMap::new(), active_at, ended_at: None };
        let (segments, tracker, command, objects, has_arrival) = Default::default();
        Self { life, segments, tracker, command, objects, has_arrival }
    }

    fn begin_segment(&mut self, sink: &mut Sink, stream: u32) -> Result<(), Stop> {
        let (number, began) =
            (self.segments.keys().next_back().map_or(0, |last| last + 1), Instant::now());
        let (file, count) = (Growing::new(FileName::Segment(stream, number)), self.tracker.count());
        self.life.segments.insert(number, (number == 0).then_some(began));
        let segment =
            self.segments.entry(number).or_insert(Segment { file, began, count, next_output: 0 });
        segment.write(sink, &Label::Head(self.life.lineage), &self.command)
    }

    fn last_segment(&mut self) -> &mut Segment {
        self.segments.values_mut().next_back().expect("a stream that has begun has a segment")
    }

    fn write(&mut self, sink: &mut Sink, label: &Label, body: &[u8]) -> Result<(), Stop> {
        self.last_segment().write(sink, label, body)
    }
}

impl Segment {
    fn write(&mut self, sink: &mut Sink, label: &Label, body: &[u8]) -> Result<(), Stop> {
        let mut encoded = Vec::new();
        wire::encode(label, &mut encoded);
        sink.frame(&mut self.file, &encoded, body).map(drop)
    }
}
