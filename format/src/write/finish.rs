//! The end of a recording: the `.address` files, and the manifest that vouches for all else.

use std::io;

use super::assemble::assemble;
use super::sink::Growing;
use super::streams::too_many_processes;
use super::{Location, ROOM_FOR_STOP, WriteError, Writer};
use crate::address;
use crate::event::{Ending, Topic};
use crate::limits::{MAX_MANIFEST_BYTES, MAX_PROCESSES};
use crate::manifest::{Cause, Exit, Manifest, Process, Region, Stop, Window};
use crate::name::FileName;
use crate::read::files::Files;
use crate::read::spool::SpoolReader;
use crate::summary::{Summary, status_fits};

impl Writer {
    /// Closes every stream, syncs, and replaces the manifest. `exit` is the first process's real
    /// status, if it is known. A pinball with a [`Topic::Lost`] note is `Ok`, but not `complete`.
    pub fn finish(mut self, exit: Option<Exit>) -> Result<Manifest, WriteError> {
        self.manifest.exit = exit;
        let finished = self.attempt(|this| {
            let spooled = this.close_window()?;
            let manifest = this.write_last_files()?;
            this.commit(&manifest)?;
            this.sink.disk.delete(&spooled, true);
            Ok(manifest)
        });
        if finished.is_err() {
            // If even this fails, the first manifest stays, and it says "incomplete".
            let _ = self.commit_stop();
        }
        self.install(finished)
    }

    /// Leaves a pinball that is as incomplete as `original`.
    pub(crate) fn leave_unfinished(mut self, original: &Manifest) -> io::Result<()> {
        self.flush().map_err(io::Error::other)?;
        (self.manifest.exit, self.manifest.stopped) = (original.exit, original.stopped.clone());
        self.commit_stop()
    }

    /// Brings a spool's manifest up to date, for those who read it before it is finished.
    pub(super) fn publish_window(&mut self) -> Result<(), Stop> {
        let (Some((spool, notes)), Some(window)) = (&self.spool, &mut self.manifest.window) else {
            return Ok(());
        };
        (window.first_output, self.manifest.notes) = (spool.first_output, notes.to_list());
        if self.manifest == self.published { Ok(()) } else { self.publish(self.manifest.clone()) }
    }

    /// Replaces the manifest of the unfinished pinball.
    pub(super) fn publish(&mut self, manifest: Manifest) -> Result<(), Stop> {
        let bytes = manifest.to_bytes();
        self.published = manifest;
        self.write_next_manifest(&bytes)
            .and_then(|()| self.sink.disk.rename(FileName::NextManifest, FileName::Manifest))
            .and_then(|()| self.write_next_manifest(&vec![b' '; bytes.len() + ROOM_FOR_STOP]))
            .map_err(|error| Stop::io(FileName::Manifest, &error))
    }

    /// Assembles the pinball beside its spool, if there is one. Returns the spool's files.
    fn close_window(&mut self) -> Result<Vec<FileName>, Stop> {
        if self.spool.is_none() {
            return Ok(Vec::new());
        }
        self.publish_window()?;
        self.spool = None;
        let files = Files::Directory(self.location.dir.clone());
        if let Some(spool) = SpoolReader::open(&files)? {
            assemble(&spool, &mut self.sink, &mut self.contents, Some(Ending::Unrecorded))?;
        }
        let names = files.list().map_err(|error| Stop::io(FileName::Manifest, &error))?;
        Ok(names.into_iter().filter(FileName::is_spooled).collect())
    }

    /// Moves a pinball that was written beside its destination there. A failed write must not cost
    /// the user the old pinball too, unless it is the stop that `max_size` asks for.
    fn install(self, finished: Result<Manifest, WriteError>) -> Result<Manifest, WriteError> {
        let Location { destination, scratch: Some(scratch), dir, .. } = self.location else {
            return finished;
        };
        let was_asked_for = self.options.max_size.is_some()
            && self.manifest.stopped.is_some_and(|stop| stop.cause == Cause::SizeLimit);
        match finished {
            Err(error @ WriteError::Discarded { .. }) => Err(error),
            Err(error) if !was_asked_for => {
                Err(destination.decline(&dir, scratch, error.to_string()))
            }
            _ => destination.install(&dir, scratch).and(finished),
        }
    }

