//! The thread that reads mapped files, compresses and writes, off the program's path.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, TryRecvError};
use pinball_engine::Features;
use pinball_engine::cpuid::{self, Level};
use pinball_format::event::{self, ObjectId, Topic};
use pinball_format::{Compression, WriteError, Writer};
use pinball_link::ring::ESTIMATES;
use pinball_link::{LARGE_PIECE, PIECE, WHOLE_FILE};

use crate::checkpoints::Backlog;
use crate::packing::Packing;
use crate::shared::ControlPage;
use crate::slow_path::SlowPath;
use crate::source::{MappedFile, Source};
use crate::{Notice, elf};

/// A job holds at most a ring's worth, so this bounds the memory in between.
pub const QUEUE_LENGTH: usize = 32;
/// A busy child must not fill the disk before its quiet parent's events, which it needs, are there.
const MOST_UNFLUSHED: usize = 2 << 20;
/// We warn when the disk would be full within this many seconds, at the rate so far.
const WARNING_SECONDS: u64 = 600;
/// Until then the rate is mostly that of storing libraries.
const SETTLING_SECONDS: u64 = 3;

pub enum Job {
    Events(u32, Vec<u8>),
    /// The event for the call that a stream is in now.
    Arrival(u32, Vec<u8>),
    Close(u32),
    /// The stream ends here, and its process goes on.
    Cut(u32),
    Blob(ObjectId, Vec<u8>),
    File(MappedFile),
    /// Parts of a checkpoint of a stream.
    Checkpoint(u32, File),
    /// A piece of a file has been used.
    Need(ObjectId, u64),
    Lost(String),
    Slow(SlowPath),
    /// Its receiver learns that all earlier jobs are done.
    Barrier(#[expect(dead_code, reason = "dropping it is the signal")] Sender<()>),
    /// Every ring has just been emptied.
    Swept,
}

struct Writing<'a, 'scope, 'env> {
    control: &'a ControlPage,
    packing: Packing<'scope, 'env>,
    writer: Writer,
    /// `None` for a file that has been stored whole.
    sources: HashMap<ObjectId, Option<Source>>,
    /// Pieces that were asked for before their file came.
    early_needs: HashMap<ObjectId, Vec<u64>>,
    /// The bytes of events since the last flush.
    unflushed: usize,
    backlog: Backlog<'a>,
    /// The features that the writer has been told of.
    used_features: Option<Features>,
}

/// Does jobs until there are no more. After a failure the programs run on unlogged.
pub fn run(
    writer: Writer,
    jobs: &Receiver<Job>,
    control: &ControlPage,
    packing: Packing,
    notify: &dyn Fn(Notice),
) -> Writer {
    let mut writing = Writing {
        control,
        packing,
        writer,
        sources: HashMap::new(),
        early_needs: HashMap::new(),
        unflushed: 0,
        backlog: Backlog::new(control),
        used_features: None,
    };
    let (start, mut settled, mut has_warned, mut has_failed) = (Instant::now(), None, false, false);
    while let Some(job) = writing.next_job(jobs) {
        writing.writer.set_behind(jobs.len() > QUEUE_LENGTH / 2);
        let is_flush = matches!(job, Job::Swept);
        if let (Err(error), false) = (writing.handle(job), has_failed) {
            has_failed = true;
            control.abandoned.store(true, Relaxed);
            notify(Notice::WritingFailed(&error));
        }
        if let Some(written) = writing.writer.bytes_written()
            && is_flush
            && !has_warned
            && !has_failed
        {
            let (since, before) = *settled.get_or_insert((Instant::now(), written));
            let rate = (written - before) / since.elapsed().as_secs().max(1);
            let left = writing.writer.free_space().and_then(|free| free.checked_div(rate));
            if let Some(seconds) = left.filter(|&left| {
                left < WARNING_SECONDS && start.elapsed().as_secs() >= SETTLING_SECONDS
            }) {
                has_warned = true;
                notify(Notice::SpaceRunningOut(seconds));
            }
        }
    }
    // `finish` reports a failure.
    let _ = writing.note_features();
    writing.writer
}

