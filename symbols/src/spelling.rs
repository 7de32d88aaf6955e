//! The ways in which a function's name can be written, and which of them mean the same.
//!
//! A user may leave out what gdb lets them: namespaces, template arguments, parameters, the return
//! type and ABI tags. So a symbol and a query are both taken apart into a [`Name`], and compared.

use std::borrow::Cow;

/// What compilers append, after a dot, to the name of a function that they have made from another.
const COPIES: [&str; 7] =
    ["isra", "constprop", "lto_priv", "llvm", "localalias", "specialized", "__uniq"];
const PIECES: [&str; 3] = ["cold", "_omp_fn", "omp_outlined"];
const OPERATOR_SIGNS: &str = "+-*/%^&|~!=<>,";

/// How a symbol's code relates to the function in the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The function, or a copy of it for some of its callers.
    Entry,
    /// The function after its first test (`.part`). The rest may have been inlined everywhere.
    Remainder,
    /// Code from its middle: a cold path, or the body of a parallel region.
    Piece,
}

/// Takes off what a compiler has appended, as in `f.isra.0.cold`.
pub fn split_suffix(symbol: &str) -> (&str, Role) {
    let role_of = |word: &str| match word {
        "part" => Some(Role::Remainder),
        _ if PIECES.contains(&word) => Some(Role::Piece),
        _ => (COPIES.contains(&word) || word.parse::<u64>().is_ok()).then_some(Role::Entry),
    };
    let (mut stem, mut role) = (symbol, Role::Entry);
    while let Some((before, word)) = stem.rsplit_once('.')
        && let Some(added) = role_of(word)
    {
        (stem, role) = (before, role.max(added));
    }
    (stem, role)
}

/// A name of C++, Rust or a Fortran module as its source spells it; any other as it is.
pub fn demangle(name: &str) -> Cow<'_, str> {
    // The C++ demangler would read a C function called `f` as the type `float`.
    if name.starts_with("_Z") || name.starts_with("_R") {
        return addr2line::demangle_auto(name.into(), None);
    }
    let in_module = name.strip_prefix("__").and_then(|rest| rest.split_once("_MOD_"));
    in_module.map_or(name.into(), |(module, procedure)| format!("{module}::{procedure}").into())
}

/// A scope or the function itself, with its template arguments. Blanks are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Part {
    word: String,
    arguments: Option<String>,
}

/// A demangled name, taken apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Name {
    /// It began with `::`, so no scope has been left out.
    pub is_absolute: bool,
    parts: Vec<Part>,
    parameters: Option<String>,
}

impl Name {
    pub fn of_symbol(symbol: &str) -> Self {
        Self::parse(&demangle(split_suffix(symbol).0))
    }

    pub fn parse(text: &str) -> Self {
        let text = text.trim().replace("(anonymous namespace)::", "");
        let mut rest = text.strip_prefix("::").unwrap_or(&text);
        let mut name = Self { is_absolute: rest.len() < text.len(), ..Self::default() };
        let mut part = Part::default();
        while let Some(next) = rest.chars().next() {
            let (token, after) = rest.split_at(token_length(rest, part.word.is_empty()));
            rest = after;
            match next {
                // In Rust, `::<T>` gives the arguments of the part before.
                ':' if token == "::" && rest.starts_with('<') && !part.word.is_empty() => {}
                ':' if token == "::" => name.parts.push(std::mem::take(&mut part)),
                '[' if token.starts_with("[abi:") || token.starts_with("[clone") => {}
                // Rust's `<Type as Trait>::method` counts as `Type::method`.
                '<' if part.word.is_empty() => {
                    let inside = token[1..].trim_end_matches('>');
                    name.parts = Self::parse(inside.split(" as ").next().unwrap_or(inside)).parts;
                    part = name.parts.pop().unwrap_or_default();
                }
                '<' => part.arguments = Some(squeeze(token)),
                '(' if part.word == "decltype" => part.word += token,
                '(' if rest.starts_with("::") || rest.starts_with(" const::") => {
                    rest = rest.trim_start_matches(" const");
                }
                '(' if !part.word.is_empty() => {
                    name.parameters = Some(squeeze(token).replace("(void)", "()"));
                    break;
                }
                ' ' if rest.starts_with([' ', '(', '<', '[']) => {}
                // All before a blank is a return type.
                ' ' => (name.parts, part) = Default::default(),
                _ => part.word.extend(token.split_whitespace()),
            }
        }
        name.parts.push(part);
        name
    }

    /// The function's own word, without any scope.
    pub fn word(&self) -> &str {
        self.parts.last().map_or("", |part| &part.word)
    }

