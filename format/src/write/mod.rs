//! Writing a pinball, so that every prefix of it is usable and every way to fail is named.

mod checkpoints;
mod destination;
mod disk;
mod error;
mod finish;
mod scratch;
mod sink;
mod store;
mod streams;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};

use self::checkpoints::CheckpointsWriter;
pub use self::destination::{Destination, enclosing_pinball};
use self::disk::{Directory, Disk};
pub use self::error::WriteError;
pub use self::scratch::{Scratch, parent_of};
use self::sink::{Growing, Sink};
use self::store::StoreWriter;
use self::streams::StreamsWriter;
use crate::checkpoint::Label;
use crate::compression::{Compression, Packer};
use crate::event::{Ending, Event, ObjectId, Source, Topic};
use crate::frame::Preamble;
use crate::manifest::{ARCHITECTURE, Cutoff, FORMAT_VERSION, Header, Manifest, Stop};
use crate::name::FileName;
use crate::summary::KILLED;

/// What a manifest needs, beyond the first one, to say why the writer stopped.
const ROOM_FOR_STOP: usize = 1024;

/// How to write a pinball.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteOptions {
    /// How to compress it.
    pub compression: Compression,
    /// Stop before its files pass this many bytes.
    pub max_size: Option<u64>,
    /// Replace a pinball that is in the way, once the new one is finished.
    pub force: bool,
    /// Let the pinball appear only when it is finished. Otherwise it grows in place, so that a
    /// recording that is killed leaves its log where the user looks for it.
    pub atomic: bool,
}

impl WriteOptions {
    /// For a pinball that is made from other files, and can be made again.
    pub fn derived(force: bool) -> Self {
        Self { force, atomic: true, ..Self::default() }
    }
}

/// Where a writer's files are, and where they will be.
struct Location {
    destination: Destination,
    /// The directory that they are written in, unless that is the destination itself.
    scratch: Option<Scratch>,
    dir: PathBuf,
}

impl Location {
    fn prepare(dir: &Path, options: WriteOptions) -> Result<Self, WriteError> {
        let mut destination = Destination::reserve(dir, options.force)?;
        if destination.holds_pinball() || options.atomic && !destination.is_empty_directory() {
            let scratch = destination.scratch()?;
            return Ok(Self { destination, dir: scratch.path().into(), scratch: Some(scratch) });
        }
        destination.create_in_place()?;
        Ok(Self { destination, scratch: None, dir: dir.into() })
    }
}

/// Writes one pinball. After a failure, every call returns the same error and writes nothing, but
/// [`Writer::finish`] still says in the manifest what happened.
///
/// The caller ignores `SIGXFSZ`, or the file size limit kills it before it sees the error.
pub struct Writer {
    location: Location,
    options: WriteOptions,
    manifest: Manifest,
    sink: Sink,
    store: StoreWriter,
    streams: StreamsWriter,
    checkpoints: CheckpointsWriter,
    /// The bytes held for the final manifest.
    reserved: u64,
    encoded: Vec<u8>,
}

impl Writer {
    /// Makes `dir`, private to its owner, with a manifest that says "incomplete".
    pub fn create(dir: &Path, header: Header, options: WriteOptions) -> Result<Self, WriteError> {
        Self::create_on(dir, header, options, |directory| Box::new(directory))
    }

    fn create_on(
        dir: &Path,
        header: Header,
        options: WriteOptions,
        disk: impl FnOnce(Directory) -> Box<dyn Disk>,
    ) -> Result<Self, WriteError> {
        let location = Location::prepare(dir, options)?;
        let written = location.dir.clone();
        Directory::open(&written)
            .and_then(|directory| Self::begin(location, header, options, disk(directory)))
            .map_err(|error| {
                // The first error is the one to report.
                let _ = destination::remove(&written);
                WriteError::create(dir, error)
            })
    }

