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

/// The bytes of a piece, wherever they lie.
pub type RawPiece = Box<dyn AsRef<[u8]> + Send>;

/// A piece that is ready for [`Writer::store_packed`](super::Writer::store_packed).
pub struct PackedPiece {
    pub(super) at: Source,
    pub(super) raw: RawPiece,
    /// `None` leaves the work to the writer.
    pub(super) packed: Option<Packed>,
}

pub(super) struct Packed {
    pub hash: blake3::Hash,
    pub compression: Compression,
    pub stored: Vec<u8>,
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
        raw: RawPiece,
        cache: Option<&dyn PieceCache>,
    ) -> PackedPiece {
        let compresses = self.0.compression != Compression::None;
        let packed = compresses.then(|| self.compress((*raw).as_ref(), cache)).flatten();
        PackedPiece { at, raw, packed }
    }

    fn compress(&mut self, raw: &[u8], cache: Option<&dyn PieceCache>) -> Option<Packed> {
        let hash = blake3::hash(raw);
        let key = u128::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
        let cache = cache.filter(|_| self.0.compression == Compression::Zstd);
        if let Some(stored) = cache.and_then(|it| it.find(key)) {
            return Some(Packed { hash, compression: Compression::Zstd, stored });
        }
        let (compression, stored) = self.0.pack(raw, false).ok()?;
        if let (Some(cache), Compression::Zstd) = (cache, compression) {
            cache.keep(key, stored);
        }
        Some(Packed { hash, compression, stored: stored.into() })
    }
}
