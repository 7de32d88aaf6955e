//! Writing a pinball, so that every prefix of it is usable and every way to fail is named.

mod assemble;
mod checkpoints;
mod contents;
mod destination;
mod disk;
mod early_sync;
mod error;
mod finish;
mod piece;
mod scratch;
mod sink;
mod spool;
mod store;
mod streams;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::contents::Contents;
pub(crate) use self::destination::is_being_written;
pub use self::destination::{Destination, enclosing_pinball};
use self::disk::{Directory, Disk};
pub use self::error::WriteError;
use self::piece::Packed;
pub use self::piece::{PackedPiece, PieceBuffers, PieceCache, PiecePacker};
pub use self::scratch::{Scratch, parent_of};
use self::sink::{Growing, Sink};
use self::spool::Spool;
use crate::checkpoint::Label;
use crate::compression::{Compression, Packer};
use crate::event::{Ending, Event, ObjectId, Source, Topic};
use crate::frame::Preamble;
use crate::manifest::{
    ARCHITECTURE, Cutoff, FORMAT_VERSION, Header, Manifest, Region, Stop, Window,
};
use crate::name::FileName;
use crate::read::spool::SpoolReader;
use crate::summary::{KILLED, Notes};

/// What a manifest needs, beyond the first one, to say why the writer stopped.
const ROOM_FOR_STOP: usize = 2048;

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
    /// Keep only this much of the end. Each checkpoint must then have all of its pages.
    pub last: Option<Duration>,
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
    /// Shows others that `scratch` is being written.
    _lock: Option<File>,
}

