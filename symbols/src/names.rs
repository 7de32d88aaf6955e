//! The symbols of code, and the spellings by which a user may ask for one.

use std::borrow::Cow;

use object::elf::STT_GNU_IFUNC;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use crate::Elf;

/// Where a named function begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub address: u64,
    /// The name is an indirect function, as `memcpy` is in glibc. The code here runs when the name
    /// is bound, and returns the address that calls will go to.
    pub is_resolver: bool,
}

pub struct Symbol {
    /// Mangled, with no version.
    pub name: String,
    pub version: Version,
    pub entry: Entry,
    /// 0 for a label, which does not say where it ends.
    pub size: u64,
    pub is_local: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Version {
    None,
    Named(String),
    /// Not the function but a stub that jumps to it.
    Stub,
}

impl Symbol {
    /// Of several names for one address, the least by this is the one that users know.
    pub fn rank(&self) -> impl Ord {
        let underscores = self.name.bytes().take_while(|&byte| byte == b'_').count();
        (self.size == 0, underscores, self.is_local, self.name.len(), self.name.as_str())
    }
}

/// The functions and labels of code in `.symtab` and `.dynsym`.
pub fn read(elf: &Elf) -> Vec<Symbol> {
    let versions = elf.elf_section_table().versions(LittleEndian, elf.data()).ok().flatten();
    let dynamic = elf.dynamic_symbols().map(|symbol| {
        let version = versions.as_ref().and_then(|table| {
            table.version(table.version_index(LittleEndian, symbol.index()).index()).ok()?
        });
        (symbol, version.map(|version| String::from_utf8_lossy(version.name()).into_owned()))
    });
    let all = elf.symbols().map(|symbol| (symbol, None)).chain(dynamic);
    all.filter_map(|(symbol, version)| {
        let section = elf.section_by_index(symbol.section_index()?).ok()?;
        let is_code = matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Unknown)
            && section.kind() == SectionKind::Text;
        let full = String::from_utf8_lossy(symbol.name_bytes().ok()?);
        let (name, own_version) = split_version(&full);
        (is_code && !name.is_empty()).then(|| Symbol {
            name: name.into(),
            version: own_version.map(Into::into).or(version).map_or(Version::None, Version::Named),
            entry: Entry {
                address: symbol.address(),
                is_resolver: symbol.elf_symbol().st_type() == STT_GNU_IFUNC,
            },
            size: symbol.size(),
            is_local: symbol.is_local(),
        })
    })
    .collect()
}

fn split_version(name: &str) -> (&str, Option<&str>) {
    match name.split_once('@') {
        Some((name, version)) => (name, Some(version.trim_start_matches('@'))),
        None => (name, None),
    }
}

/// A name of C++ or Rust as its source spells it; any other as it is.
pub fn demangle(name: &str) -> Cow<'_, str> {
    // The C++ demangler would read a C function called `f` as the type `float`.
    if name.starts_with("_Z") || name.starts_with("_R") {
        addr2line::demangle_auto(name.into(), None)
    } else {
        name.into()
    }
}

pub fn find(symbols: &[Symbol], query: &str) -> Vec<Entry> {
    let (name, version) = split_version(query);
    let wanted = without_blanks(name);
    let word = telltale_word(name);
    let matches = |symbol: &&Symbol| {
        let right_version = match (&symbol.version, version) {
            (Version::Stub, asked) => asked == Some("plt"),
            (_, None) => true,
            (Version::Named(own), Some(asked)) => own == asked,
            (Version::None, Some(_)) => false,
        };
        right_version
            && (symbol.name == name
                || symbol.name.contains(word) && spells(&demangle(&symbol.name), &wanted))
    };
    symbols.iter().filter(matches).map(|symbol| symbol.entry).collect()
}

/// A word that the mangled name must hold too, which saves demangling all the others.
fn telltale_word(name: &str) -> &str {
    let path = name.split(['(', '<', '[']).next().unwrap_or("");
    let word = path.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or("");
    // Operators and the common classes of `std` are mangled to two letters.
    if path.contains("operator") || path.contains("std::") { "" } else { word }
}

/// Whether `wanted` is `demangled`, less perhaps its parameters, return type and template arguments.
fn spells(demangled: &str, wanted: &str) -> bool {
    if without_blanks(demangled) == wanted {
        return true;
    }
    // A part that the compiler split off, such as the cold path, is not the function's entry.
    if demangled.contains("[clone") {
        return false;
    }
    let through_parameters = demangled.rfind(')').map_or(demangled, |end| &demangled[..=end]);
    let path = without_last_group(through_parameters, '(', ')');
    let bare = without_last_group(path, '<', '>');
    let start = if bare.len() < path.len() { after_return_type(bare) } else { 0 };
    [demangled, path, bare].iter().any(|spelling| without_blanks(&spelling[start..]) == wanted)
}

fn without_last_group(text: &str, open: char, close: char) -> &str {
    let mut depth = 0;
    let opening = text.char_indices().rev().find(|&(_, character)| {
        depth += i32::from(character == close) - i32::from(character == open);
        depth == 0
    });
    opening.filter(|&(_, found)| found == open).map_or(text, |(index, _)| &text[..index])
}

/// Only the name of a template has a return type.
fn after_return_type(name: &str) -> usize {
    let path = name.split("operator").next().unwrap_or(name);
    let mut depth = 0;
    let blank = path.char_indices().rev().find(|&(_, character)| {
        depth += i32::from(">)".contains(character)) - i32::from("<(".contains(character));
        depth == 0 && character == ' '
    });
    blank.map_or(0, |(index, _)| index + 1)
}

fn without_blanks(text: &str) -> String {
    text.split_whitespace().collect()
}