    fn write_last_files(&mut self) -> Result<Manifest, Stop> {
        self.contents
            .checkpoints
            .close(&mut self.sink, |stream| self.contents.streams.has_stream(stream));
        let summary = self.contents.streams.finish(&mut self.sink)?;
        self.sink.close(&self.contents.store.file);
        let processes = summary.processes(&self.manifest, true);
        if processes.len() > MAX_PROCESSES {
            return Err(too_many_processes(FileName::Manifest));
        }
        for &Process { index, .. } in &processes {
            let mut file = Growing::new(FileName::Address(index));
            let text = address::to_text(&self.sink.id, index, &summary.address_ranges(index));
            self.sink.append(&mut file, text.as_bytes())?;
            self.sink.close(&file);
        }
        let exit = self.manifest.exit.or_else(|| processes.first()?.exit());
        self.note_contradictions(&summary, processes.first(), exit);
        let files = self.sink.closed.iter().map(|(name, file)| (name.to_string(), file.clone()));
        let (notes, files) = (self.contents.streams.notes.to_list(), files.collect());
        let mut manifest = Manifest { exit, notes, processes, files, ..self.manifest.clone() };
        manifest.window = manifest.window.map(|it| Window { is_spooled: false, ..it });
        if let (Some(_), Some(first)) = (manifest.window, manifest.processes.first()) {
            let (start, length) = (first.first_count, first.instructions - first.first_count);
            manifest.header.region = Some(Region { start, length, ..Region::default() });
        }
        manifest.complete = manifest.shortcomings().is_empty();
        Ok(manifest)
    }

    /// We never call a pinball complete that `verify` would turn down for its streams.
    fn note_contradictions(
        &mut self,
        summary: &Summary,
        first: Option<&Process>,
        exit: Option<Exit>,
    ) {
        for (stream, what) in summary.misfits() {
            self.note(Topic::Lost, &format!("{} {what}", FileName::Events(stream)));
        }
        match (first, exit) {
            (None, _) => self.note(Topic::Lost, "the program's start"),
            (Some(first), Some(real)) if !status_fits(exit, first) => {
                self.note(Topic::Lost, &format!("the end of the program, which {real}"));
            }
            _ => {}
        }
    }

    fn commit(&mut self, manifest: &Manifest) -> Result<(), Stop> {
        let bytes = manifest.to_bytes();
        if bytes.len() as u64 > MAX_MANIFEST_BYTES {
            let detail = "it passes the format's limit on its size";
            return Err(Stop::new(Cause::SizeLimit, FileName::Manifest, detail));
        }
        self.sink.admit(FileName::Manifest, (bytes.len() as u64).saturating_sub(self.reserved))?;
        let mut files: Vec<_> = self.sink.closed.keys().copied().collect();
        files.push(FileName::NextManifest);
        self.write_next_manifest(&bytes)
            .and_then(|()| self.sink.disk.sync(&files))
            .and_then(|()| self.sink.disk.rename(FileName::NextManifest, FileName::Manifest))
            .and_then(|()| self.sink.disk.sync(&[]))
            .map_err(|error| Stop::io(FileName::Manifest, &error))
    }

    /// Says why the writer stopped, in the space reserved for that. Readers find the rest.
    fn commit_stop(&mut self) -> io::Result<()> {
        let bytes = self.manifest.to_bytes();
        self.write_next_manifest(&bytes).or_else(|_| {
            // A file system that copies on write must get the space back first.
            self.sink.disk.truncate(FileName::NextManifest, 0)?;
            self.write_next_manifest(&bytes)
        })?;
        self.sink.disk.sync(&[FileName::NextManifest])?;
        self.sink.disk.rename(FileName::NextManifest, FileName::Manifest)
    }

    fn write_next_manifest(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sink.disk.write(FileName::NextManifest, 0, &[bytes])?;
        self.sink.disk.truncate(FileName::NextManifest, bytes.len() as u64)
    }
}
