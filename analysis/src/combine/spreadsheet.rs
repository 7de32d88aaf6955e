//! Results in a table, with a header and a row for each region.

use std::path::Path;

use pinball_files::InputError;
use pinball_format::units::{UnitError, parse_count};
use rustc_hash::FxHashMap;

use super::figures::{Combined, Mean};
use super::part::{Part, id_in, is_thread, parts};
use crate::summary::Region;
use crate::table::{NumberError, Row, Table};

/// Names of the column that says which region a row is about, the likeliest first.
const KEY_COLUMNS: [&str; 8] =
    ["region", "regionid", "path", "file", "trace", "id", "name", "simpoint"];
/// Columns that are not averaged as they stand: they describe the region, or give its CPI.
const OTHER_COLUMNS: [&str; 10] =
    ["weight", "warmup", "length", "start", "slice", "cluster", "thread", "cpi", "ipc", ""];

#[derive(Debug, thiserror::Error)]
enum ResultsError {
    #[error("no column is named region; begin with a line like region,cpi")]
    NoHeader,
    #[error("no column holds results; add one named cpi or ipc")]
    NoResults,
    #[error("it has more fields than the header; write decimals with a point")]
    TooManyFields,
    #[error("'{name:.60}' is no region; name one as in {example}, or drop it")]
    NoSuchRegion { name: String, example: String },
    #[error("{0} occurs twice; keep one row")]
    Twice(String),
    #[error("{path}, of weight {weight:.4}, has no result; add a row for it")]
    Missing { path: String, weight: f64 },
    #[error("the {column:.60} is {value}, but must be above 0; simulate it again")]
    NotPositive { column: String, value: f64 },
    #[error(transparent)]
    Number(#[from] NumberError),
}

pub fn combine(regions: &[Region], file: &Path) -> Result<Combined, InputError> {
    let table = Table::read(file)?;
    let mut rows = table.rows();
    let found = rows.by_ref().filter(|row| row.width() > 1).find_map(Header::new);
    let header = found.ok_or_else(|| InputError::whole(file, ResultsError::NoHeader))?;
    let has_threads = regions.iter().any(|region| region.traces.len() > 1);
    let by_thread = has_threads && table.rows().any(|row| is_thread(id_in(row.field(header.key))));
    let parts = parts(regions, by_thread);
    let results = Results { file, rows: header.match_rows(file, rows, &parts)?, parts: &parts };
    let (cpi, counters) = (results.cpi(&header)?, header.counters());
    let (mut means, mut ignored) = (Vec::new(), Vec::new());
    for (column, (name, simple)) in header.row.fields().zip(&header.names).enumerate() {
        let is_other = KEY_COLUMNS.iter().chain(&OTHER_COLUMNS).any(|known| known == simple);
        let has_no_number =
            |row: &Row| matches!(row.decimal(column, name), Err(NumberError::NotANumber { .. }));
        if is_other || counters.is_some_and(|counters| counters.contains(&column)) {
            continue;
        } else if results.rows.iter().all(has_no_number) {
            ignored.push(name.into());
            continue;
        }
        let is_ipc = name.split(['_', ' ', '-', '.']).any(|word| word.eq_ignore_ascii_case("ipc"));
        let value = match is_ipc {
            true => results.mean(|row| Ok(positive(row, column, name)?.recip()))?.recip(),
            false => results.mean(|row| Ok(row.decimal(column, name)?))?,
        };
        means.push(Mean { name: name.into(), value });
    }
    if cpi.is_none() && means.is_empty() {
        return Err(InputError::whole(file, ResultsError::NoResults));
    }
    Ok(Combined { regions: regions.len(), cpi, ipc: cpi.map(f64::recip), means, ignored })
}

struct Header {
    row: Row,
    /// Each column's name in lower case, with only its letters and digits.
    names: Vec<String>,
    /// The column that names the region.
    key: usize,
}

impl Header {
    /// `None` if the row names no column for the region, as a title does not.
    fn new(row: Row) -> Option<Self> {
        let simplified = |name: &str| -> String {
            name.chars().filter(|it| it.is_alphanumeric()).flat_map(char::to_lowercase).collect()
        };
        let names = Vec::from_iter(row.fields().map(simplified));
        let key = KEY_COLUMNS.iter().find_map(|key| names.iter().position(|name| name == key))?;
        Some(Self { row, names, key })
    }

