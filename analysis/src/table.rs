//! Tables as people and spreadsheets save them: with commas, semicolons or tabs, quoted or not.
//!
//! A row is one line, so a stray quote spoils only its own. Rows are parsed as they are asked for,
//! and a wrong file therefore costs little before its first error.

use std::path::Path;

use csv_core::ReadRecordResult;
use pinball_files::{InputError, Limits, read_text};
use pinball_format::units::{UnitError, is_grouped_by, parse_count, show_count};

/// Simulators have some thousands of statistics.
const MOST_COLUMNS: usize = 200_000;

/// A field that is not the number that its column needs.
#[derive(Debug, thiserror::Error)]
pub enum NumberError {
    #[error(
        "the {column:.60} '{text}' may have a decimal mark or a thousands separator; write it \
         like 1.2340 or 1234"
    )]
    Ambiguous { column: String, text: String },
    #[error("the {column:.60} '{text:.60}' is not a number; write it like 0.25")]
    NotANumber { column: String, text: String },
    #[error("the {column} '{text:.60}': {cause}")]
    NotACount { column: &'static str, text: String, cause: UnitError },
}

#[derive(Debug, thiserror::Error)]
#[error("it is over the limit of {} columns; is it the right file?", show_count(MOST_COLUMNS as u64))]
struct TooWide;

/// How a table's author writes numbers.
#[derive(Clone, Copy)]
struct Dialect {
    separator: u8,
    /// Semicolons separate the fields, and some number has a comma.
    has_decimal_commas: bool,
}

pub struct Table {
    text: String,
    dialect: Dialect,
}

/// A row that has a field, and whose last field is not empty.
pub struct Row {
    pub line: usize,
    /// The fields without anything between them, and where each ends.
    text: String,
    ends: Vec<usize>,
    dialect: Dialect,
}

fn is_comment(text: &str) -> bool {
    text.trim_start().starts_with('#')
}

impl Table {
    pub fn read(file: &Path) -> Result<Self, InputError> {
        let text = read_text(file, Limits::SMALL)?;
        let lines = || text.lines().filter(|line| !is_comment(line));
        let lines_with = |&mark: &char| lines().filter(|line| line.contains(mark)).count();
        // The last of equals wins, since a comma may also stand inside a number.
        let separator = [',', ';', '\t'].into_iter().max_by_key(lines_with).unwrap_or(',');
        let is_wide = |line: &str| line.matches(separator).nth(MOST_COLUMNS).is_some();
        if let Some(index) = text.lines().position(is_wide) {
            return Err(InputError::at(file, index + 1, TooWide));
        }
        let has_comma_in_number = |line: &str| {
            let mut triples = line.as_bytes().windows(3);
            triples.any(|it| matches!(it, [b'0'..=b'9', b',', b'0'..=b'9']))
        };
        let has_decimal_commas = separator == ';' && lines().any(has_comma_in_number);
        Ok(Self { dialect: Dialect { separator: separator as u8, has_decimal_commas }, text })
    }

    /// Every line, comments included.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.text.lines()
    }

    /// The rows that are neither empty nor `#` comments.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let mut parser = csv_core::ReaderBuilder::new().delimiter(self.dialect.separator).build();
        let lines = self.text.lines().zip(1..).filter(|(text, _)| !is_comment(text));
        lines.filter_map(move |(text, line)| self.split(&mut parser, text, line))
    }

    fn split(&self, parser: &mut csv_core::Reader, text: &str, line: usize) -> Option<Row> {
        let most_fields = 1 + text.bytes().filter(|&byte| byte == self.dialect.separator).count();
        let (mut bytes, mut ends) = (vec![0; text.len() + 1], vec![0; most_fields + 1]);
        parser.reset();
        let (_, _, _, early) = parser.read_record(text.as_bytes(), &mut bytes, &mut ends);
        // An empty input tells the parser that the line is over.
        let (ReadRecordResult::Record, _, _, late) =
            parser.read_record(&[], &mut [0], &mut ends[early..])
        else {
            return None;
        };
        ends.truncate(early + late);
        let text = String::from_utf8(bytes).ok()?;
        let mut row = Row { line, text, ends, dialect: self.dialect };
        row.ends.truncate((0..row.width()).rfind(|&column| !row.field(column).is_empty())? + 1);
        (!is_comment(row.field(0))).then_some(row)
    }
}

impl Row {
    pub fn width(&self) -> usize {
        self.ends.len()
    }

    /// The field in `column`, or nothing if the row is shorter.
    pub fn field(&self, column: usize) -> &str {
        let Some(&end) = self.ends.get(column) else { return "" };
        self.text[column.checked_sub(1).map_or(0, |before| self.ends[before])..end].trim()
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        (0..self.width()).map(|column| self.field(column))
    }

    /// A whole number, in any spelling of a COUNT. `name` is what an error calls the column.
    pub fn count(&self, column: usize, name: &'static str) -> Result<u64, NumberError> {
        let text = self.field(column);
        parse_count(text).map_err(|cause| NumberError::NotACount {
            column: name,
            text: text.into(),
            cause,
        })
    }

    /// A finite number. `name` is what an error calls the column.
    pub fn decimal(&self, column: usize, name: &str) -> Result<f64, NumberError> {
        let text = self.field(column);
        let digits = text.trim_start_matches(['-', '+']);
        // The mark that this table does not use for fractions may be a thousands separator.
        let other_mark = if self.dialect.has_decimal_commas { '.' } else { ',' };
        if is_grouped_by(digits, other_mark) && digits.matches(other_mark).count() == 1 {
            return Err(NumberError::Ambiguous { column: name.into(), text: text.into() });
        }
        let whole = digits.split(if other_mark == '.' { ',' } else { '.' }).next().unwrap_or("");
        let mut marks = [other_mark, ' ', '\'', '\u{a0}', '\u{202f}'].into_iter();
        let plain = match marks.find(|&mark| is_grouped_by(whole, mark)) {
            Some(mark) => text.replace(mark, ""),
            None => text.into(),
        };
        let number = plain.replace(',', ".").parse().ok().filter(|value: &f64| value.is_finite());
        number.ok_or_else(|| NumberError::NotANumber { column: name.into(), text: text.into() })
    }
}
