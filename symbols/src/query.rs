//! What a user asks for by name, and which symbols and inlined calls answer it.

use std::path::Path;

use crate::dwarf::Subroutine;
use crate::names::{Entry, Symbol, Version, split_version};
use crate::spelling::{Name, Role, split_suffix};

/// The endings by which `NAME:12` is a line of a file, and not the twelfth call of a function.
const SOURCE_ENDINGS: &str = "c cc cpp cxx c++ h hh hpp hxx inc inl ipp tcc rs go f for f77 f90 f95 f03 f08 \
    s asm zig d m mm cu y l adb pas swift";

fn is_source(file: &str) -> bool {
    let ending = Path::new(file).extension().unwrap_or_default();
    SOURCE_ENDINGS.split(' ').any(|it| ending.eq_ignore_ascii_case(it))
}

/// The file and the line of `FILE:LINE`.
pub fn source_line(text: &str) -> Option<(&str, u32)> {
    let (file, line) = text.rsplit_once(':')?;
    let file = unquoted(file);
    is_source(file).then_some((file, line.parse().ok()?))
}

fn unquoted(text: &str) -> &str {
    text.strip_prefix('\'').and_then(|it| it.strip_suffix('\'')).unwrap_or(text)
}

/// gdb's `[FILE:]FUNCTION[:LABEL]`. A part may be in quotes, and `*f` is `f`.
pub struct Linespec<'a> {
    pub file: Option<&'a str>,
    pub function: &'a str,
    pub label: Option<&'a str>,
}

impl<'a> Linespec<'a> {
    pub fn new(text: &'a str) -> Self {
        let text = text.strip_prefix('*').unwrap_or(text);
        let in_file = text.split_once(':').filter(|it| is_source(unquoted(it.0)));
        let rest = in_file.map_or(text, |it| it.1);
        let is_word = |it: &str| it.chars().all(|it| it.is_alphanumeric() || it == '_');
        let labelled = rest.rsplit_once(':').filter(|it| !it.0.ends_with(':') && is_word(it.1));
        Self {
            file: in_file.map(|it| unquoted(it.0)),
            function: unquoted(labelled.map_or(rest, |it| it.0)),
            label: labelled.map(|it| it.1),
        }
    }
}

/// A function's name, as a user has written it.
pub struct Query<'a> {
    /// Without its version.
    text: &'a str,
    version: Option<&'a str>,
    name: Name,
}

impl<'a> Query<'a> {
    pub fn new(text: &'a str) -> Self {
        let (text, version) = split_version(text);
        Self { text, version, name: Name::parse(text) }
    }

    /// Whether it asks for more than the symbols of just that name.
    pub fn is_broad(&self) -> bool {
        !self.name.is_absolute && self.version.is_none()
    }

    /// Whether it names the function from which a symbol was made.
    pub fn names(&self, symbol: &str) -> bool {
        let stem = split_suffix(symbol).0;
        stem == self.text
            || stem.contains(self.name.telltale()) && self.name.matches(&Name::of_symbol(stem))
    }

    /// Whether it names a piece as the demangler shows it: `f(int) [clone .cold]`.
    fn names_piece(&self, symbol: &str) -> bool {
        let suffix = &symbol[split_suffix(symbol).0.len()..];
        let (stem, role) = split_suffix(self.text);
        match self.text.split_once("[clone") {
            Some((_, asked)) => {
                asked.replace("[clone", "").replace([' ', ']'], "") == suffix && self.names(symbol)
            }
            None => {
                role != Role::Entry
                    && &self.text[stem.len()..] == suffix
                    && Self::new(stem).names(symbol)
            }
        }
    }

    /// Where calls of the function begin. Each call passes just one of these places.
    pub fn find(&self, symbols: &[Symbol], subroutines: &[Subroutine]) -> Vec<Entry> {
        let has_version = |symbol: &&Symbol| match (&symbol.version, self.version) {
            (Version::Stub, asked) => asked == Some("plt"),
            (_, None) => true,
            (Version::Named(own), Some(asked)) => own == asked,
            (Version::None, Some(_)) => false,
        };
        let is_piece = self.text.contains("[clone") || split_suffix(self.text).1 != Role::Entry;
        let (mut entries, mut remainders) = (Vec::new(), Vec::new());
        let telltale = if is_piece { "" } else { self.name.telltale() };
        for symbol in symbols.iter().filter(|it| it.name.contains(telltale)).filter(has_version) {
            match split_suffix(&symbol.name).1 {
                _ if symbol.name == self.text => entries.push(symbol.entry),
                _ if is_piece => {
                    entries.extend(self.names_piece(&symbol.name).then_some(symbol.entry))
                }
                Role::Entry if self.names(&symbol.name) => entries.push(symbol.entry),
                Role::Remainder if self.names(&symbol.name) => remainders.push(symbol.entry),
                _ => {}
            }
        }
        let described =
            subroutines.iter().filter(|it| !is_piece && it.label.is_none() && self.names(&it.name));
        entries.extend(described.map(|it| Entry {
            address: it.address,
            is_resolver: false,
            is_inlined: it.is_inlined,
        }));
        if entries.is_empty() && self.is_broad() {
            remainders.extend(fortran_procedure(symbols, self.text));
        }
        if entries.is_empty() { remainders } else { entries }
    }
}

/// Fortran ignores case, and appends `_` to a procedure outside any module.
fn fortran_procedure(symbols: &[Symbol], text: &str) -> Vec<Entry> {
    if !symbols.iter().any(|it| it.name.starts_with("_gfortran_") || it.name.contains("_MOD_")) {
        return Vec::new();
    }
    let lower = text.to_lowercase();
    let (query, external) = (Query::new(&lower), format!("{lower}_"));
    let is_meant =
        |it: &&Symbol| it.name == external || it.name.contains("_MOD_") && query.names(&it.name);
    symbols
        .iter()
        .filter(|it| it.version != Version::Stub)
        .filter(is_meant)
        .map(|it| it.entry)
        .collect()
}