    /// Whether this query stands for the function `full`.
    pub fn matches(&self, full: &Self) -> bool {
        let agree = |asked: &Option<String>, own: &Option<String>| asked.is_none() || asked == own;
        let mut pairs = self.parts.iter().rev().zip(full.parts.iter().rev());
        (self.parts.len() == full.parts.len()
            || self.parts.len() < full.parts.len() && !self.is_absolute)
            && pairs.all(|(asked, own)| {
                asked.word == own.word && agree(&asked.arguments, &own.arguments)
            })
            && agree(&self.parameters, &full.parameters)
    }

    /// A word that the mangled name of any match must hold, which saves demangling all the others.
    pub fn telltale(&self) -> &str {
        // Operators, closures and the common classes of `std` are mangled to a few letters.
        let word = self.word().trim_start_matches('~');
        let is_spelt = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let is_short = ["operator", "basic_", "allocator"].iter().any(|it| word.starts_with(it));
        if is_spelt && !is_short { word } else { "" }
    }
}

/// Without blanks and `const`, which people put on either side of a type.
fn squeeze(text: &str) -> String {
    text.split_whitespace().collect::<String>().replace("const", "")
}

/// The bytes of the next token: `::`, a group in brackets, an operator's name or one character.
fn token_length(text: &str, starts_part: bool) -> usize {
    let is_word = |rest: &&str| !rest.starts_with(|it: char| it.is_alphanumeric() || it == '_');
    if let Some(rest) = text.strip_prefix("operator").filter(|_| starts_part).filter(is_word) {
        let rest = rest.trim_start();
        let after = match rest.trim_start_matches(|it| OPERATOR_SIGNS.contains(it)) {
            _ if rest.starts_with("()") => &rest[2..],
            after if after.len() < rest.len() => after,
            // `new[]`, or a conversion to a type.
            _ => &rest[rest.find('(').unwrap_or(rest.len())..],
        };
        return text.len() - after.len();
    } else if text.starts_with("::") {
        return 2;
    }
    let (mut depth, mut previous) = (0, ' ');
    for (index, character) in text.char_indices() {
        let is_arrow = previous == '-' && character == '>';
        depth += i32::from("<([{".contains(character))
            - i32::from(">)]}".contains(character) && !is_arrow);
        if depth <= 0 {
            return index + character.len_utf8();
        }
        previous = character;
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(query: &str, full: &str) -> bool {
        Name::parse(query).matches(&Name::parse(full))
    }

    #[test]
    fn a_query_may_leave_out_all_but_the_functions_own_word() {
        let full = "std::pair<int, long> geo::(anonymous namespace)::Box<char const*>::get[abi:cxx11]<3>(int (*)(), char const*) const";
        for query in [
            "get",
            "get<3>",
            "Box::get",
            "::geo::Box<const char *>::get",
            "get (int(*)(), const char*)",
            full,
        ] {
            assert!(finds(query, full), "{query}");
        }
        for query in ["::get", "geo::get", "et", "get<4>", "get()", "pair", "Box"] {
            assert!(!finds(query, full), "{query}");
        }
    }

    #[test]
    fn operators_closures_and_rust_paths_are_understood() {
        for (query, full) in [
            ("operator<<", "std::ostream& operator<< <int>(std::ostream&, int)"),
            ("A::operator ()", "A::operator()(int) const"),
            ("operator new[]", "operator new[](unsigned long)"),
            ("operator bool", "A::operator bool() const"),
            ("operator()", "f(int)::{lambda(int)#1}::operator()(int) const"),
            ("f", "decltype (g(1)) f<int>(int)"),
            ("Point::fmt", "<app::Point as core::fmt::Debug>::fmt"),
            ("app::Stack::push", "<app::Stack<u8>>::push"),
            ("app::twice", "app::twice::<fn() -> u8>"),
        ] {
            assert!(finds(query, full), "{query}: {:?}", Name::parse(full));
        }
        assert!(!finds("operator new", "operator new[](unsigned long)"));
        assert!(!finds("f", "f(int)::{lambda(int)#1}::operator()(int) const"));
    }

    #[test]
    fn a_suffix_tells_a_copy_from_a_piece() {
        assert_eq!(split_suffix("f.constprop.0.isra.0"), ("f", Role::Entry));
        assert_eq!(split_suffix("_Z1fi.part.0"), ("_Z1fi", Role::Remainder));
        assert_eq!(split_suffix("main._omp_fn.2"), ("main", Role::Piece));
        assert_eq!(split_suffix("main.run"), ("main.run", Role::Entry));
    }
}
