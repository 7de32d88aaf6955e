//! The end of a recording: the `.address` files, and the manifest that vouches for all else.

use std::io;

use super::sink::Growing;
use super::streams::too_many_processes;
use super::{Location, WriteError, Writer};
use crate::address;
use crate::event::Topic;
use crate::limits::{MAX_MANIFEST_BYTES, MAX_PROCESSES};
use crate::manifest::{Cause, Exit, Manifest, Process, Stop};
use crate::name::FileName;
use crate::summary::{Summary, status_fits};

impl Writer {
    /// Closes every stream, syncs, and replaces the manifest. `exit` is the first process's real
    /// status, if it is known. A pinball with a [`Topic::Lost`] note is `Ok`, but not `complete`.
    pub fn finish(mut self, exit: Option<Exit>) -> Result<Manifest, WriteError> {
        self.manifest.exit = exit;
        let finished = self.attempt(|this| {
            let manifest = this.write_last_files()?;
            this.commit(&manifest)?;
            Ok(manifest)
        });
        if finished.is_err() {
            // If even this fails, the first manifest stays, and it says "incomplete".
            let _ = self.commit_stop();
        }
        self.install(finished)
    }

    /// Moves a pinball that was written beside its destination there. A failed write must not cost
    /// the user the old pinball too, unless it is the stop that `max_size` asks for.
    fn install(self, finished: Result<Manifest, WriteError>) -> Result<Manifest, WriteError> {
        let Location { destination, scratch: Some(scratch), dir } = self.location else {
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
        self.checkpoints.close(&mut self.sink, |stream| self.streams.has_stream(stream));
        let summary = self.streams.finish(&mut self.sink)?;
        self.sink.close(&self.store.file);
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
        let (notes, files) = (self.streams.notes.to_list(), files.collect());
        let mut manifest = Manifest { exit, notes, processes, files, ..self.manifest.clone() };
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
        self.sink.disk.write(FileName::NextManifest, 0, bytes)?;
        self.sink.disk.truncate(FileName::NextManifest, bytes.len() as u64)
    }
}