    fn column(&self, names: &[&str]) -> Option<usize> {
        self.names.iter().position(|name| names.contains(&name.as_str()))
    }

    /// The columns of cycles and of instructions.
    fn counters(&self) -> Option<[usize; 2]> {
        Some([self.column(&["cycles"])?, self.column(&["instructions", "instrs", "insts"])?])
    }

    /// The row of each part. A row may name its id, or a path to its pinball or trace.
    fn match_rows(
        &self,
        file: &Path,
        rows: impl Iterator<Item = Row>,
        parts: &[Part],
    ) -> Result<Vec<Row>, InputError> {
        let ids = parts.iter().enumerate().map(|(index, part)| (part.id.as_str(), index));
        let indexes = FxHashMap::from_iter(ids);
        let mut matched = Vec::from_iter(parts.iter().map(|_| None));
        for row in rows.filter(|row| !row.fields().eq(self.row.fields())) {
            let (line, name) = (row.line, row.field(self.key));
            let error = match indexes.get(id_in(name)) {
                _ if row.width() > self.row.width() => ResultsError::TooManyFields,
                Some(&index) => match matched[index].replace(row) {
                    None => continue,
                    Some(_) => ResultsError::Twice(parts[index].path.clone()),
                },
                None => {
                    ResultsError::NoSuchRegion { name: name.into(), example: parts[0].path.clone() }
                }
            };
            return Err(InputError::at(file, line, error));
        }
        let found = |(row, Part { path, weight, .. }): (Option<Row>, &Part)| {
            let missing = || ResultsError::Missing { path: path.clone(), weight: *weight };
            row.ok_or_else(|| InputError::whole(file, missing()))
        };
        matched.into_iter().zip(parts).map(found).collect()
    }
}

/// A row for each part.
struct Results<'a> {
    file: &'a Path,
    rows: Vec<Row>,
    parts: &'a [Part],
}

impl Results<'_> {
    fn mean(&self, value: impl Fn(&Row) -> Result<f64, ResultsError>) -> Result<f64, InputError> {
        let term = |(row, part): (&Row, &Part)| match value(row) {
            Ok(value) => Ok(value * part.weight),
            Err(error) => Err(InputError::at(self.file, row.line, error)),
        };
        self.rows.iter().zip(self.parts).map(term).sum()
    }

    fn cpi(&self, header: &Header) -> Result<Option<f64>, InputError> {
        match (header.column(&["cpi"]), header.counters(), header.column(&["ipc"])) {
            (Some(cpi), _, _) => self.mean(|row| positive(row, cpi, "CPI")).map(Some),
            (_, Some([cycles, instructions]), _) => self
                .mean(|row| Ok(count(row, cycles, "cycles")? / count(row, instructions, "count")?))
                .map(Some),
            (_, _, Some(ipc)) => self.mean(|row| Ok(positive(row, ipc, "IPC")?.recip())).map(Some),
            (None, None, None) => Ok(None),
        }
    }
}

fn positive(row: &Row, column: usize, name: &str) -> Result<f64, ResultsError> {
    match row.decimal(column, name)? {
        value if value > 0.0 => Ok(value),
        value => Err(ResultsError::NotPositive { column: name.into(), value }),
    }
}

/// A count, which may also be a mean with a fraction.
fn count(row: &Row, column: usize, name: &'static str) -> Result<f64, ResultsError> {
    match parse_count(row.field(column)) {
        Ok(1..) | Err(UnitError::Ambiguous) => Ok(row.count(column, name)? as f64),
        _ => positive(row, column, name),
    }
}