impl Location {
    fn prepare(dir: &Path, options: WriteOptions) -> Result<Self, WriteError> {
        let mut destination = Destination::reserve(dir, options.force)?;
        if destination.holds_pinball() || options.atomic && !destination.is_empty_directory() {
            let scratch = destination.scratch()?;
            let (dir, _lock) = (scratch.path().into(), Some(destination::lock(scratch.path())?));
            return Ok(Self { destination, dir, scratch: Some(scratch), _lock });
        }
        destination.create_in_place()?;
        Ok(Self { destination, scratch: None, dir: dir.into(), _lock: None })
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
    contents: Contents,
    /// For a window, all goes here until the end, with the notes on all of the run.
    spool: Option<(Spool, Notes)>,
    /// The manifest that is on the disk.
    published: Manifest,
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
        let mut sink = Sink::new(disk, id.clone(), Packer::new(options.compression));
        let preamble = Preamble::new(&id, FileName::Pages);
        let window = options.last.map(|it| Window {
            seconds: it.as_secs_f64(),
            first_output: 0,
            is_spooled: true,
        });
        let region = header.region.or(window.map(|_| Region::default()));
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            architecture: ARCHITECTURE.into(),
            id,
            header: Header { region, ..header },
            window,
            ..Default::default()
        };
        let first = manifest.to_bytes();
        let reserve = vec![b' '; first.len() + ROOM_FOR_STOP];
        let mut contents = Contents::new();
        sink.append(&mut Growing::new(FileName::Manifest), &first)
            .and_then(|()| sink.append(&mut Growing::new(FileName::NextManifest), &reserve))
            .and_then(|()| sink.append(&mut contents.store.file, &preamble.0))
            .map_err(|stop| io::Error::other(stop.detail))?;
        // Even the smallest limit leaves a pinball that says why it is empty.
        sink.max_size = options.max_size;
        Ok(Self {
            location,
            options,
            published: manifest.clone(),
            manifest,
            sink,
            contents,
            spool: options.last.map(|length| (Spool::new(length), Notes::default())),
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
            let stop = Stop { reached: self.contents.streams.reached(), ..stop };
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
        self.attempt(|this| match &mut this.spool {
            Some((spool, notes)) => spool.append(&mut this.sink, stream, encoded, notes),
            None => this.contents.streams.append(&mut this.sink, stream, encoded),
        })
    }

    /// Says that a stream waits at this event. A window that is saved before the next ends with it.
    pub fn note_arrival(&mut self, stream: u32, encoded: &[u8]) -> Result<(), WriteError> {
        self.attempt(|this| match &mut this.spool {
            Some((spool, _)) => spool.append_arrival(&mut this.sink, stream, encoded),
            None => Ok(()),
        })
    }

    /// Appends one event to a stream.
    pub fn append(&mut self, stream: u32, event: &Event) -> Result<(), WriteError> {
        let mut encoded = std::mem::take(&mut self.encoded);
        encoded.clear();
        event.encode(&mut encoded);
        let appended = self.append_events(stream, &encoded);
        self.encoded = encoded;
        appended
    }

    /// The stream's process is gone. If it has logged no end, SIGKILL was its end.
    pub fn close_stream(&mut self, stream: u32) -> Result<(), WriteError> {
        self.end_stream(stream, KILLED)
    }

    /// Ends a stream at its last event. If its process has logged no end, it goes on unrecorded.
    pub fn cut_stream(&mut self, stream: u32) -> Result<(), WriteError> {
        self.end_stream(stream, Ending::Unrecorded)
    }

    fn end_stream(&mut self, stream: u32, ending: Ending) -> Result<(), WriteError> {
        self.attempt(|this| match &mut this.spool {
            Some((spool, _)) => spool.close(&mut this.sink, stream, ending),
            None => this.contents.streams.close(&mut this.sink, stream, ending),
        })
    }

    /// Appends a part of a stream's checkpoint. Returns false if no more are stored, which is no error.
    pub fn append_checkpoint(&mut self, stream: u32, label: &Label, body: &[u8]) -> bool {
        let appended = self.attempt(|this| match &mut this.spool {
            Some((spool, _)) => {
                spool.append_checkpoint(&mut this.sink, stream, label, body).map(|()| true)
            }
            None => Ok(this.contents.checkpoints.append(&mut this.sink, stream, label, body)),
        });
        appended == Ok(true)
    }

    /// Says that an object is a file. A repeat is ignored.
    pub fn describe_object(
        &mut self,
        id: ObjectId,
        path: &[u8],
        size: u64,
    ) -> Result<(), WriteError> {
        self.attempt(|this| match &mut this.spool {
            Some((spool, _)) => spool.describe(&mut this.sink, id, path, size),
            None => this.contents.store.describe(&mut this.sink, id, path, size),
        })
    }

    /// Whether an object that was described has left the window since.
    pub fn has_dropped(&self, id: ObjectId) -> bool {
        self.spool.as_ref().is_some_and(|(spool, _)| spool.store_of(id).is_none())
    }

    /// Whether a piece that starts at `offset` is stored.
    pub fn has_piece(&self, id: ObjectId, offset: u64) -> bool {
        match &self.spool {
            Some((spool, _)) => spool.store_of(id).is_some_and(|it| it.has_piece(id, offset)),
            None => self.contents.store.has_piece(id, offset),
        }
    }

    /// Stores up to 1 MiB of an object, at once. Pieces never overlap; a repeat is ignored.
    pub fn store_piece(
        &mut self,
        id: ObjectId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), WriteError> {
        self.store(Source { object: id, offset }, bytes, None)
    }

    /// The same for a piece that a [`PiecePacker`] has made.
    pub fn store_packed(&mut self, piece: &PackedPiece) -> Result<(), WriteError> {
        self.store(piece.at, &piece.buffers.raw, piece.packed().as_ref())
    }

    /// How a [`PiecePacker`] is to compress. A window does that in its own way.
    pub fn piece_compression(&self) -> Compression {
        if self.spool.is_some() { Compression::None } else { self.options.compression }
    }

    fn store(
        &mut self,
        at: Source,
        bytes: &[u8],
        packed: Option<&Packed>,
    ) -> Result<(), WriteError> {
        self.attempt(|this| match &mut this.spool {
            Some((spool, _)) => spool.store(&mut this.sink, at, bytes),
            None => this.contents.store.store_with(&mut this.sink, at, bytes, packed),
        })
    }

    /// Says whether work is piling up. Large frames are then compressed on several cores.
    pub fn set_behind(&mut self, is_behind: bool) {
        self.sink.packer.is_parallel = is_behind;
    }

    /// Writes all events so far to their files.
    pub fn flush(&mut self) -> Result<(), WriteError> {
        self.attempt(|this| this.contents.streams.flush(&mut this.sink))
    }

    /// Deletes what has left the window, if there is one. No event may be on its way.
    pub fn move_window(&mut self) -> Result<(), WriteError> {
        self.attempt(|this| {
            this.spool.iter_mut().for_each(|(spool, _)| spool.drop_old());
            this.publish_window()?;
            this.spool.iter_mut().for_each(|(spool, _)| spool.delete_dropped(&mut this.sink));
            Ok(())
        })
    }

    /// Fills a new pinball from a spool. The next call reports a failure.
    pub(crate) fn copy_window(&mut self, spool: &SpoolReader, cuts_streams: bool) {
        self.manifest.window = spool.manifest.window.map(|it| Window { is_spooled: false, ..it });
        (self.manifest.header, self.manifest.cutoff) =
            (spool.manifest.header.clone(), spool.manifest.cutoff.clone());
        let ending = cuts_streams.then_some(Ending::Unrecorded);
        let _ = self
            .attempt(|this| assemble::assemble(spool, &mut this.sink, &mut this.contents, ending));
    }

    /// The size of the files so far, without the checkpoints; `None` for a window, which stays level.
    pub fn bytes_written(&self) -> Option<u64> {
        self.spool.is_none().then_some(self.sink.written - self.contents.checkpoints.bytes)
    }

    /// The first process's count at its last event on disk.
    pub fn reached(&self) -> u64 {
        self.contents.streams.reached()
    }

    /// The bytes that are free on the pinball's disk, if it will say.
    pub fn free_space(&self) -> Option<u64> {
        self.sink.disk.free_space().ok()
    }

    /// Adds a note that is in no stream. [`Topic::Lost`] makes the pinball incomplete.
    pub fn note(&mut self, topic: Topic, text: &str) {
        self.spool
            .as_mut()
            .map_or(&mut self.contents.streams.notes, |(_, notes)| notes)
            .add(topic, text);
    }

    /// Replaces the header's region, for a recording whose extent is known only at its end.
    pub fn set_region(&mut self, region: Region) {
        self.manifest.header.region = Some(region);
    }

    /// Says why the recording ends while processes are alive.
    pub fn set_cutoff(&mut self, cutoff: Cutoff) {
        self.manifest.cutoff = Some(cutoff);
    }

    /// The header so far.
    pub fn header(&self) -> &Header {
        &self.manifest.header
    }

    /// Replaces the list of the CPU features that the guests have used. It must come before the
    /// events that follow a first use.
    pub fn set_needed_features(&mut self, names: &[&str]) -> Result<(), WriteError> {
        let cpu = &mut self.manifest.header.cpu;
        let needed = cpu.needed.insert(names.iter().map(|&it| it.into()).collect());
        let hidden = Vec::from_iter(needed.iter().filter(|it| !cpu.features.contains(it)).cloned());
        cpu.features.extend(hidden);
        self.attempt(Self::publish_window)
    }

    /// Keeps the CPU's tables for `rcpps` and `rsqrtps`. A repeat is ignored.
    pub fn set_estimates(&mut self, tables: &[u8]) -> Result<(), WriteError> {
        let estimates = &mut self.manifest.header.cpu.estimates;
        if estimates.is_some() {
            return Ok(());
        }
        *estimates = Some(tables.iter().map(|it| format!("{it:02x}")).collect());
        // A recording that is killed needs them too.
        let mut manifest = self.published.clone();
        manifest.header.cpu.estimates.clone_from(estimates);
        self.attempt(|this| this.publish(manifest))
    }

    /// Removes all that was written. A pinball that it was to replace stays.
    pub fn abandon(self) {
        // The caller is already reporting why; what stays behind says "incomplete".
        let _ = destination::remove(&self.location.dir);
    }
}
