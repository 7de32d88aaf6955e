//! Weights a simulator's results for each region into figures for the whole run.

use std::path::Path;

use pinball_format::units::parse_count;
use serde::Serialize;

use crate::InputError;
use crate::input::{Row, read_text, rows};
use crate::summary::Region;

/// Names of the column that says which region a row is about, the likeliest first.
const KEY_COLUMNS: [&str; 8] =
    ["region", "regionid", "path", "file", "trace", "id", "name", "simpoint"];
/// Columns that describe the region, not a result.
const DESCRIPTIONS: [&str; 6] = ["weight", "warmup", "length", "start", "slice", "cluster"];

#[derive(Debug, PartialEq, Serialize)]
pub struct Combined {
    pub regions: usize,
    /// Cycles add up over instructions and their inverse does not, so this is what is averaged.
    pub cpi: Option<f64>,
    /// 1 / `cpi`.
    pub ipc: Option<f64>,
    /// Every other column of numbers.
    pub means: Vec<Mean>,
    /// Columns that hold no number.
    pub ignored: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Mean {
    pub name: String,
    pub value: f64,
}

/// Reads a table with a header and one row for each of `regions`.
pub fn combine(regions: &[Region], file: &Path) -> Result<Combined, InputError> {
    let rows = rows(&read_text(file)?);
    let table = Table::new(file, &rows, regions)?;
    let cpi = table.cpi()?;
    let (mut means, mut ignored) = (Vec::new(), Vec::new());
    for (column, name) in table.header.fields.iter().enumerate() {
        let known = [&KEY_COLUMNS[..], &DESCRIPTIONS, &["cpi", "ipc", ""]].concat();
        let is_in_cpi = table.counters().is_some_and(|counters| counters.contains(&column));
        if is_in_cpi || known.contains(&simplified(name).as_str()) {
            continue;
        }
        if table.results.iter().all(|(row, _)| row.decimal(column, name).is_err()) {
            ignored.push(name.clone());
        } else if name.to_ascii_lowercase().split(['_', ' ', '-', '.']).any(|word| word == "ipc") {
            let cpi = table.mean(|row| Ok(1.0 / positive(row, column, name)?))?;
            means.push(Mean { name: name.clone(), value: 1.0 / cpi });
        } else {
            let value = table.mean(|row| row.decimal(column, name))?;
            means.push(Mean { name: name.clone(), value });
        }
    }
    if cpi.is_none() && means.is_empty() {
        return Err(InputError::whole(file, "no column holds results; add one named cpi or ipc"));
    }
    Ok(Combined { regions: regions.len(), cpi, ipc: cpi.map(f64::recip), means, ignored })
}

struct Table<'a> {
    file: &'a Path,
    header: &'a Row,
    /// Each region's row, and its share of all the weight.
    results: Vec<(&'a Row, f64)>,
}

impl<'a> Table<'a> {
    fn new(file: &'a Path, rows: &'a [Row], regions: &[Region]) -> Result<Self, InputError> {
        let total: f64 = regions.iter().map(|region| region.weight).sum();
        if total <= 0.0 {
            let message = "there are no regions to weight; run `pinball pinpoints` to its end";
            return Err(InputError::whole(file, message));
        }
        let key_of = |row: &Row| KEY_COLUMNS.iter().find_map(|name| column(row, &[name]));
        let mut candidates = rows.iter().enumerate().filter(|(_, row)| row.fields.len() > 1);
        let (top, key) =
            candidates.find_map(|(top, row)| Some((top, key_of(row)?))).ok_or_else(|| {
                InputError::whole(
                    file,
                    "no column is named region; begin with a line like region,cpi",
                )
            })?;
        let matched = match_rows(file, &rows[top], &rows[top + 1..], key, regions)?;
        let results = matched.into_iter().zip(regions.iter().map(|region| region.weight / total));
        Ok(Self { file, header: &rows[top], results: results.collect() })
    }

    fn mean(&self, value: impl Fn(&Row) -> Result<f64, String>) -> Result<f64, InputError> {
        let term = |&(row, weight): &(&Row, f64)| match value(row) {
            Ok(value) => Ok(value * weight),
            Err(message) => Err(InputError::at(self.file, row.line, message)),
        };
        self.results.iter().map(term).sum()
    }

    /// The columns of cycles and of instructions.
    fn counters(&self) -> Option<[usize; 2]> {
        let instructions = column(self.header, &["instructions", "instrs", "insts"])?;
        Some([column(self.header, &["cycles"])?, instructions])
    }

    fn cpi(&self) -> Result<Option<f64>, InputError> {
        let find = |names: &[&str]| column(self.header, names);
        match (find(&["cpi"]), self.counters(), find(&["ipc"])) {
            (Some(cpi), _, _) => self.mean(|row| positive(row, cpi, "CPI")).map(Some),
            (_, Some([cycles, instructions]), _) => self
                .mean(|row| Ok(count(row, cycles, "cycles")? / count(row, instructions, "count")?))
                .map(Some),
            (_, _, Some(ipc)) => self.mean(|row| Ok(1.0 / positive(row, ipc, "IPC")?)).map(Some),
            (None, None, None) => Ok(None),
        }
    }
}

/// The row of each region.
fn match_rows<'a>(
    file: &Path,
    header: &Row,
    rows: &'a [Row],
    key: usize,
    regions: &[Region],
) -> Result<Vec<&'a Row>, InputError> {
    let mut matched = vec![None; regions.len()];
    for row in rows.iter().filter(|row| row.fields != header.fields) {
        let wrong = |message: String| Err(InputError::at(file, row.line, message));
        if row.fields.len() > header.fields.len() {
            return wrong("it has more fields than the header; write decimals with a point".into());
        }
        let name = row.field(key);
        let Some(index) = regions.iter().position(|region| names(name, region)) else {
            let example = &regions[0].path;
            return wrong(format!("'{name}' is no region; name one as in {example}, or drop it"));
        };
        if matched[index].replace(row).is_some() {
            return wrong(format!("{} occurs twice; keep one row", regions[index].path));
        }
    }
    let found = |(row, Region { path, weight, .. }): (Option<&'a Row>, &Region)| {
        let message = format!("{path}, of weight {weight:.4}, has no result; add a row for it");
        row.ok_or_else(|| InputError::whole(file, message))
    };
    matched.into_iter().zip(regions).map(found).collect()
}

/// Whether `name` is the region's id, or a path to its pinball or trace, with any ending.
fn names(name: &str, region: &Region) -> bool {
    fn stem(path: &str) -> &str {
        let file = path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or("");
        file.split('.').next().unwrap_or("")
    }
    let mut paths = std::iter::once(&region.path).chain(&region.trace);
    paths.any(|path| stem(path).eq_ignore_ascii_case(stem(name)))
}

fn simplified(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn column(header: &Row, names: &[&str]) -> Option<usize> {
    header.fields.iter().position(|field| names.contains(&simplified(field).as_str()))
}

fn positive(row: &Row, column: usize, name: &str) -> Result<f64, String> {
    match row.decimal(column, name)? {
        value if value > 0.0 => Ok(value),
        value => Err(format!("the {name} is {value}, but must be above 0; simulate it again")),
    }
}

fn count(row: &Row, column: usize, name: &str) -> Result<f64, String> {
    match parse_count(row.field(column)) {
        Ok(count @ 1..) => Ok(count as f64),
        _ => positive(row, column, name),
    }
}
