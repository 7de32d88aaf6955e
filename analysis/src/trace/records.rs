//! Writes a replay's trace.

use std::io::{self, Write};
use std::ops::Range;

use pinball_replayer::tool::{Guest, Symbol};
use pinball_replayer::{Error, Session};

use super::{simulator, text};

/// A tool's buffer is passed on once it is this full.
const BATCH: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Champsim,
    Memory,
    Instructions,
}

/// Which instructions are written. An empty list lets all through.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// If `None`, ChampSim records are those of the thread that runs first.
    pub thread: Option<u32>,
    pub images: Vec<String>,
    pub functions: Vec<String>,
    /// Of the data in a memory trace, and of the instruction in any other.
    pub addresses: Option<Range<u64>>,
}

impl Filter {
    pub(super) fn admits_code(&self, guest: &Guest, address: u64) -> bool {
        if self.images.is_empty() && self.functions.is_empty() {
            return true;
        }
        let admits = |symbol: Symbol| {
            let is_image = |name: &String| name.rsplit('/').next() == Some(symbol.image());
            // A C++ name without its parameters stands for every overload.
            let is_function = |name: &String| {
                let rest = symbol.function().strip_prefix(name.as_str());
                rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
            };
            (self.images.is_empty() || self.images.iter().any(is_image))
                && (self.functions.is_empty() || self.functions.iter().any(is_function))
        };
        guest.symbol(address).is_some_and(admits)
    }

    #[inline]
    pub(super) fn admits_bytes(&self, start: u64, size: u64) -> bool {
        let overlaps = |it: &Range<u64>| start < it.end && it.start < start.saturating_add(size);
        self.addresses.as_ref().is_none_or(overlaps)
    }
}

/// What a trace came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// ChampSim records, or lines.
    pub records: u64,
    /// The instructions of other threads than the one that was traced.
    pub left_out: u64,
}

/// Collects records, and keeps the first error of the file.
pub(super) struct Output<'a> {
    pub buffer: Vec<u8>,
    pub bytes: u64,
    pub failure: Option<io::Error>,
    out: &'a mut dyn Write,
    progress: &'a mut dyn FnMut(u64),
}

impl Output<'_> {
    #[inline]
    pub fn drain_if_full(&mut self, count: u64) {
        if self.buffer.len() >= BATCH {
            self.drain();
            (self.progress)(count);
        }
    }

    fn drain(&mut self) {
        if self.failure.is_none() {
            self.failure = self.out.write_all(&self.buffer).err();
        }
        self.bytes += self.buffer.len() as u64;
        self.buffer.clear();
    }

    pub fn finish(&mut self) -> Result<(), Error> {
        self.drain();
        self.failure.take().map_or(Ok(()), |error| Err(Error::Output(error)))
    }
}

/// Traces from where `session` stands to the count `until`, or to the end. `progress` hears counts.
pub fn write(
    session: &mut Session,
    until: Option<u64>,
    format: Format,
    filter: &Filter,
    out: &mut dyn Write,
    progress: &mut dyn FnMut(u64),
) -> Result<Written, Error> {
    let output = Output { buffer: Vec::new(), bytes: 0, failure: None, out, progress };
    match format {
        Format::Champsim => simulator::write(session, until, filter, output),
        Format::Memory | Format::Instructions => {
            text::write(session, until, format, filter, output)
        }
    }
}

/// Keeps `value` under a code's id.
pub(crate) fn keep<T: Default>(table: &mut Vec<T>, id: usize, value: T) {
    table.resize_with(table.len().max(id + 1), T::default);
    table[id] = value;
}
