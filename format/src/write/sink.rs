//! Owns a pinball's open files, and writes frames and whole files to them within the size limit.

use std::collections::BTreeMap;
use std::io;

use super::disk::Disk;
use crate::compression::Packer;
use crate::frame::{Body, Preamble};
use crate::manifest::{Cause, FileRecord, Stop};
use crate::name::FileName;
use crate::units::show_size;

/// A file that is still growing.
pub struct Growing {
    pub name: FileName,
    pub length: u64,
    hasher: blake3::Hasher,
}

impl Growing {
    pub fn new(name: FileName) -> Self {
        Self { name, length: 0, hasher: blake3::Hasher::new() }
    }
}

pub struct Sink {
    pub disk: Box<dyn Disk>,
    pub id: String,
    pub written: u64,
    /// The files that have stopped growing.
    pub closed: BTreeMap<FileName, FileRecord>,
    pub max_size: Option<u64>,
    pub packer: Packer,
    /// The memory for a compressed body, which is used again.
    stored: Vec<u8>,
}

impl Stop {
    pub(super) fn new(cause: Cause, file: FileName, detail: impl Into<String>) -> Self {
        Self { cause, file: file.to_string(), detail: detail.into(), reached: 0 }
    }

    pub(super) fn io(file: FileName, error: &io::Error) -> Self {
        let (cause, detail) = match error.kind() {
            io::ErrorKind::StorageFull => (Cause::DiskFull, "the disk is full".into()),
            io::ErrorKind::QuotaExceeded => (Cause::DiskFull, "the disk quota is used up".into()),
            io::ErrorKind::FileTooLarge => {
                (Cause::SizeLimit, "it reached the file size limit (ulimit -f)".into())
            }
            _ => (Cause::WriteFailed, error.to_string()),
        };
        Self::new(cause, file, detail)
    }
}

impl Sink {
    pub fn new(disk: Box<dyn Disk>, id: String, packer: Packer) -> Self {
        let closed = BTreeMap::new();
        Self { disk, id, written: 0, closed, max_size: None, packer, stored: Vec::new() }
    }

    /// Fails if so many more bytes would pass `--max-size`.
    pub fn admit(&self, file: FileName, bytes: u64) -> Result<(), Stop> {
        match self.max_size {
            Some(limit) if self.written + bytes > limit => {
                let detail = format!("the pinball reached its --max-size of {}", show_size(limit));
                Err(Stop::new(Cause::SizeLimit, file, detail))
            }
            _ => Ok(()),
        }
    }

    pub fn append(&mut self, file: &mut Growing, bytes: &[u8]) -> Result<(), Stop> {
        self.append_parts(file, &[bytes])
    }

    fn append_parts(&mut self, file: &mut Growing, parts: &[&[u8]]) -> Result<(), Stop> {
        let length = parts.iter().map(|part| part.len() as u64).sum();
        self.admit(file.name, length)?;
        if let Err(error) = self.disk.write(file.name, file.length, parts) {
            // A partly written frame is removed, since the manifest may need its room on a full disk.
            let _ = self.disk.truncate(file.name, file.length);
            return Err(Stop::io(file.name, &error));
        }
        parts.iter().for_each(|part| _ = file.hasher.update(part));
        file.length += length;
        self.written += length;
        Ok(())
    }

    /// Appends a frame, after the preamble if it is the first. Returns the frame's position.
    pub fn frame(&mut self, file: &mut Growing, label: &[u8], raw: &[u8]) -> Result<u64, Stop> {
        let is_hasty = matches!(file.name, FileName::Checkpoints(_) | FileName::Segment(..));
        let mut stored = std::mem::take(&mut self.stored);
        let compression =
            self.packer.pack(raw, is_hasty, &mut stored).map_err(|it| Stop::io(file.name, &it))?;
        let position = self.packed_frame(file, label, &Body::of(raw, compression, &stored));
        self.stored = stored;
        position
    }

    /// The same for a body that has been compressed already.
    pub fn packed_frame(
        &mut self,
        file: &mut Growing,
        label: &[u8],
        body: &Body,
    ) -> Result<u64, Stop> {
        let preamble = Preamble::new(&self.id, file.name);
        let mut head = if file.length == 0 { preamble.0.to_vec() } else { Vec::new() };
        let position = file.length + head.len() as u64;
        preamble.seal(position, label, body, &mut head);
        self.append_parts(file, &[&head, body.stored]).map(|()| position)
    }

    pub fn close(&mut self, file: &Growing) {
        if file.length != 0 {
            let blake3 = file.hasher.finalize().to_string();
            self.closed.insert(file.name, FileRecord { bytes: file.length, blake3 });
        }
    }
}