    fn begin(
        location: Location,
        header: Header,
        options: WriteOptions,
        disk: Box<dyn Disk>,
    ) -> io::Result<Self> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(io::Error::other)?;
        let id = format!("{:032x}", u128::from_le_bytes(random));
        let mut sink = Sink::new(disk, id.clone(), Packer::new(options.compression)?);
        let preamble = Preamble::new(&id, FileName::Pages);
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            architecture: ARCHITECTURE.into(),
            id,
            header,
            ..Default::default()
        };
        let first = manifest.to_bytes();
        let reserve = vec![b' '; first.len() + ROOM_FOR_STOP];
        let mut store = StoreWriter::new();
        sink.append(&mut Growing::new(FileName::Manifest), &first)
            .and_then(|()| sink.append(&mut Growing::new(FileName::NextManifest), &reserve))
            .and_then(|()| sink.append(&mut store.file, &preamble.0))
            .map_err(|stop| io::Error::other(stop.detail))?;
        // Even the smallest limit leaves a pinball that says why it is empty.
        sink.max_size = options.max_size;
        Ok(Self {
            location,
            options,
            manifest,
            sink,
            store,
            streams: StreamsWriter::default(),
            checkpoints: CheckpointsWriter::default(),
            reserved: (first.len() + reserve.len()) as u64,
            encoded: Vec::new(),
        })
    }

    /// Does `step` unless one has failed before, and remembers if it fails.
    fn attempt<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Stop>,
    ) -> Result<T, WriteError> {
        if let Some(stop) = &self.manifest.stopped {
            return Err(self.stopped(stop.clone()));
        }
        step(self).map_err(|stop| {
            let stop = Stop { reached: self.streams.reached(), ..stop };
            self.manifest.stopped = Some(stop.clone());
            self.stopped(stop)
        })
    }

    fn stopped(&self, stop: Stop) -> WriteError {
        match self.options.atomic && self.options.max_size.is_none() {
            true => WriteError::Discarded { dir: self.location.destination.path().into(), stop },
            false => WriteError::Stopped(stop),
        }
    }

    /// Appends whole, wire-encoded events to a stream.
    pub fn append_events(&mut self, stream: u32, encoded: &[u8]) -> Result<(), WriteError> {
        self.attempt(|this| this.streams.append(&mut this.sink, stream, encoded))
    }

    /// Appends one event to a stream.
    pub fn append(&mut self, stream: u32, event: &Event) -> Result<(), WriteError> {
        self.encoded.clear();
        event.encode(&mut self.encoded);
        self.attempt(|this| this.streams.append(&mut this.sink, stream, &this.encoded))
    }

    /// The stream's process is gone. If it has logged no end, SIGKILL was its end.
    pub fn close_stream(&mut self, stream: u32) -> Result<(), WriteError> {
        self.attempt(|this| this.streams.close(&mut this.sink, stream, KILLED))
    }

    /// Ends a stream at its last event. If its process has logged no end, it goes on unrecorded.
    pub fn cut_stream(&mut self, stream: u32) -> Result<(), WriteError> {
        self.attempt(|this| this.streams.close(&mut this.sink, stream, Ending::Unrecorded))
    }

    /// Appends a part of a stream's checkpoint. Returns false if no more are stored, which is no error.
    pub fn append_checkpoint(&mut self, stream: u32, label: &Label, body: &[u8]) -> bool {
        self.manifest.stopped.is_none()
            && self.checkpoints.append(&mut self.sink, stream, label, body)
    }

    /// Says that an object is a file. A repeat is ignored.
    pub fn describe_object(
        &mut self,
        id: ObjectId,
        path: &[u8],
        size: u64,
    ) -> Result<(), WriteError> {
        self.attempt(|this| this.store.describe(&mut this.sink, id, path, size))
    }

    /// Whether a piece that starts at `offset` is stored.
    pub fn has_piece(&self, id: ObjectId, offset: u64) -> bool {
        self.store.has_piece(id, offset)
    }

    /// Stores up to 1 MiB of an object, at once. Pieces never overlap; a repeat is ignored.
    pub fn store_piece(
        &mut self,
        id: ObjectId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), WriteError> {
        self.attempt(|this| this.store.store(&mut this.sink, Source { object: id, offset }, bytes))
    }

    /// Writes all events so far to their files.
    pub fn flush(&mut self) -> Result<(), WriteError> {
        self.attempt(|this| this.streams.flush(&mut this.sink))
    }

    /// The size of the files so far, without the checkpoints.
    pub fn bytes_written(&self) -> u64 {
        self.sink.written - self.checkpoints.bytes
    }

    /// The first process's count at its last event on disk.
    pub fn reached(&self) -> u64 {
        self.streams.reached()
    }

    /// The bytes that are free on the pinball's disk, if it will say.
    pub fn free_space(&self) -> Option<u64> {
        self.sink.disk.free_space().ok()
    }

    /// Adds a note that is in no stream. [`Topic::Lost`] makes the pinball incomplete.
    pub fn note(&mut self, topic: Topic, text: &str) {
        self.streams.notes.add(topic, text);
    }

    /// Replaces the header's region, for a recording whose extent is known only at its end.
    pub fn set_region(&mut self, region: crate::manifest::Region) {
        self.manifest.header.region = Some(region);
    }

    /// Says why the recording ends while processes are alive.
    pub fn set_cutoff(&mut self, cutoff: Cutoff) {
        self.manifest.cutoff = Some(cutoff);
    }

    /// Adds CPU features that a replay needs to the header.
    pub fn add_features<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        self.manifest.header.cpu.features.extend(names.map(String::from));
    }

    /// Removes all that was written. A pinball that it was to replace stays.
    pub fn abandon(self) {
        // The caller is already reporting why; what stays behind says "incomplete".
        let _ = destination::remove(&self.location.dir);
    }
}
