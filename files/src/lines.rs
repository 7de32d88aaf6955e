//! The one reader of text files.
//!
//! A file may be compressed, start with a byte order mark, and end its lines as any system does.
//! Its [`Limits`] bound the memory and the time that a wrong or hostile file can cost.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use pinball_format::units::{show_count, show_size};

use crate::compression::Compression;
use crate::input_error::InputError;

const BUFFER_BYTES: usize = 1 << 16;

/// The most that a kind of file can hold in real use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// In one line.
    pub line_bytes: u64,
    /// Lines, the empty ones included.
    pub lines: u64,
    /// In all, once it is decompressed.
    pub bytes: u64,
    /// How many times its own size a compressed file may grow to.
    pub expansion: u64,
}

impl Limits {
    /// For tables, configurations and source code.
    pub const SMALL: Self =
        Self { line_bytes: 16 << 20, lines: 1_000_000, bytes: 16 << 20, expansion: u64::MAX };
}

/// Why a file could not be read to its end.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// It cannot be opened.
    #[error("cannot read it: {0}; check the path and the file")]
    Open(io::Error),
    /// The disk or the decompressor failed.
    #[error("cannot read it to its end: {0}; if it is cut short or damaged, copy it again")]
    Broken(io::Error),
    /// See [`Limits::line_bytes`].
    #[error("a line is over the limit of {}; is it the right file?", show_size(*.0))]
    LongLine(u64),
    /// See [`Limits::lines`].
    #[error("it is over the limit of {} lines; is it the right file?", show_count(*.0))]
    ManyLines(u64),
    /// See [`Limits::bytes`].
    #[error("it is over the limit of {}; is it the right file?", show_size(*.0))]
    Large(u64),
    /// See [`Limits::expansion`].
    #[error(
        "it grows past the limit of {} times its size; if it is the right file, decompress it first",
        show_count(*.0)
    )]
    Expands(u64),
}

/// A text file that is read one line at a time.
pub struct Lines {
    text: BufReader<Box<dyn Read>>,
    limits: Limits,
    /// The size of the file. That of a pipe is known only as far as it has been read.
    file_bytes: u64,
    bytes_consumed: Rc<Cell<u64>>,
    text_bytes: u64,
    number: usize,
    line: String,
    /// What ended the current line; `None` if the file did.
    terminator: Option<u8>,
}

struct Counted<R>(R, Rc<Cell<u64>>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|&length| self.1.set(self.1.get() + length as u64))
    }
}

impl Lines {
    /// Stands before the first line.
    pub fn open(path: &Path, limits: Limits) -> Result<Self, ReadError> {
        Self::open_decoded(path, limits).map_err(ReadError::Open)
    }

    fn open_decoded(path: &Path, limits: Limits) -> io::Result<Self> {
        let (mut file, mut start) = (File::open(path)?, Vec::new());
        let (file_bytes, bytes_consumed) = (file.metadata()?.len(), Rc::default());
        (&mut file).take(Compression::MAGIC_BYTES).read_to_end(&mut start)?;
        let compression = Compression::by_magic(&start);
        let stored = Counted(io::Cursor::new(start).chain(file), Rc::clone(&bytes_consumed));
        let bytes = compression.decompress(BufReader::with_capacity(BUFFER_BYTES, stored))?;
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).strip_bom(true);
        Ok(Self {
            text: BufReader::with_capacity(BUFFER_BYTES, Box::new(decoder.build(bytes))),
            limits,
            file_bytes,
            bytes_consumed,
            text_bytes: 0,
            number: 0,
            line: String::new(),
            terminator: None,
        })
    }

    /// Moves to the next line; `false` at the end of the file.
    pub fn advance(&mut self) -> Result<bool, ReadError> {
        let mut line = std::mem::take(&mut self.line).into_bytes();
        line.clear();
        self.number += 1;
        if self.terminator.take() == Some(b'\r') && self.fill()?.starts_with(b"\n") {
            self.text.consume(1);
        }
        while self.terminator.is_none() && !self.fill()?.is_empty() {
            let buffered = self.text.buffer();
            let length = memchr::memchr2(b'\n', b'\r', buffered).unwrap_or(buffered.len());
            line.extend_from_slice(&buffered[..length]);
            self.terminator = buffered.get(length).copied();
            let taken = length + usize::from(self.terminator.is_some());
            self.text.consume(taken);
            self.text_bytes += taken as u64;
            self.check_limits(line.len() as u64)?;
        }
        self.line = String::from_utf8(line).expect("the decoder gives UTF-8");
        Ok(self.terminator.is_some() || !self.line.is_empty())
    }

    fn fill(&mut self) -> Result<&[u8], ReadError> {
        self.text.fill_buf().map_err(ReadError::Broken)
    }

    fn check_limits(&self, line_length: u64) -> Result<(), ReadError> {
        let Limits { line_bytes, lines, bytes, expansion } = self.limits;
        let stored_bytes = self.file_bytes.max(self.bytes_consumed.get());
        if self.text_bytes > bytes {
            Err(ReadError::Large(bytes))
        } else if line_length > line_bytes {
            Err(ReadError::LongLine(line_bytes))
        } else if self.number as u64 > lines {
            Err(ReadError::ManyLines(lines))
        } else if self.text_bytes > stored_bytes.saturating_mul(expansion) {
            Err(ReadError::Expands(expansion))
        } else {
            Ok(())
        }
    }

    /// The current line, without its line end.
    pub fn line(&self) -> &str {
        &self.line
    }

    /// The number of the current line, from 1.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Whether the current line has a line end. The last line of a file that was cut has none.
    pub fn is_terminated(&self) -> bool {
        self.terminator.is_some()
    }
}

/// All the text of a file, with `\n` after every line.
pub fn read_text(file: &Path, limits: Limits) -> Result<String, InputError> {
    let read = || {
        let (mut lines, mut text) = (Lines::open(file, limits)?, String::new());
        while lines.advance()? {
            text.extend([lines.line(), "\n"]);
        }
        Ok::<_, ReadError>(text)
    };
    read().map_err(|error| InputError::whole(file, error))
}
