//! Small text files and tables, as people and spreadsheets save them.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 16 << 20;

/// What is wrong with a file that the user named, where, and what to do about it.
#[derive(Debug, thiserror::Error)]
pub struct InputError {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub message: String,
}

impl Display for InputError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.line {
            Some(line) => write!(out, "{}, line {line}: {}", self.file.display(), self.message),
            None => write!(out, "{}: {}", self.file.display(), self.message),
        }
    }
}

impl InputError {
    pub(crate) fn whole(file: &Path, message: impl Display) -> Self {
        Self { file: file.into(), line: None, message: message.to_string() }
    }

    pub(crate) fn at(file: &Path, line: usize, message: impl Display) -> Self {
        Self { line: Some(line), ..Self::whole(file, message) }
    }

    pub(crate) fn unreadable(file: &Path, error: io::Error) -> Self {
        Self::whole(file, format!("cannot read it: {error}; check the path and the file"))
    }
}

/// The text of a file, with `\n` for every kind of line end.
pub fn read_text(file: &Path) -> Result<String, InputError> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|opened| opened.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| InputError::unreadable(file, error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(InputError::whole(file, "over the limit of 16 MiB; is it the right file?"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A row of a table. It has a field, and its last is not empty.
pub struct Row {
    pub line: usize,
    pub fields: Vec<String>,
    separator: char,
}

impl Row {
    /// The field in `column`, or nothing if the row is shorter.
    pub fn field(&self, column: usize) -> &str {
        self.fields.get(column).map_or("", String::as_str)
    }

    /// A finite number. `name` is what an error calls the column.
    pub fn decimal(&self, column: usize, name: &str) -> Result<f64, String> {
        let text = self.field(column);
        let groups_thousands = text.split_once(',').is_some_and(|(whole, rest)| {
            rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0')
        });
        // Semicolons are the separator of the locales that write a decimal comma.
        if groups_thousands && self.separator != ';' {
            return Err(format!(
                "the {name} '{text}' may have a decimal comma or a thousands separator; \
                 write it like 1.234 or 1234"
            ));
        }
        let number = text.replace(',', ".").parse().ok().filter(|value: &f64| value.is_finite());
        number.ok_or_else(|| format!("the {name} '{text}' is not a number; write it like 0.25"))
    }
}

/// The rows of a table with commas, semicolons or tabs, without empty rows and `#` comments.
pub fn rows(text: &str) -> Vec<Row> {
    let lines = || text.lines().zip(1..).filter(|(line, _)| !line.trim_start().starts_with('#'));
    let lines_with = |&mark: &char| lines().filter(|(line, _)| line.contains(mark)).count();
    // The last of equals wins: a comma may also stand inside a number.
    let separator = [',', ';', '\t'].into_iter().max_by_key(lines_with).unwrap_or(',');
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).delimiter(separator as u8).buffer_capacity(256);
    let split = |(text, line): (&str, usize)| {
        let record = builder.from_reader(text.as_bytes()).records().next()?.ok()?;
        let mut fields: Vec<String> = record.iter().map(|field| field.trim().into()).collect();
        fields.truncate(fields.iter().rposition(|field| !field.is_empty())? + 1);
        (!fields[0].starts_with('#')).then_some(Row { line, fields, separator })
    };
    lines().filter(|(line, _)| !line.trim().is_empty()).filter_map(split).collect()
}
