//! Hashes and compresses pieces apart from the writer, so that several threads can do it at once.

use crate::compression::{Compression, Packer};
use crate::event::{ObjectId, Source};
use crate::frame::Body;

/// Keeps pieces, compressed with Zstandard, by a hash of their contents.
pub trait PieceCache: Sync {
    /// Replaces `stored` with the one that has this key. After `false`, it holds nothing of use.
    fn find(&self, key: u128, stored: &mut Vec<u8>) -> bool;
    /// Offers one that was not found.
    fn keep(&self, key: u128, stored: &[u8]);
}

/// The memory for a piece. Use it again: fresh memory takes longer than finding the piece in the cache.
#[derive(Default)]
pub struct PieceBuffers {
    /// The piece.
    pub raw: Vec<u8>,
    pub(super) stored: Vec<u8>,
}

/// A piece that is ready for [`Writer::store_packed`](super::Writer::store_packed).
pub struct PackedPiece {
    pub(super) at: Source,
    /// Its bytes.
    pub buffers: PieceBuffers,
    /// `None` leaves the work to the writer.
    pub(super) packing: Option<(ObjectId, Compression)>,
}

/// The hash of a piece, and what to store for it.
pub(super) struct Packed<'a> {
    pub hash: ObjectId,
    pub body: Body<'a>,
}

impl PackedPiece {
    pub(super) fn packed(&self) -> Option<Packed<'_>> {
        let (PieceBuffers { raw, stored }, (hash, compression)) = (&self.buffers, self.packing?);
        Some(Packed { hash, body: Body::of(raw, compression, stored) })
    }
}

/// Packs pieces one after another, with the same memory.
pub struct PiecePacker(Packer);

impl PiecePacker {
    /// For a writer with this [`piece_compression`](super::Writer::piece_compression).
    pub fn new(compression: Compression) -> Self {
        Self(Packer::new(compression))
    }

    /// The cache is for a piece that other pinballs are likely to have too.
    pub fn pack(
        &mut self,
        at: Source,
        mut buffers: PieceBuffers,
        cache: Option<&dyn PieceCache>,
    ) -> PackedPiece {
        let compresses = self.0.compression != Compression::None;
        let packing = compresses.then(|| self.compress(&mut buffers, cache)).flatten();
        PackedPiece { at, buffers, packing }
    }

    fn compress(
        &mut self,
        PieceBuffers { raw, stored }: &mut PieceBuffers,
        cache: Option<&dyn PieceCache>,
    ) -> Option<(ObjectId, Compression)> {
        let hash = ObjectId::of(raw);
        let cache = cache.filter(|_| self.0.compression == Compression::Zstd);
        // Room for any piece of this size, so that the next need not move it.
        stored.reserve(raw.len().saturating_sub(stored.len()));
        if cache.is_some_and(|it| it.find(hash.0, stored)) {
            return Some((hash, Compression::Zstd));
        }
        let compression = self.0.pack(raw, false, stored).ok()?;
        if let (Some(cache), Compression::Zstd) = (cache, compression) {
            cache.keep(hash.0, stored);
        }
        Some((hash, compression))
    }
}
