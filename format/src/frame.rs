//! The bytes of `pages`, `N.events` and `N.checkpoints`: a preamble, then checksummed frames.
//!
//! A frame is a head, a label and a body. The head's checksum covers the label too, so the page
//! store can be indexed without reading any body.

use serde::{Deserialize, Serialize};

use crate::compression::Compression;
use crate::event::{ObjectId, Source};
use crate::limits::MAX_RATIO;
use crate::name::FileName;

pub const PREAMBLE_BYTES: usize = 48;
pub const HEAD_BYTES: usize = 20;
pub const MAGIC: &[u8; 7] = b"PINBALL";
/// Where the pinball's id is in a preamble.
pub const ID_BYTES: std::ops::Range<usize> = 8..40;

/// The start of a framed file, which ties it to its pinball and to its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Preamble(pub [u8; PREAMBLE_BYTES]);

impl Preamble {
    /// # Panics
    /// If `id` is not 32 bytes long.
    pub fn new(id: &str, file: FileName) -> Self {
        let (kind, stream) = match file {
            FileName::Events(stream) => (b'E', stream),
            FileName::Checkpoints(stream) => (b'C', stream),
            FileName::Segment(stream, _) => (b'S', stream),
            FileName::Object(number) => (b'O', number),
            _ => (b'P', 0),
        };
        let mut bytes = [MAGIC, &[kind][..], id.as_bytes(), &stream.to_le_bytes()].concat();
        bytes.extend(crc32c::crc32c(&bytes).to_le_bytes());
        Self(bytes.try_into().expect("an id has 32 digits"))
    }

    /// Whether it is the preamble of some pinball's file.
    pub fn is_intact(&self) -> bool {
        let (covered, checksum) = self.0.split_at(PREAMBLE_BYTES - 4);
        self.0.starts_with(MAGIC) && crc32c::crc32c(covered).to_le_bytes() == checksum
    }

    /// The checksum of a frame's head, which holds only in this file and at this position.
    pub fn head_checksum(&self, position: u64, head: &[u8], label: &[u8]) -> u32 {
        let parts = [&self.0[..PREAMBLE_BYTES - 4], &position.to_le_bytes(), head, label];
        parts.into_iter().fold(0, crc32c::crc32c_append)
    }

    /// Appends to `out` what comes before the body, in the frame that is to stand at `position`.
    pub fn seal(&self, position: u64, label: &[u8], body: &Body, out: &mut Vec<u8>) {
        // Zeros after the label keep even the dullest body within the reader's ratio.
        let least = body.raw_length.div_ceil(MAX_RATIO);
        let mut label = label.to_vec();
        label.resize(label.len().max(least.saturating_sub(HEAD_BYTES + body.stored.len())), 0);

        let start = out.len();
        out.extend((body.compression as u16).to_le_bytes());
        out.extend((label.len() as u16).to_le_bytes());
        out.extend((body.stored.len() as u32).to_le_bytes());
        out.extend((body.raw_length as u32).to_le_bytes());
        out.extend(crc32c::crc32c(body.stored).to_le_bytes());
        out.extend(self.head_checksum(position, &out[start..], &label).to_le_bytes());
        out.extend_from_slice(&label);
    }
}

/// A frame's body, ready to be stored.
pub struct Body<'a> {
    pub compression: Compression,
    pub stored: &'a [u8],
    pub raw_length: usize,
}

impl<'a> Body<'a> {
    /// For what [`Packer::pack`](crate::compression::Packer::pack) has made of `raw`.
    pub fn of(raw: &'a [u8], compression: Compression, packed: &'a [u8]) -> Self {
        let stored = if compression == Compression::None { raw } else { packed };
        Self { compression, stored, raw_length: raw.len() }
    }
}

/// The fields of a frame's head, not yet checked.
pub struct Head {
    pub compression: u16,
    pub label_length: usize,
    pub stored_length: usize,
    pub raw_length: usize,
    pub body_checksum: u32,
    pub head_checksum: u32,
}

impl Head {
    pub fn parse(bytes: &[u8; HEAD_BYTES]) -> Self {
        let half = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let word = |at: usize| u32::from(half(at)) | u32::from(half(at + 2)) << 16;
        Self {
            compression: half(0),
            label_length: half(2).into(),
            stored_length: word(4) as usize,
            raw_length: word(8) as usize,
            body_checksum: word(12),
            head_checksum: word(16),
        }
    }

    pub fn frame_length(&self) -> usize {
        (HEAD_BYTES + self.label_length).saturating_add(self.stored_length)
    }
}

/// The label of a frame in the page store. The order of fields and variants is the format.
#[derive(Serialize, Deserialize)]
pub enum Entry<'a> {
    /// The object is a file.
    File {
        object: ObjectId,
        size: u64,
        #[serde(serialize_with = "crate::event::bytes")]
        path: &'a [u8],
    },
    /// The body is a piece.
    Piece(Source),
    /// A piece with the same bytes as the `Piece` frame at an earlier position.
    Repeat { at: Source, frame: u64 },
    /// A piece that is all zeros.
    Zeros { at: Source, length: u32 },
}
