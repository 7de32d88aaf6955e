//! One ELF file. Its addresses are the linker's, before any load bias.

use std::ops::Range;

use object::{Object, ObjectSegment};

use crate::functions::{Function, Functions};
use crate::lines::{Lines, SourceLine};
use crate::names::{self, Entry, Symbol};
use crate::{Elf, plt};

const PAGE: u64 = 4096;
/// A larger file is taken for data, and has no symbols.
pub const MOST_IMAGE_BYTES: u64 = 4 << 30;

#[derive(Debug, thiserror::Error)]
#[error("{name} is not a 64-bit ELF file: {cause}")]
pub struct NotElf {
    name: String,
    cause: object::Error,
}

/// The part of a loaded segment that comes from the file.
pub(crate) struct Segment {
    pub addresses: Range<u64>,
    pub offset: u64,
    pub executable: bool,
}

pub struct Image {
    name: String,
    /// In ascending order.
    segments: Vec<Segment>,
    symbols: Vec<Symbol>,
    functions: Functions,
    lines: Lines,
}

impl Image {
    /// Parts of the file may be zeros. A table that is damaged is left out, and the rest is used.
    pub fn parse(name: &str, bytes: Vec<u8>) -> Result<Self, NotElf> {
        let elf = Elf::parse(&*bytes).map_err(|cause| NotElf { name: name.into(), cause })?;
        let segments = segments(&elf);
        let mut symbols = names::read(&elf);
        symbols.extend(plt::stubs(&elf, &symbols));
        let base = segments.first().map_or(0, |first| first.addresses.start / PAGE * PAGE);
        let functions = Functions::new(&elf, &segments, &symbols, name, base);
        let lines = Lines::new(Lines::are_in(&elf).then_some(bytes));
        Ok(Self { name: name.into(), segments, symbols, functions, lines })
    }

    /// Stands in for a file that cannot be read or is not ELF: all of it is one function.
    pub(crate) fn opaque(name: &str) -> Self {
        Self {
            name: name.into(),
            segments: vec![Segment { addresses: 0..u64::MAX, offset: 0, executable: true }],
            symbols: Vec::new(),
            functions: Functions::whole_file(name),
            lines: Lines::new(None),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The lowest page. The offset in `image+0xOFFSET` counts from here.
    pub fn base(&self) -> u64 {
        self.segments.first().map_or(0, |first| first.addresses.start / PAGE * PAGE)
    }

    pub fn functions(&self) -> &[Function] {
        self.functions.all()
    }

    /// An index into [`Image::functions`]. All code has one, if only named `image+0xOFFSET`.
    pub fn function_at(&self, address: u64) -> Option<usize> {
        self.functions.at(address)
    }

    pub(crate) fn extent_at(&self, address: u64) -> Option<&Range<u64>> {
        self.functions.extent(address)
    }

    /// Within inlined code, the line of what was inlined.
    pub fn line_at(&self, address: u64) -> Option<SourceLine<'_>> {
        self.lines.at(address)
    }

    /// The code that `name` stands for: `malloc`, `memcpy@GLIBC_2.14`, `puts@plt`, `_ZN1a1fEi`,
    /// `a::f(int)`, `a::f` (every overload) or `libc.so.6+0x1234`.
    pub fn find(&self, name: &str) -> Vec<Entry> {
        let mut entries = names::find(&self.symbols, name);
        let offset = name.strip_prefix(&self.name).and_then(|rest| rest.strip_prefix("+0x"));
        let address = offset.and_then(|hex| u64::from_str_radix(hex, 16).ok());
        let address = address.and_then(|offset| self.base().checked_add(offset));
        entries.extend(address.map(|address| Entry { address, is_resolver: false }));
        entries.sort();
        entries.dedup_by_key(|entry| entry.address);
        entries
    }

    /// The address of the first byte that is loaded.
    pub(crate) fn first_address(&self) -> Option<u64> {
        self.segments.first().map(|first| first.addresses.start)
    }

    pub(crate) fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let address = segment.addresses.start.checked_add(offset.checked_sub(segment.offset)?);
            address.filter(|address| segment.addresses.contains(address))
        })
    }

    /// Where the file has what is loaded at `address`.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| segment.addresses.contains(&address))?;
        segment.offset.checked_add(address - segment.addresses.start)
    }
}

fn segments(elf: &Elf) -> Vec<Segment> {
    let mut segments = Vec::from_iter(elf.segments().map(|segment| {
        let (offset, size) = segment.file_range();
        let addresses = segment.address()..segment.address().saturating_add(size);
        Segment { addresses, offset, executable: segment.permissions().executable() }
    }));
    segments.sort_by_key(|segment| segment.addresses.start);
    segments
}
