//! One ELF file. Its addresses are the linker's, before any load bias.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use object::{Object, ObjectSegment};

use crate::debug_file::{DebugFile, mini_debug_info};
use crate::dwarf::{Dwarf, Inlined, SourceLine};
use crate::functions::{Function, Functions};
use crate::names::{self, Entry, Symbol};
use crate::query::{Linespec, Query, source_line};
use crate::spelling::{Name, Role, demangle, split_suffix};
use crate::unwind::UnwindTable;
use crate::variables::Variables;
use crate::{Elf, plt};

const PAGE: u64 = 4096;
/// From 0 to 1: how like a query a name must be in order to be suggested.
const LEAST_LIKENESS: f64 = 0.6;
/// A larger file is taken for data, and has no symbols.
pub const MOST_IMAGE_BYTES: u64 = 4 << 30;

#[derive(Debug, thiserror::Error)]
#[error("{name} is not a 64-bit ELF file: {cause}")]
pub struct NotElf {
    name: String,
    cause: object::Error,
}

/// The part of a loaded segment that comes from the file.
struct Segment {
    addresses: Range<u64>,
    offset: u64,
    executable: bool,
}

pub struct Image {
    name: String,
    /// In ascending order.
    segments: Vec<Segment>,
    /// By address.
    symbols: Vec<Symbol>,
    functions: Functions,
    pub(crate) variables: Variables,
    pub(crate) unwind: UnwindTable,
    dwarf: Dwarf,
}

impl Image {
    /// Parts of the file may be zeros. A table that is damaged is left out, and the rest is used.
    /// `path` is where it lay, which is where its separate debug file may be.
    pub fn parse(path: &str, bytes: Vec<u8>) -> Result<Self, NotElf> {
        let name = file_name(path);
        let elf = Elf::parse(&*bytes).map_err(|cause| NotElf { name: name.into(), cause })?;
        let segments = segments(&elf);
        let mut symbols = names::read(&elf);
        let has_dwarf = Dwarf::is_in(&elf);
        let separate = if has_dwarf { None } else { DebugFile::find(Path::new(path), &bytes) };
        let mini = separate.is_none().then(|| mini_debug_info(&elf)).flatten();
        let more = separate.as_ref().map(|file| &file.bytes).or(mini.as_ref());
        let more = more.and_then(|bytes| Elf::parse(&**bytes).ok());
        symbols.extend(more.iter().flat_map(names::read));
        let (mut variables, unwind) = (Variables::default(), UnwindTable::new(&elf));
        more.iter().for_each(|more| variables.add_from(more));
        variables.add_from(&elf);
        symbols.extend(plt::stubs(&elf, &symbols));
        symbols.sort_by_key(|symbol| symbol.entry.address);
        let base = segments.first().map_or(0, |first| first.addresses.start / PAGE * PAGE);
        let executable = segments.iter().filter(|it| it.executable).map(|it| it.addresses.clone());
        let functions = Functions::new(&elf, executable, &symbols, &unwind, name, base);
        let dwarf =
            Dwarf::new(separate.or(has_dwarf.then(|| DebugFile { path: path.into(), bytes })));
        Ok(Self { name: name.into(), segments, symbols, functions, variables, unwind, dwarf })
    }

    /// Stands in for a file that cannot be read or is not ELF: all of it is one function.
    pub(crate) fn opaque(path: &str) -> Self {
        let name = file_name(path);
        Self {
            name: name.into(),
            segments: vec![Segment { addresses: 0..u64::MAX, offset: 0, executable: true }],
            symbols: Vec::new(),
            functions: Functions::whole_file(name),
            variables: Variables::default(),
            unwind: UnwindTable::default(),
            dwarf: Dwarf::default(),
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
        self.dwarf.line_at(address)
    }

    /// The inlined calls that hold `address`, the innermost first.
    pub fn inlined_at(&self, address: u64) -> Vec<Inlined<'_>> {
        self.dwarf.inlined_at(address)
    }

