//! Reads either kind of regions file. Columns go by position, as in PinPoints' own readers.

use std::path::Path;

use pinball_files::InputError;
use pinball_format::units::{UnitError, parse_count, show_count};
use rustc_hash::FxHashMap;

use super::region::{Counts, Marker, Markers, Region, Regions, Span};
use crate::table::{NumberError, Row, Table};

const COUNT_FIELDS: usize = 6;
const ADDRESS_FIELDS: usize = 16;
/// Each becomes a pinball.
const MOST_REGIONS: usize = 100_000;

#[derive(Debug, thiserror::Error)]
enum RegionsError {
    #[error(
        "the columns are read by position, and these are in another order; begin with \
         comment,thread,id,start and keep the order that `pinpoints` writes"
    )]
    ColumnOrder,
    #[error("it has no region; a row is comment,thread,id,start,end,weight")]
    Empty,
    #[error("it is over the limit of {} regions; split it", show_count(MOST_REGIONS as u64))]
    TooMany,
    #[error("it has {found} of a region's {needed} fields; complete it, or begin a comment with #")]
    TooFewFields { found: usize, needed: usize },
    #[error("region {0} occurs twice; renumber it")]
    Twice(u64),
    #[error("the end {end} is not after the start {start}; give start + length")]
    Backwards { start: u64, end: u64 },
    #[error("there is no region {0:.40} to warm up; drop this line")]
    StrayWarmup(String),
    #[error("region {0} has two warm-ups; drop one")]
    SecondWarmup(u64),
    #[error("the type '{0:.40}' is unknown; write simulation or warmup:ID")]
    UnknownType(String),
    #[error("the weight {0} is not a share; give one from 0 to 1")]
    NotAShare(f64),
    #[error("'{0:.40}' is no thread; give its number or global")]
    NotAThread(String),
    #[error("the {column} '{text:.40}' is not hexadecimal; write it like 0x4069d0")]
    NotHexadecimal { column: &'static str, text: String },
    #[error(transparent)]
    Number(#[from] NumberError),
}

/// An error and the line that it is about.
type AtLine<T> = Result<T, (usize, RegionsError)>;

/// Reads a regions file, and tells its kind from the first region.
pub fn read(file: &Path) -> Result<Regions, InputError> {
    let table = Table::read(file)?;
    if let Some(index) = table.lines().position(names_another_order) {
        return Err(InputError::at(file, index + 1, RegionsError::ColumnOrder));
    }
    let mut rows = table.rows().filter(|row| !is_header(row)).skip_while(is_title).peekable();
    let first = rows.peek().ok_or_else(|| InputError::whole(file, RegionsError::Empty))?;
    let regions = match first.field(3).to_ascii_lowercase().starts_with("0x") {
        true => by_address(rows).map(Regions::ByAddress),
        false => by_count(rows).map(Regions::ByCount),
    };
    regions.map_err(|(line, error)| InputError::at(file, line, error))
}

fn is_header(row: &Row) -> bool {
    row.field(0).get(..7).is_some_and(|start| start.eq_ignore_ascii_case("comment"))
}

/// A title has no number where a region has its id or its start.
fn is_title(row: &Row) -> bool {
    (2..5).all(|column| parse_count(row.field(column)) == Err(UnitError::NotACount))
}

/// Whether a line, which may be a comment, is a header that disagrees with both kinds of file.
fn names_another_order(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let column = |word| line.split([',', ';', '\t']).position(|name| name.contains(word));
    match ["thread", "start", "end", "weight"].map(|it| line.contains(it).then(|| column(it))?) {
        [Some(1), Some(3), Some(4), Some(5)] | [Some(1), Some(3), Some(7), Some(13)] => false,
        // Prose has these words too, but not each in a column of its own.
        [Some(a), Some(b), Some(c), Some(d)] => {
            ![b, c, d].contains(&a) && b != c && b != d && c != d
        }
        _ => false,
    }
}

/// The regions read so far, each id once.
struct Collected<B> {
    regions: Vec<Region<B>>,
    indexes: FxHashMap<u64, usize>,
}

impl<B> Collected<B> {
    fn new() -> Self {
        Self { regions: Vec::new(), indexes: FxHashMap::default() }
    }

    fn add(&mut self, region: Region<B>) -> Result<(), RegionsError> {
        if self.regions.len() == MOST_REGIONS {
            return Err(RegionsError::TooMany);
        } else if self.indexes.insert(region.id, self.regions.len()).is_some() {
            return Err(RegionsError::Twice(region.id));
        }
        self.regions.push(region);
        Ok(())
    }
}

fn by_count(rows: impl Iterator<Item = Row>) -> AtLine<Vec<Region<Counts>>> {
    let mut all = Collected::new();
    for row in rows {
        counted_region(&row).and_then(|region| all.add(region)).map_err(|it| (row.line, it))?;
    }
    Ok(all.regions)
}

fn counted_region(row: &Row) -> Result<Region<Counts>, RegionsError> {
    need_fields(row, COUNT_FIELDS)?;
    let (start, end) = (row.count(3, "start")?, row.count(4, "end")?);
    if end <= start {
        return Err(RegionsError::Backwards { start, end });
    }
    region(row, 5, Counts { start, length: end - start })
}

fn by_address(rows: impl Iterator<Item = Row>) -> AtLine<Vec<Region<Markers>>> {
    let (mut all, mut warmups) = (Collected::new(), Vec::new());
    for row in rows {
        let at_line = |error| (row.line, error);
        match row.field(15).to_ascii_lowercase().strip_prefix("warmup:") {
            Some(id) => {
                warmups.push((row.line, id.trim().to_owned(), span(&row).map_err(at_line)?))
            }
            None => marked_region(&row).and_then(|region| all.add(region)).map_err(at_line)?,
        }
    }
    for (line, id, span) in warmups {
        let index = id.parse().ok().and_then(|id| all.indexes.get(&id));
        let region = &mut all.regions[*index.ok_or((line, RegionsError::StrayWarmup(id)))?];
        if region.bounds.warmup.replace(span).is_some() {
            return Err((line, RegionsError::SecondWarmup(region.id)));
        }
    }
    Ok(all.regions)
}

fn marked_region(row: &Row) -> Result<Region<Markers>, RegionsError> {
    need_fields(row, ADDRESS_FIELDS)?;
    let kind = row.field(15);
    if !kind.eq_ignore_ascii_case("simulation") {
        return Err(RegionsError::UnknownType(kind.into()));
    }
    let multiplier = row.decimal(14, "multiplier")?;
    region(row, 13, Markers { span: span(row)?, warmup: None, multiplier })
}

fn span(row: &Row) -> Result<Span, RegionsError> {
    let marker = |first: usize| -> Result<Marker, RegionsError> {
        Ok(Marker {
            address: hex(row, first, "address")?,
            image: row.field(first + 1).into(),
            offset: hex(row, first + 2, "offset")?,
            count: row.count(first + 3, "count")?,
        })
    };
    Ok(Span {
        start: marker(3)?,
        end: marker(7)?,
        end_relative_count: row.count(11, "relative count")?,
        length: row.count(12, "length")?,
    })
}

fn region<B>(row: &Row, weight_column: usize, bounds: B) -> Result<Region<B>, RegionsError> {
    let weight = row.decimal(weight_column, "weight")?;
    if !(0.0..=1.0).contains(&weight) {
        return Err(RegionsError::NotAShare(weight));
    }
    let thread = match row.field(1) {
        all if all.eq_ignore_ascii_case("global") => None,
        text => Some(text.parse().map_err(|_| RegionsError::NotAThread(text.into()))?),
    };
    let comment = row.field(0).to_ascii_lowercase();
    let slice = comment.rsplit_once("from slice").and_then(|(_, slice)| slice.trim().parse().ok());
    Ok(Region { id: row.count(2, "region id")?, thread, slice, weight, bounds })
}

fn need_fields(row: &Row, needed: usize) -> Result<(), RegionsError> {
    match row.width() {
        found if found < needed => Err(RegionsError::TooFewFields { found, needed }),
        _ => Ok(()),
    }
}

fn hex(row: &Row, column: usize, name: &'static str) -> Result<u64, RegionsError> {
    let text = row.field(column).to_ascii_lowercase();
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16)
        .map_err(|_| RegionsError::NotHexadecimal { column: name, text })
}
