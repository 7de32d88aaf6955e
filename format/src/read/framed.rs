//! Reading the frames of one file. A frame is handed out only if its checksum and its sizes hold.

use std::fmt::Display;

use super::files::{self, Files, Member};
use crate::compression::Compression;
use crate::frame::{HEAD_BYTES, Head, PREAMBLE_BYTES, Preamble};
use crate::limits::{MAX_FRAME_BYTES, MAX_RATIO};
use crate::manifest::{FileRecord, Manifest};
use crate::name::FileName;
use crate::problem::{Code, Problem};

pub const FIRST_FRAME: u64 = PREAMBLE_BYTES as u64;

/// A frame whose head is sound and whose body lies within the file.
pub struct Frame {
    pub position: u64,
    pub head: Head,
    pub label: Vec<u8>,
}

impl Frame {
    pub fn end(&self) -> u64 {
        self.position + self.head.frame_length() as u64
    }
}

pub struct FramedFile {
    name: FileName,
    file: Member,
    preamble: Preamble,
    record: Option<FileRecord>,
}

impl FramedFile {
    pub fn open(files: &Files, name: FileName, manifest: &Manifest) -> Result<Self, Problem> {
        let file = files.open(name)?;
        let (preamble, record) = (Preamble::new(&manifest.id, name), manifest.record_of(name));
        let this = Self { name, file, preamble, record: record.cloned() };
        let mut found = Preamble([0; PREAMBLE_BYTES]);
        this.read(0, &mut found.0)?;
        match (found == preamble, found.is_intact()) {
            (true, _) => Ok(this),
            (false, true) => {
                let what = "is from another pinball or another process";
                Err(Problem::new(Code::ForeignFile, name, what))
            }
            (false, false) => {
                Err(Problem::new(Code::ChecksumMismatch, name, "has a damaged start"))
            }
        }
    }

    pub fn problem(&self, code: Code, position: u64, what: impl Display) -> Problem {
        Problem::new(code, self.name, format!("has a frame at byte {position} that {what}"))
    }

    fn check_size(&self) -> Result<(), Problem> {
        self.record
            .iter()
            .try_for_each(|record| files::check_size(self.name, self.file.size, record))
    }

    fn require_bytes(&self, position: u64, length: usize) -> Result<(), Problem> {
        if position.saturating_add(length as u64) <= self.file.size {
            return Ok(());
        }
        self.check_size()?;
        Err(Problem::new(
            Code::Truncated,
            self.name,
            format!("breaks off at byte {}", self.file.size),
        ))
    }

    fn read(&self, position: u64, into: &mut [u8]) -> Result<(), Problem> {
        self.require_bytes(position, into.len())?;
        self.file.read_exact_at(into, position).map_err(|error| Problem::io(self.name, &error))
    }

    /// The frame at `position`; `None` where the file ends and should.
    pub fn next(&self, position: u64) -> Result<Option<Frame>, Problem> {
        let listed_end = self.record.as_ref().map_or(self.file.size, |record| record.bytes);
        if position >= self.file.size.min(listed_end) {
            return self.check_size().map(|()| None);
        }
        self.frame(position).map(Some)
    }

    pub fn frame(&self, position: u64) -> Result<Frame, Problem> {
        let mut bytes = [0; HEAD_BYTES];
        self.read(position, &mut bytes)?;
        let head = Head::parse(&bytes);
        let mut label = vec![0; head.label_length];
        self.read(position + HEAD_BYTES as u64, &mut label)?;
        let checksum = self.preamble.head_checksum(position, &bytes[..HEAD_BYTES - 4], &label);
        if checksum != head.head_checksum {
            return Err(self.problem(Code::ChecksumMismatch, position, "fails its checksum"));
        }
        if head.raw_length.max(head.stored_length) > MAX_FRAME_BYTES {
            let what = format!("passes the limit of {MAX_FRAME_BYTES} bytes");
            return Err(self.problem(Code::OverLimit, position, what));
        }
        if head.raw_length.div_ceil(MAX_RATIO) > head.frame_length() {
            let what = format!("unpacks to over {MAX_RATIO} times its size");
            return Err(self.problem(Code::OverLimit, position, what));
        }
        self.require_bytes(position, head.frame_length())?;
        Ok(Frame { position, head, label })
    }

    /// Replaces `raw` with a frame's unpacked body.
    pub fn body(
        &self,
        frame: &Frame,
        scratch: &mut Vec<u8>,
        raw: &mut Vec<u8>,
    ) -> Result<(), Problem> {
        let Frame { position, ref head, .. } = *frame;
        scratch.resize(head.stored_length, 0);
        self.read(frame.end() - head.stored_length as u64, scratch)?;
        if crc32c::crc32c(scratch) != head.body_checksum {
            return Err(self.problem(Code::ChecksumMismatch, position, "fails its checksum"));
        }
        let compression = Compression::from_number(head.compression)
            .ok_or_else(|| self.problem(Code::Malformed, position, "has an unknown compression"))?;
        compression.unpack(scratch, head.raw_length, raw).map_err(|error| {
            self.problem(Code::Malformed, position, format!("cannot be unpacked: {error}"))
        })
    }
}
