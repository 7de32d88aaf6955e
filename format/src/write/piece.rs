//! Hashes and compresses pieces apart from the writer, so that several threads can do it at once.

use crate::compression::{Compression, Packer};
use crate::event::Source;

/// Keeps pieces, compressed with Zstandard, by a hash of their contents.
pub trait PieceCache: Sync {
    /// The one that has this key.
    fn find(&self, key: u128) -> Option<Vec<u8>>;
    /// Offers one that was not found.
    fn keep(&self, key: u128, stored: &[u8]);
}

/// A piece that is ready for [`Writer::store_packed`](super::Writer::store_packed).
pub struct PackedPiece {
    pub(super) at: Source,
    pub(super) raw: Vec<u8>,
    pub(super) hash: blake3::Hash,
    /// `None` leaves the compression to the writer.
    pub(super) stored: Option<(Compression, Vec<u8>)>,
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
        raw: Vec<u8>,
        cache: Option<&dyn PieceCache>,
    ) -> PackedPiece {
        let hash = blake3::hash(&raw);
        let key = u128::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
        let cache = cache.filter(|_| self.0.compression == Compression::Zstd);
        let found = cache.and_then(|it| it.find(key)).map(|found| (Compression::Zstd, found));
        let stored = found.or_else(|| {
            let (compression, stored) = self.0.pack(&raw, false).ok()?;
            if let (Some(cache), Compression::Zstd) = (cache, compression) {
                cache.keep(key, stored);
            }
            Some((compression, stored.into()))
        });
        PackedPiece { at, raw, hash, stored }
    }
}
