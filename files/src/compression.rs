//! The compressed formats that we read and write. Whatever we write, we can read again.
//!
//! ChampSim stops at the end of the first xz, gzip or bzip2 stream. So each output is one stream,
//! and not the row of streams that many parallel compressors write.

use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use gzp::deflate::Gzip;
use gzp::par::compress::{ParCompress, ParCompressBuilder};
use gzp::{GzpError, ZWriter};
use liblzma::stream::{CONCATENATED, Check, MtStreamBuilder, Stream};
use liblzma::write::XzEncoder;

/// The highest preset with the fast match finder. Higher ones take many times as long on traces.
const XZ_PRESET: u32 = 3;
/// Four times what a file from `xz -9` needs to be read.
const MOST_XZ_MEMORY: u64 = 260 << 20;
/// A thread of xz takes some 70 MB.
const MOST_THREADS: usize = 16;
const GZIP_CHUNK_BYTES: usize = 1 << 20;

/// How a file is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// It is not.
    None,
    /// `.xz`
    Xz,
    /// `.gz`
    Gzip,
    /// `.bz2`
    Bzip2,
    /// `.zst`
    Zstd,
}

impl Compression {
    /// The format that a file's ending asks for.
    pub fn of(file: &Path) -> Self {
        match &file.extension().unwrap_or_default().as_encoded_bytes().to_ascii_lowercase()[..] {
            b"xz" => Self::Xz,
            b"gz" => Self::Gzip,
            b"bz2" => Self::Bzip2,
            b"zst" => Self::Zstd,
            _ => Self::None,
        }
    }

    /// How many bytes [`Self::by_magic`] needs.
    pub(crate) const MAGIC_BYTES: u64 = 6;

    /// The format of a file that starts with these bytes. A pipe has no ending to go by.
    pub(crate) fn by_magic(start: &[u8]) -> Self {
        match start {
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [0x1f, 0x8b, ..] => Self::Gzip,
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, ..] => Self::Bzip2,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Zstd,
            _ => Self::None,
        }
    }

    /// The contents of `source`, through all of its streams.
    pub(crate) fn decompress(self, source: impl BufRead + 'static) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::None => Box::new(source),
            Self::Xz => {
                let stream = Stream::new_stream_decoder(MOST_XZ_MEMORY, CONCATENATED)?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(source, stream))
            }
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(source)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(source)?),
        })
    }
}

type Target = Box<dyn Write + Send>;

/// Compresses what is written to it, on all cores unless the format is bzip2. The output is whole
/// only after [`Self::finish`].
pub struct Compressor(Encoder);

enum Encoder {
    Plain(Target),
    Xz(XzEncoder<Target>),
    Gzip(ParallelGzip),
    Bzip2(bzip2::write::BzEncoder<Target>),
    Zstd(zstd::Encoder<'static, Target>),
}

impl Compressor {
    /// Starts a stream on `out`.
    pub fn new(out: impl Write + Send + 'static, compression: Compression) -> io::Result<Self> {
        let out: Target = Box::new(out);
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        Ok(Self(match compression {
            Compression::None => Encoder::Plain(out),
            Compression::Xz => {
                let mut builder = MtStreamBuilder::new();
                builder.threads(threads as u32).preset(XZ_PRESET).check(Check::Crc64);
                Encoder::Xz(XzEncoder::new_stream(out, builder.encoder()?))
            }
            Compression::Gzip => {
                let builder = ParCompressBuilder::new()
                    .compression_level(gzp::Compression::default())
                    .num_threads(threads)
                    .and_then(|builder| builder.buffer_size(GZIP_CHUNK_BYTES));
                Encoder::Gzip(ParallelGzip(Some(builder.map_err(to_io)?.from_writer(out))))
            }
            Compression::Bzip2 => {
                Encoder::Bzip2(bzip2::write::BzEncoder::new(out, bzip2::Compression::best()))
            }
            Compression::Zstd => {
                let mut encoder = zstd::Encoder::new(out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.multithread(threads as u32)?;
                encoder.include_checksum(true)?;
                Encoder::Zstd(encoder)
            }
        }))
    }

    /// Ends the stream.
    pub fn finish(self) -> io::Result<()> {
        let mut out = match self.0 {
            Encoder::Plain(out) => out,
            Encoder::Xz(encoder) => encoder.finish()?,
            Encoder::Gzip(mut encoder) => encoder.finish()?,
            Encoder::Bzip2(encoder) => encoder.finish()?,
            Encoder::Zstd(encoder) => encoder.finish()?,
        };
        out.flush()
    }
}

impl Write for Compressor {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Encoder::Plain(out) => out.write(bytes),
            Encoder::Xz(encoder) => encoder.write(bytes),
            Encoder::Gzip(encoder) => encoder.write(bytes),
            Encoder::Bzip2(encoder) => encoder.write(bytes),
            Encoder::Zstd(encoder) => encoder.write(bytes),
        }
    }

    /// Half a compressed stream is of no use to anyone, so only plain output is flushed.
    fn flush(&mut self) -> io::Result<()> {
        match &mut self.0 {
            Encoder::Plain(out) => out.flush(),
            _ => Ok(()),
        }
    }
}

/// gzp panics if it is used after an error, or meets one while it is dropped. This is `None` then.
struct ParallelGzip(Option<ParCompress<'static, Gzip, Target>>);

impl ParallelGzip {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(bytes);
        written.inspect_err(|_| self.0 = None)
    }

    fn finish(&mut self) -> io::Result<Target> {
        self.0.take().ok_or(io::ErrorKind::BrokenPipe)?.finish().map_err(to_io)
    }
}

impl Drop for ParallelGzip {
    fn drop(&mut self) {
        // The output is being given up, so its errors matter to nobody.
        let _ = self.finish();
    }
}

fn to_io(error: GzpError) -> io::Error {
    match error {
        GzpError::Io(error) => error,
        other => io::Error::other(other),
    }
}
