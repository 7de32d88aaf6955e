//! Hashes and compresses pieces apart from the writer, so that several threads can do it at once.

use crate::compression::{Compression, Packer};
use crate::event::{ObjectId, Source};

/// Keeps pieces, compressed with Zstandard, by a hash of their contents.
pub trait PieceCache: Sync {
    /// Replaces `stored` with the one that has this key. After `false`, it holds nothing of use.
    fn find(&self, key: u128, stored: &mut Vec<u8>) -> bool;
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

impl PackedPiece {
    /// Its memory, for the next piece. Fresh memory would take longer than finding that in the cache.
    pub fn into_buffer(self) -> Vec<u8> {
        self.packed.map(|it| it.stored).unwrap_or_default()
    }
}

pub(super) struct Packed {
    pub hash: ObjectId,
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
        buffer: Vec<u8>,
    ) -> PackedPiece {
        let compresses = self.0.compression != Compression::None;
        let packed = compresses.then(|| self.compress((*raw).as_ref(), cache, buffer)).flatten();
        PackedPiece { at, raw, packed }
    }

    fn compress(
        &mut self,
        raw: &[u8],
        cache: Option<&dyn PieceCache>,
        mut stored: Vec<u8>,
    ) -> Option<Packed> {
        let hash = ObjectId::of(raw);
        let cache = cache.filter(|_| self.0.compression == Compression::Zstd);
        if cache.is_some_and(|it| it.find(hash.0, &mut stored)) {
            return Some(Packed { hash, compression: Compression::Zstd, stored });
        }
        let compression = self.0.pack(raw, false, &mut stored).ok()?;
        if let (Some(cache), Compression::Zstd) = (cache, compression) {
            cache.keep(hash.0, &stored);
        }
        Some(Packed { hash, compression, stored })
    }
}
