//! The compression of one frame's body.

use std::cell::RefCell;
use std::io::{self, Read};
use std::str::FromStr;

/// Speed matters more than size: the writer runs beside the guest.
const ZSTD_LEVEL: i32 = 1;
/// For checkpoints and spools, most of which is never read. It takes half the time.
const HASTY_ZSTD_LEVEL: i32 = -3;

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

/// Compresses bodies one after another, with the same memory.
pub(crate) struct Packer {
    pub compression: Compression,
    zstd: zstd::bulk::Compressor<'static>,
    packed: Vec<u8>,
}

impl Packer {
    pub fn new(compression: Compression) -> io::Result<Self> {
        Ok(Self { compression, zstd: zstd::bulk::Compressor::new(ZSTD_LEVEL)?, packed: Vec::new() })
    }

    /// What to store for `raw`: the bytes themselves, if compression gains nothing.
    pub fn pack<'a>(
        &'a mut self,
        raw: &'a [u8],
        is_hasty: bool,
    ) -> io::Result<(Compression, &'a [u8])> {
        self.packed.clear();
        let compression = match self.compression {
            Compression::Bzip2 if is_hasty => Compression::Zstd,
            chosen => chosen,
        };
        match compression {
            Compression::None => return Ok((Compression::None, raw)),
            Compression::Zstd => {
                self.zstd.set_compression_level(if is_hasty {
                    HASTY_ZSTD_LEVEL
                } else {
                    ZSTD_LEVEL
                })?;
                self.packed.reserve(zstd::zstd_safe::compress_bound(raw.len()));
                self.zstd.compress_to_buffer(raw, &mut self.packed)?;
            }
            Compression::Bzip2 => {
                // The level is the block size in units of 100 kB, and costs memory to set up.
                let level = bzip2::Compression::new((raw.len() / 100_000 + 1).min(9) as u32);
                bzip2::bufread::BzEncoder::new(raw, level).read_to_end(&mut self.packed)?;
            }
        }
        if self.packed.len() >= raw.len() {
            return Ok((Compression::None, raw));
        }
        Ok((compression, &self.packed))
    }
}
