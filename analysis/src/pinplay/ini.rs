//! The part of Python's INI syntax that PinPoints' configuration files use.

use std::collections::BTreeMap;
use std::path::Path;

use pinball_files::{InputError, Limits, read_text};

const LIMITS: Limits =
    Limits { line_bytes: 1 << 20, lines: 10_000, bytes: 1 << 20, expansion: u64::MAX };
/// As in Python.
const MOST_NESTED_REFERENCES: usize = 10;
/// Bounds the work of references that name each other many times over.
const MOST_REFERENCES: usize = 1000;

#[derive(Debug, thiserror::Error)]
enum SyntaxError {
    #[error("'{0:.60}' is not 'key: value'; begin a comment with #")]
    NotAPair(String),
    #[error("%({0:.60})s names no key; define it, or write %% for a plain %")]
    UnknownReference(String),
    #[error("its %(KEY)s references go in a circle, or are too many; write the value out")]
    TooManyReferences,
}

/// A value, and where it was given.
pub struct Entry<'a> {
    pub file: &'a Path,
    pub line: usize,
    pub value: String,
}

/// By key, in lower case. A key of another section than `[Parameters]` has its name added.
#[derive(Default)]
pub struct Entries<'a>(pub BTreeMap<String, Entry<'a>>);

impl<'a> Entries<'a> {
    /// Adds a file's entries over those that are there. An indented line continues a value, unless
    /// it starts with one of `known_keys`.
    pub fn read(&mut self, file: &'a Path, known_keys: &[&str]) -> Result<(), InputError> {
        let text = read_text(file, LIMITS)?;
        let is_header = |line: &str| line.trim_start().starts_with('[');
        let (mut section, mut previous) = (None::<String>, None::<(String, usize)>);
        let has_header = text.lines().any(is_header);
        for (raw, line) in text.lines().zip(1..) {
            let (text, indent) = (raw.trim(), raw.len() - raw.trim_start().len());
            let pair = text.split_once([':', '=']);
            let pair = pair.map(|(key, value)| (key.trim().to_ascii_lowercase(), value.trim()));
            let is_key = pair.as_ref().is_some_and(|(key, _)| known_keys.contains(&key.as_str()));
            let continued = previous.as_ref().filter(|(_, depth)| indent > *depth && !is_key);
            if text.is_empty() || text.starts_with(['#', ';']) {
                continue;
            } else if let Some(Entry { value, .. }) =
                continued.and_then(|(key, _)| self.0.get_mut(key))
            {
                value.truncate(value.trim_end_matches('\\').len());
                value.extend([if value.is_empty() { "" } else { " " }, text]);
            } else if is_header(text) {
                let name = text[1..].split(']').next().unwrap_or("");
                (section, previous) = (Some(name.trim().to_ascii_lowercase()), None);
            } else if let Some((key, value)) = pair {
                let key = match section.as_deref() {
                    None | Some("parameters" | "default") => key,
                    Some(other) => format!("{key} of [{other:.60}]"),
                };
                previous = Some((key.clone(), indent));
                self.0.insert(key, Entry { file, line, value: value.into() });
            } else if section.is_some() || !has_header {
                return Err(InputError::at(file, line, SyntaxError::NotAPair(text.into())));
            }
        }
        Ok(())
    }

    /// An entry's value with `%%` as `%`, and each `%(key)s` as that key's value. Any other `%`
    /// stays. The keys that it names are added to `named`.
    pub fn expand(&self, entry: &Entry, named: &mut Vec<String>) -> Result<String, InputError> {
        let mut expanded = String::new();
        self.expand_into(&entry.value, 0, named, &mut expanded)
            .map_err(|error| InputError::at(entry.file, entry.line, error))?;
        Ok(expanded)
    }

    fn expand_into(
        &self,
        mut rest: &str,
        depth: usize,
        named: &mut Vec<String>,
        out: &mut String,
    ) -> Result<(), SyntaxError> {
        let is_long = out.len() as u64 > LIMITS.bytes;
        if depth > MOST_NESTED_REFERENCES || named.len() > MOST_REFERENCES || is_long {
            return Err(SyntaxError::TooManyReferences);
        }
        while let Some((before, after)) = rest.split_once('%') {
            out.push_str(before);
            let reference = after.strip_prefix('(').and_then(|it| it.split_once([')', '%']));
            let reference =
                reference.and_then(|(key, after)| Some((key, after.strip_prefix('s')?)));
            let Some((key, after)) = reference else {
                out.push('%');
                rest = after.strip_prefix('%').unwrap_or(after);
                continue;
            };
            let key = key.to_ascii_lowercase();
            let entry =
                self.0.get(&key).ok_or_else(|| SyntaxError::UnknownReference(key.clone()))?;
            named.push(key);
            self.expand_into(without_comment(&entry.value), depth + 1, named, out)?;
            rest = after;
        }
        out.push_str(rest);
        Ok(())
    }
}

/// A value up to a `#` or `;` that follows a blank.
pub fn without_comment(value: &str) -> &str {
    let starts = [" #", "\t#", " ;", "\t;"].into_iter().filter_map(|mark| value.find(mark));
    value[..starts.min().unwrap_or(value.len())].trim()
}
