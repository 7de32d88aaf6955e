//! The symbols of code in an ELF file.

use object::elf::{SHF_EXECINSTR, STT_GNU_IFUNC};
use object::{LittleEndian, Object, ObjectSymbol, SymbolKind};

use crate::Elf;

/// Where a named function begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub address: u64,
    /// The name is an indirect function, as `memcpy` is in glibc. The code here runs when the name
    /// is bound, and returns the address that calls will go to.
    pub is_resolver: bool,
    /// The code lies inside a caller, so no call leads to it and it has no arguments in registers.
    pub is_inlined: bool,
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
        // In a separate debug file, the sections of code have their flags but no bytes.
        let is_code = matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Unknown)
            && section.elf_section_header().sh_flags.get(LittleEndian).contains(SHF_EXECINSTR);
        let full = String::from_utf8_lossy(symbol.name_bytes().ok()?);
        let (name, own_version) = split_version(&full);
        (is_code && !name.is_empty()).then(|| Symbol {
            name: name.into(),
            version: own_version.map(Into::into).or(version).map_or(Version::None, Version::Named),
            entry: Entry {
                address: symbol.address(),
                is_resolver: symbol.elf_symbol().st_type() == STT_GNU_IFUNC,
                is_inlined: false,
            },
            size: symbol.size(),
            is_local: symbol.is_local(),
        })
    })
    .collect()
}

pub fn split_version(name: &str) -> (&str, Option<&str>) {
    match name.split_once('@') {
        Some((name, version)) => (name, Some(version.trim_start_matches('@'))),
        None => (name, None),
    }
}
