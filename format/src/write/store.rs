//! Writes the page store, which holds the guest's files and memory. Equal contents are stored once.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::piece::Packed;
use super::sink::{Growing, Sink};
use crate::event::{ObjectId, Source};
use crate::frame::Entry;
use crate::is_zero;
use crate::limits::{MAX_PATH_BYTES, MAX_PIECE_BYTES, MAX_STORE_ENTRIES, most_piece_bytes};
use crate::manifest::{Cause, Stop};
use crate::name::FileName;
use crate::wire;

/// A sync takes the CPU about as long as the disk takes to write this much.
const SYNC_STEP: u64 = 512 << 10;

pub struct StoreWriter {
    pub file: Growing,
    described: HashSet<ObjectId>,
    /// Where each piece ends, by where it starts.
    pieces: BTreeMap<(ObjectId, u64), u64>,
    /// The position of the frame that holds each content.
    frames: HashMap<ObjectId, u64>,
    /// The sum of the pieces' lengths.
    piece_bytes: u64,
    /// The file's length when it was last synced ahead of the end.
    hastened: u64,
}

impl StoreWriter {
    pub fn new(name: FileName) -> Self {
        Self {
            file: Growing::new(name),
            described: HashSet::new(),
            pieces: BTreeMap::new(),
            frames: HashMap::new(),
            piece_bytes: 0,
            hastened: 0,
        }
    }

    pub fn contains(&self, object: ObjectId) -> bool {
        self.described.contains(&object) || self.has_piece(object, 0)
    }

    pub fn has_piece(&self, object: ObjectId, offset: u64) -> bool {
        self.pieces.contains_key(&(object, offset))
    }

    pub fn describe(
        &mut self,
        sink: &mut Sink,
        object: ObjectId,
        path: &[u8],
        size: u64,
    ) -> Result<(), Stop> {
        if !self.described.contains(&object) {
            let path = &path[..path.len().min(MAX_PATH_BYTES)];
            self.write(sink, &Entry::File { object, size, path }, &[])?;
            self.described.insert(object);
        }
        Ok(())
    }

    pub fn store(&mut self, sink: &mut Sink, at: Source, bytes: &[u8]) -> Result<(), Stop> {
        self.store_with(sink, at, bytes, None)
    }

    pub fn store_with(
        &mut self,
        sink: &mut Sink,
        at: Source,
        bytes: &[u8],
        packed: Option<&Packed>,
    ) -> Result<(), Stop> {
        if bytes.is_empty() || self.has_piece(at.object, at.offset) {
            return Ok(());
        }
        let end = self.end_of_new_piece(at, bytes.len()).ok_or_else(|| {
            Stop::new(
                Cause::WriteFailed,
                FileName::Pages,
                "a piece is too long or overlaps another",
            )
        })?;
        self.piece_bytes += bytes.len() as u64;
        // Readers limit how far a file may expand. Past that, a piece is stored in full, and padded.
        let may_be_bodiless = self.piece_bytes <= most_piece_bytes(self.file.length);
        if may_be_bodiless && is_zero(bytes) {
            self.write(sink, &Entry::Zeros { at, length: bytes.len() as u32 }, &[])?;
        } else {
            let hash = packed.map_or_else(|| ObjectId::of(bytes), |it| it.hash);
            if let Some(&frame) = self.frames.get(&hash).filter(|_| may_be_bodiless) {
                self.write(sink, &Entry::Repeat { at, frame }, &[])?;
            } else {
                let label = self.label(&Entry::Piece(at))?;
                let frame = match packed {
                    Some(packed) => sink.packed_frame(&mut self.file, &label, &packed.body)?,
                    None => sink.frame(&mut self.file, &label, bytes)?,
                };
                self.frames.insert(hash, frame);
                // A short run would otherwise end with a wait for all its libraries to reach the disk.
                if packed.is_some() && self.file.length >= self.hastened + SYNC_STEP {
                    self.hastened = self.file.length;
                    sink.disk.hasten(self.file.name);
                }
            }
        }
        self.pieces.insert((at.object, at.offset), end);
        Ok(())
    }

    fn end_of_new_piece(&self, at: Source, length: usize) -> Option<u64> {
        let end = at.offset.checked_add(length as u64)?;
        let before_end = self.pieces.range((at.object, 0)..(at.object, end)).next_back();
        let overlaps = before_end.is_some_and(|(_, &other_end)| other_end > at.offset);
        (length <= MAX_PIECE_BYTES && !overlaps).then_some(end)
    }

    fn write(&mut self, sink: &mut Sink, entry: &Entry, body: &[u8]) -> Result<u64, Stop> {
        let label = self.label(entry)?;
        sink.frame(&mut self.file, &label, body)
    }

    /// Fails if there is no room for one more entry.
    fn label(&self, entry: &Entry) -> Result<Vec<u8>, Stop> {
        if self.described.len() + self.pieces.len() >= MAX_STORE_ENTRIES {
            let detail = format!("it reached the format's limit of {MAX_STORE_ENTRIES} entries");
            return Err(Stop::new(Cause::SizeLimit, FileName::Pages, detail));
        }
        let mut label = Vec::new();
        wire::encode(entry, &mut label);
        Ok(label)
    }
}