impl Writing<'_, '_, '_> {
    /// Stores pieces, and then checkpoints, until a job comes. Checkpoints that are left at the end are
    /// not worth a wait.
    fn next_job(&mut self, jobs: &Receiver<Job>) -> Option<Job> {
        // The next job reports a failure, or else `finish`.
        while jobs.is_empty() && self.packing.store_next(&mut self.writer) != Ok(false) {}
        while !self.backlog.is_empty() {
            self.backlog.store_part(|stream, label, body| {
                self.writer.append_checkpoint(stream, label, body)
            });
            match jobs.try_recv() {
                Err(TryRecvError::Empty) => {}
                received => return received.ok(),
            }
        }
        jobs.recv().ok()
    }

    fn handle(&mut self, job: Job) -> Result<(), WriteError> {
        // Events must not be on the disk before the pieces that they need.
        if !matches!(job, Job::File(_) | Job::Need(..)) {
            while self.packing.store_next(&mut self.writer)? {}
        }
        match job {
            Job::Events(stream, events) => {
                self.note_features()?;
                self.unflushed += events.len();
                if self.unflushed > MOST_UNFLUSHED {
                    self.flush()?;
                }
                self.writer.append_events(stream, &events)
            }
            Job::Arrival(stream, event) => self.writer.note_arrival(stream, &event),
            Job::Close(stream) => self.writer.close_stream(stream),
            Job::Cut(stream) => self.writer.cut_stream(stream),
            Job::Blob(ESTIMATES, bytes) => self.writer.set_estimates(&bytes),
            Job::Blob(id, bytes) => self.writer.store_piece(id, 0, &bytes),
            Job::File(file) => self.add_file(file),
            Job::Checkpoint(stream, file) => {
                self.backlog.push(stream, file);
                Ok(())
            }
            Job::Need(id, offset) if self.sources.contains_key(&id) => {
                self.store(id, None, offset..offset.saturating_add(1))
            }
            Job::Need(id, offset) => {
                self.early_needs.entry(id).or_default().push(offset);
                Ok(())
            }
            Job::Lost(why) => {
                self.writer.note(Topic::Lost, &why);
                Ok(())
            }
            Job::Slow(path) => {
                self.writer.note(Topic::Slow, &path.describe());
                Ok(())
            }
            Job::Barrier(_) => Ok(()),
            Job::Swept => {
                self.flush().and_then(|()| self.writer.move_window())?;
                self.sources.retain(|&id, _| !self.writer.has_dropped(id));
                Ok(())
            }
        }
    }

    fn flush(&mut self) -> Result<(), WriteError> {
        self.unflushed = 0;
        self.writer.flush()
    }

    fn note_features(&mut self) -> Result<(), WriteError> {
        let used = Features(self.control.used_features.load(Relaxed));
        if self.used_features.replace(used) == Some(used) {
            return Ok(());
        }
        // A CPU that lacks `lzcnt` or `tzcnt` runs it as an older instruction.
        let is_here = |name: &&str| {
            self.writer.header().cpu.features.iter().any(|it| it == name)
                || cpuid::shown_features(Level::Native).contains(name)
        };
        self.writer.set_needed_features(&Vec::from_iter(used.names().filter(is_here)))
    }

    fn add_file(
        &mut self,
        MappedFile { id, file, path, whole, copy }: MappedFile,
    ) -> Result<(), WriteError> {
        let mut wanted = Vec::new();
        if self.sources.contains_key(&id) {
            // This keeps it in a window until the event that maps it has come.
            self.writer.describe_object(id, &path, 0)?;
        } else {
            let first_seen = match file.metadata() {
                Ok(metadata) => metadata,
                Err(error) => return self.handle(unreadable(&path, &error)),
            };
            // The file may have been overwritten since the guest mapped it.
            self.writer.describe_object(
                id,
                &path,
                copy.map_or(first_seen.len(), |copy| copy.size),
            )?;
            if !whole {
                wanted.extend(elf::tables(&file, first_seen.len()).unwrap_or_default());
                wanted.extend(
                    self.early_needs
                        .remove(&id)
                        .into_iter()
                        .flatten()
                        .map(|offset| offset..offset.saturating_add(1)),
                );
            }
            let loaded_end = match whole && first_seen.len() <= WHOLE_FILE {
                true => first_seen.len(),
                false => elf::loaded_end(&file, first_seen.len()).unwrap_or(0),
            };
            let is_all_wanted = whole || wanted.contains(&(0..first_seen.len()));
            // A window, which does not compress pieces here, may store a file twice. Both must be cut alike.
            let is_cached = self.writer.piece_compression() == Compression::Zstd;
            let piece_bytes = if is_all_wanted && is_cached { LARGE_PIECE } else { PIECE };
            self.sources
                .insert(id, Some(Source { path, first_seen, copy, loaded_end, piece_bytes }));
        }
        wanted.into_iter().try_for_each(|range| self.store(id, Some(&file), range))?;
        if whole {
            self.store(id, Some(&file), 0..u64::MAX)?;
            self.sources.insert(id, None);
        }
        Ok(())
    }

    /// Stores the pieces of a file that hold `range`. Without `file`, it is opened again.
    fn store(
        &mut self,
        id: ObjectId,
        file: Option<&File>,
        range: Range<u64>,
    ) -> Result<(), WriteError> {
        let Some(Some(source)) = self.sources.get(&id) else { return Ok(()) };
        let size = source.copy.map_or(source.first_seen.len(), |it| it.size);
        let (is_common, step) = (!source.is_new(), source.piece_bytes);
        for offset in (range.start / step * step..range.end.min(size)).step_by(step as usize) {
            let at = event::Source { object: id, offset };
            if self.writer.has_piece(id, offset) || self.packing.has(at) {
                continue;
            }
            if self.packing.is_full() {
                self.packing.store_next(&mut self.writer)?;
            }
            let mut buffers = self.packing.spare_buffers();
            buffers.raw.resize(step.min(size - offset) as usize, 0);
            match source.read(self.control, file, offset, &mut buffers.raw) {
                Ok(true) => self.packing.add(at, buffers, is_common),
                Ok(false) => {}
                Err(error) => return self.handle(unreadable(&source.path, &error)),
            }
        }
        Ok(())
    }
}

fn unreadable(path: &[u8], error: &io::Error) -> Job {
    Job::Lost(format!("{} could not be stored: {error}", String::from_utf8_lossy(path)))
}
