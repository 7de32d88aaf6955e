//! The compression of one frame's body.

use std::cell::{LazyCell, RefCell};
use std::io::{self, Read};
use std::str::FromStr;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Speed matters more than size: the writer runs beside the guest.
const ZSTD_LEVEL: i32 = 1;
/// For checkpoints and spools, most of which is never read. It takes half the time.
const HASTY_ZSTD_LEVEL: i32 = -3;
/// Parts of this size compress almost as well as their whole.
const LEAST_PART_BYTES: usize = 128 << 10;
/// The one thread that writes cannot feed more.
const MOST_THREADS: usize = 8;

thread_local! {
    /// Making one takes longer than unpacking a small frame.
    static UNPACKER: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

/// How frames are compressed. The numbers are the format's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Not at all.
    None = 0,
    /// With Zstandard.
    #[default]
    Zstd = 1,
    /// With bzip2.
    Bzip2 = 2,
}

impl FromStr for Compression {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "none" => Ok(Self::None),
            "zstd" => Ok(Self::Zstd),
            "bzip2" => Ok(Self::Bzip2),
            _ => Err("not a compression; use zstd, bzip2 or none"),
        }
    }
}

impl Compression {
    pub(crate) fn from_number(number: u16) -> Option<Self> {
        [Self::None, Self::Zstd, Self::Bzip2].into_iter().find(|&known| known as u16 == number)
    }

    /// Replaces `raw` with what `stored` unpacks to, which must be exactly `length` bytes.
    pub(crate) fn unpack(
        self,
        stored: &mut Vec<u8>,
        length: usize,
        raw: &mut Vec<u8>,
    ) -> io::Result<()> {
        match self {
            Self::None => std::mem::swap(stored, raw),
            Self::Zstd => {
                raw.clear();
                raw.reserve(length);
                UNPACKER.with_borrow_mut(|zstd| zstd.decompress_to_buffer(stored, raw))?;
            }
            Self::Bzip2 => {
                raw.clear();
                let decoder = bzip2::bufread::MultiBzDecoder::new(stored.as_slice());
                decoder.take(length as u64 + 1).read_to_end(raw)?;
            }
        }
        if raw.len() != length {
            return Err(io::Error::other(format!("it is not {length} bytes, as its head says")));
        }
        Ok(())
    }
}

type Zstd = zstd::bulk::Compressor<'static>;

fn pack_with(zstd: &mut Zstd, raw: &[u8], level: i32, out: &mut Vec<u8>) -> io::Result<()> {
    out.clear();
    out.reserve(zstd::zstd_safe::compress_bound(raw.len()));
    zstd.set_compression_level(level)?;
    zstd.compress_to_buffer(raw, out).map(drop)
}

/// Threads that each compress a part of a body. Zstandard reads its frames one after another as one.
struct Parts {
    pool: ThreadPool,
    /// With its last output.
    each: Vec<(Zstd, Vec<u8>)>,
}

impl Parts {
    /// `None` with one core, or if there can be no more threads.
    fn start() -> Option<Self> {
        let threads = std::thread::available_parallelism().ok()?.get().min(MOST_THREADS);
        let pool = (threads > 1).then(|| ThreadPoolBuilder::new().num_threads(threads).build())?;
        Some(Self { pool: pool.ok()?, each: (0..threads).map(|_| Default::default()).collect() })
    }

    fn pack(&mut self, raw: &[u8], level: i32, out: &mut Vec<u8>) -> io::Result<()> {
        let size = raw.len().div_ceil(self.each.len().min(raw.len() / LEAST_PART_BYTES));
        let each = &mut self.each[..raw.len().div_ceil(size)];
        let parts = each.par_iter_mut().zip(raw.par_chunks(size));
        self.pool.install(|| {
            parts.try_for_each(|((zstd, out), part)| pack_with(zstd, part, level, out))
        })?;
        out.clear();
        each.iter().for_each(|(_, packed)| out.extend_from_slice(packed));
        Ok(())
    }
}

/// Compresses bodies one after another, with the same memory.
pub(crate) struct Packer {
    pub compression: Compression,
    /// A large body may use several cores.
    pub is_parallel: bool,
    own: Zstd,
    parts: LazyCell<Option<Parts>>,
}

impl Packer {
    pub fn new(compression: Compression) -> Self {
        let (own, parts) = (Zstd::default(), LazyCell::new(Parts::start as _));
        Self { compression, is_parallel: false, own, parts }
    }

    /// Replaces `out` with what `raw` packs to. After [`Compression::None`], store `raw` itself.
    pub fn pack(
        &mut self,
        raw: &[u8],
        is_hasty: bool,
        out: &mut Vec<u8>,
    ) -> io::Result<Compression> {
        let compression = match self.compression {
            Compression::Bzip2 if is_hasty => Compression::Zstd,
            chosen => chosen,
        };
        match compression {
            Compression::None => return Ok(Compression::None),
            Compression::Zstd => {
                let level = if is_hasty { HASTY_ZSTD_LEVEL } else { ZSTD_LEVEL };
                let is_split = self.is_parallel && raw.len() >= 2 * LEAST_PART_BYTES;
                match is_split.then(|| self.parts.as_mut()).flatten() {
                    Some(parts) => parts.pack(raw, level, out)?,
                    None => pack_with(&mut self.own, raw, level, out)?,
                }
            }
            Compression::Bzip2 => {
                // The level is the block size in units of 100 kB, and costs memory to set up.
                let level = bzip2::Compression::new((raw.len() / 100_000 + 1).min(9) as u32);
                out.clear();
                bzip2::bufread::BzEncoder::new(raw, level).read_to_end(out)?;
            }
        }
        Ok(if out.len() < raw.len() { compression } else { Compression::None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_that_is_compressed_in_parts_unpacks_as_one() {
        let mut packer = Packer { is_parallel: true, ..Packer::new(Compression::Zstd) };
        for length in [(1 << 20) + 7, 2 * LEAST_PART_BYTES, 3 * LEAST_PART_BYTES - 1, 1000] {
            let raw = Vec::from_iter((0..length).map(|at| (at / 64 % 251) as u8));
            let (mut stored, mut unpacked) = (Vec::new(), Vec::new());
            let compression = packer.pack(&raw, false, &mut stored).unwrap();
            compression.unpack(&mut stored, length, &mut unpacked).unwrap();
            assert!(compression == Compression::Zstd && unpacked == raw);
        }
    }
}