    /// Where the runs of `name` begin. It may be `malloc`, `memcpy@GLIBC_2.14`, `puts@plt`,
    /// `_ZN1a1fEi`, `a::f(int)`, `f.cold`, `main.c:12`, `main.c:f`, `f:label` or `libc.so.6+0x1234`. A plain `f` is every
    /// function of that name in any scope, with its overloads, clones and inlined copies; `::f` is
    /// only the one outside all scopes, and only where it is called.
    pub fn find(&self, name: &str) -> Vec<Entry> {
        let entry = |address| Entry { address, is_resolver: false, is_inlined: false };
        if let Some((file, line)) = source_line(name) {
            return self
                .line_starts(file, line)
                .map(|it| Entry { is_inlined: true, ..entry(it) })
                .collect();
        }
        let Linespec { file, function: name, label } = Linespec::new(name);
        let query = Query::new(name);
        // The loader has inline functions of its own called `malloc` and the like, which nobody means.
        let subroutines = if query.is_broad() && !self.name.starts_with("ld-linux") {
            self.dwarf.subroutines()
        } else {
            &[]
        };
        let mut entries = match label {
            None => query.find(&self.symbols, subroutines),
            Some(_) => (subroutines.iter())
                .filter(|it| it.label.as_deref() == label && query.names(&it.name))
                .map(|it| Entry { is_inlined: true, ..entry(it.address) })
                .collect(),
        };
        entries.retain(|it| self.is_code(it.address) && self.is_from(it.address, file));
        let offset = name.strip_prefix(&self.name).and_then(|rest| rest.strip_prefix("+0x"));
        let offset = offset.and_then(|hex| u64::from_str_radix(hex, 16).ok());
        entries.extend(offset.and_then(|offset| self.base().checked_add(offset)).map(entry));
        entries.sort_by_key(|it| (it.address, !it.is_resolver, it.is_inlined));
        entries.dedup_by_key(|it| it.address);
        entries
    }

    fn is_code(&self, address: u64) -> bool {
        address != 0
            && self.segments.iter().any(|it| it.executable && it.addresses.contains(&address))
    }

    /// Whether the code, or a call that is inlined there, is written in `file`, if one is given.
    fn is_from(&self, address: u64, file: Option<&str>) -> bool {
        file.is_none_or(|file| {
            let calls = self.inlined_at(address).into_iter().filter_map(|it| it.call);
            calls.chain(self.line_at(address)).any(|it| Path::new(it.file).ends_with(file))
        })
    }

    /// A line's first statement in each function or inlined call that has code of it.
    fn line_starts(&self, file: &str, line: u32) -> impl Iterator<Item = u64> {
        let mut starts = BTreeMap::new();
        for address in self.dwarf.statements(file, line, |address| self.is_code(address)) {
            let symbol = self.function_at(address).map_or("", |it| &self.functions()[it].symbol);
            // A cold path is the same call as the rest of its function.
            let is_cold = split_suffix(symbol).1 == Role::Piece && symbol.contains(".cold");
            let function = symbol.split(".cold").next();
            let first =
                starts.entry((function, self.inlined_at(address))).or_insert((is_cold, address));
            *first = (is_cold, address).min(*first);
        }
        starts.into_values().map(|(_, address)| address)
    }

    /// Whether the code at `address` belongs to a function of this name, or is of this `FILE:LINE`.
    /// Clones, cold paths, parallel regions and inlined copies belong to their function.
    pub fn is_of(&self, address: u64, name: &str) -> bool {
        if let Some((file, line)) = source_line(name) {
            return self
                .line_at(address)
                .is_some_and(|it| it.line == line && Path::new(it.file).ends_with(file));
        }
        let Linespec { file, function: name, label } = Linespec::new(name);
        let function =
            self.function_at(address).filter(|_| label.is_none() && self.is_from(address, file));
        let (query, Some(function)) = (Query::new(name), function) else {
            return false;
        };
        let function = &self.functions()[function];
        let first = self.symbols.partition_point(|it| it.entry.address < function.address);
        let mut own =
            self.symbols[first..].iter().take_while(|it| it.entry.address == function.address);
        function.name() == name
            || !function.is_stub && own.any(|it| it.name == name || query.names(&it.name))
            || query.is_broad()
                && self.inlined_at(address).iter().any(|it| query.names(&it.function))
    }

    /// The functions whose own word is like that of `name`, each with how alike they are.
    pub(crate) fn similar(&self, name: &str) -> Vec<(f64, String)> {
        let wanted = Name::parse(name).word().to_lowercase();
        let inlined = self.dwarf.subroutines().iter().map(|it| &*it.name);
        let all = BTreeSet::from_iter(self.symbols.iter().map(|it| &*it.name).chain(inlined));
        let likeness = |symbol| {
            let word = Name::of_symbol(symbol).word().to_lowercase();
            (strsim::normalized_damerau_levenshtein(&wanted, &word), symbol)
        };
        let alike =
            all.into_iter().map(likeness).filter(|&(likeness, _)| likeness >= LEAST_LIKENESS);
        alike
            .map(|(likeness, symbol)| (likeness, demangle(split_suffix(symbol).0).into()))
            .collect()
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

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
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
