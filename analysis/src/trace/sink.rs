//! An output that compresses on all cores.
//!
//! ChampSim's reader does not go past the end of the first xz, gzip or bzip2 stream. So each of
//! these is one stream, and not the row of streams that parallel compressors commonly write.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use flate2::Crc;
use flate2::write::DeflateEncoder;
use liblzma::stream::{Check, MtStreamBuilder};
use liblzma::write::XzEncoder;

use super::bzip2_stream::{self, Block, Joiner};
use super::pool::Pool;

const CHUNK: usize = 1 << 20;
/// The highest preset with the fast match finder. Higher ones take many times as long on traces.
const XZ_PRESET: u32 = 3;
/// A thread of xz takes some 70 MB.
const MAX_THREADS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Xz,
    Gzip,
    Bzip2,
    Zstd,
}

impl Compression {
    /// Goes by the ending.
    pub fn of(file: &Path) -> Self {
        match file.extension().unwrap_or_default().as_encoded_bytes() {
            b"xz" => Self::Xz,
            b"gz" => Self::Gzip,
            b"bz2" => Self::Bzip2,
            b"zst" => Self::Zstd,
            _ => Self::None,
        }
    }

    /// What to tell someone who asks for a ChampSim trace in this form.
    pub fn champsim_warning(self) -> Option<&'static str> {
        (self == Self::Zstd)
            .then_some("ChampSim does not read .zst and takes it for raw records; use .xz")
    }
}

/// The output is whole only after [`Sink::finish`].
pub struct Sink(Box<dyn Stream>);

trait Stream: Write + Send {
    fn finish(self: Box<Self>) -> io::Result<()>;
}

impl Sink {
    pub fn new(out: impl Write + Send + 'static, compression: Compression) -> io::Result<Self> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        Ok(Self(match compression {
            Compression::None => Box::new(BufWriter::with_capacity(1 << 16, out)),
            Compression::Xz => {
                let mut builder = MtStreamBuilder::new();
                builder.threads(threads as u32).preset(XZ_PRESET).check(Check::Crc64);
                Box::new(XzEncoder::new_stream(out, builder.encoder()?))
            }
            Compression::Gzip => Box::new(Chunked::<_, Gzip>::new(out, threads)?),
            Compression::Bzip2 => Box::new(Chunked::<_, Joiner>::new(out, threads)?),
            Compression::Zstd => Box::new(Chunked::<_, Zstd>::new(out, threads)?),
        }))
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.finish()
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl<W: Write + Send> Stream for BufWriter<W> {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.flush()
    }
}

impl<W: Write + Send> Stream for XzEncoder<W> {
    fn finish(self: Box<Self>) -> io::Result<()> {
        XzEncoder::finish(*self)?.flush()
    }
}

/// A format whose pieces can be compressed apart.
trait Codec: Default + Send {
    type Piece: Send + 'static;
    const CHUNK: usize;
    const HEADER: &[u8];
    fn compress(chunk: &[u8]) -> io::Result<Self::Piece>;
    fn join(&mut self, piece: Self::Piece) -> Vec<u8>;
    fn end(&mut self) -> io::Result<Vec<u8>>;
}

struct Chunked<W, C: Codec> {
    out: W,
    codec: C,
    chunk: Vec<u8>,
    pool: Pool<C::Piece>,
}

impl<W: Write, C: Codec> Chunked<W, C> {
    fn new(mut out: W, threads: usize) -> io::Result<Self> {
        out.write_all(C::HEADER)?;
        let pool = Pool::new(threads, C::compress)?;
        Ok(Self { out, codec: C::default(), chunk: Vec::with_capacity(C::CHUNK), pool })
    }

    fn submit(&mut self) -> io::Result<()> {
        let chunk = std::mem::replace(&mut self.chunk, Vec::with_capacity(C::CHUNK));
        match self.pool.submit(chunk)? {
            Some(piece) => self.out.write_all(&self.codec.join(piece)),
            None => Ok(()),
        }
    }
}

impl<W: Write, C: Codec> Write for Chunked<W, C> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == C::CHUNK {
            self.submit()?;
        }
        let taken = bytes.len().min(C::CHUNK - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.chunk.is_empty() {
            self.submit()?;
        }
        while let Some(piece) = self.pool.oldest()? {
            self.out.write_all(&self.codec.join(piece))?;
        }
        self.out.flush()
    }
}

impl<W: Write + Send, C: Codec> Stream for Chunked<W, C> {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.flush()?;
        self.out.write_all(&self.codec.end()?)?;
        self.out.flush()
    }
}

#[derive(Default)]
struct Gzip(Crc);

impl Codec for Gzip {
    type Piece = (Vec<u8>, Crc);
    const CHUNK: usize = CHUNK;
    /// Deflate, with no name and no time, made on Unix.
    const HEADER: &[u8] = &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3];

    fn compress(chunk: &[u8]) -> io::Result<Self::Piece> {
        let mut encoder = DeflateEncoder::new(Vec::new(), flate2::Compression::default());
        encoder.write_all(chunk)?;
        let mut crc = Crc::new();
        crc.update(chunk);
        // This ends on a whole byte, and leaves the stream open.
        Ok((encoder.flush_finish()?, crc))
    }

    fn join(&mut self, (bytes, crc): Self::Piece) -> Vec<u8> {
        self.0.combine(&crc);
        bytes
    }

    fn end(&mut self) -> io::Result<Vec<u8>> {
        let empty_last_block = [3, 0];
        Ok([&empty_last_block[..], &self.0.sum().to_le_bytes(), &self.0.amount().to_le_bytes()]
            .concat())
    }
}

impl Codec for Joiner {
    type Piece = Block;
    const CHUNK: usize = bzip2_stream::MAX_CHUNK;
    const HEADER: &[u8] = bzip2_stream::HEADER;

    fn compress(chunk: &[u8]) -> io::Result<Block> {
        bzip2_stream::compress(chunk)
    }

    fn join(&mut self, block: Block) -> Vec<u8> {
        Joiner::join(self, &block)
    }

    fn end(&mut self) -> io::Result<Vec<u8>> {
        Ok(Joiner::end(self))
    }
}

#[derive(Default)]
struct Zstd;

impl Codec for Zstd {
    type Piece = Vec<u8>;
    const CHUNK: usize = 4 * CHUNK;
    const HEADER: &[u8] = &[];

    fn compress(chunk: &[u8]) -> io::Result<Vec<u8>> {
        zstd::bulk::compress(chunk, zstd::DEFAULT_COMPRESSION_LEVEL)
    }

    fn join(&mut self, frame: Vec<u8>) -> Vec<u8> {
        frame
    }

    /// An empty frame, so that even an empty output is a zstd file.
    fn end(&mut self) -> io::Result<Vec<u8>> {
        Self::compress(&[])
    }
}
