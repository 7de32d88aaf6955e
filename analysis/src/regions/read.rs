//! Reads either kind of regions file.

use std::collections::HashSet;
use std::path::Path;

use pinball_format::units::parse_count;

use super::{Counts, Marker, Markers, Region, Regions, Span};
use crate::InputError;
use crate::input::{Row, read_text, rows};

const COUNT_FIELDS: usize = 6;
const ADDRESS_FIELDS: usize = 16;

/// Reads a regions file, and tells its kind from the first region.
pub fn read(file: &Path) -> Result<Regions, InputError> {
    let text = read_text(file)?;
    if let Some(index) = text.lines().position(names_another_order) {
        let why = "the columns are read by position, and these are in another order; \
                   begin with comment,thread,id,start and keep the order that `pinpoints` writes";
        return Err(InputError::at(file, index + 1, why));
    }
    let mut rows = rows(&text);
    rows.retain(|row| !is_header(row));
    // A title has no number where a region has its id or its start.
    let has_number = |row: &Row| (2..5).any(|column| parse_count(row.field(column)).is_ok());
    let first = rows.iter().position(has_number).ok_or_else(|| {
        InputError::whole(file, "it has no region; a row is comment,thread,id,start,end,weight")
    })?;
    let rows = &rows[first..];
    let regions = if rows[0].field(3).to_ascii_lowercase().starts_with("0x") {
        by_address(rows).map(Regions::ByAddress)
    } else {
        parse_all(rows.iter(), by_count).map(Regions::ByCount)
    };
    regions.map_err(|(line, message)| InputError::at(file, line, message))
}

fn is_header(row: &Row) -> bool {
    row.field(0).to_ascii_lowercase().starts_with("comment")
}

/// Whether a line, which may be a comment, is a header that disagrees with both kinds of file.
fn names_another_order(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let column = |word| line.split([',', ';', '\t']).position(|name| name.contains(word));
    match ["thread", "start", "end", "weight"].map(column) {
        [Some(1), Some(3), Some(4), Some(5)] | [Some(1), Some(3), Some(7), Some(13)] => false,
        // Prose has these words too, but not each in a column of its own.
        columns => HashSet::<usize>::from_iter(columns.into_iter().flatten()).len() == 4,
    }
}

type AtLine<T> = Result<T, (usize, String)>;

fn parse_all<'a, B>(
    rows: impl Iterator<Item = &'a Row>,
    parse: fn(&Row) -> Result<Region<B>, String>,
) -> AtLine<Vec<Region<B>>> {
    let mut ids = HashSet::new();
    let unique = |row: &Row| match parse(row) {
        Ok(region) if ids.insert(region.id) => Ok(region),
        Ok(Region { id, .. }) => Err((row.line, format!("region {id} occurs twice; renumber it"))),
        Err(message) => Err((row.line, message)),
    };
    rows.map(unique).collect()
}

fn by_count(row: &Row) -> Result<Region<Counts>, String> {
    need_fields(row, COUNT_FIELDS)?;
    let (start, end) = (count(row, 3, "start")?, count(row, 4, "end")?);
    if end <= start {
        return Err(format!("the end {end} is not after the start {start}; give start + length"));
    }
    region(row, 5, Counts { start, length: end - start })
}

fn by_address(rows: &[Row]) -> AtLine<Vec<Region<Markers>>> {
    let owner = |row: &Row| {
        row.field(15).to_ascii_lowercase().strip_prefix("warmup:").map(|id| id.trim().to_owned())
    };
    let mut regions = parse_all(rows.iter().filter(|row| owner(row).is_none()), simulation)?;
    for (row, id) in rows.iter().filter_map(|row| Some((row, owner(row)?))) {
        let Some(region) = regions.iter_mut().find(|region| id.parse() == Ok(region.id)) else {
            return Err((row.line, format!("there is no region {id} to warm up; drop this line")));
        };
        if region.bounds.warmup.replace(span(row).map_err(|why| (row.line, why))?).is_some() {
            return Err((row.line, format!("region {id} has two warm-ups; drop one")));
        }
    }
    Ok(regions)
}

fn simulation(row: &Row) -> Result<Region<Markers>, String> {
    need_fields(row, ADDRESS_FIELDS)?;
    let kind = row.field(15);
    if !kind.eq_ignore_ascii_case("simulation") {
        return Err(format!("the type '{kind}' is unknown; write simulation or warmup:ID"));
    }
    let multiplier = row.decimal(14, "multiplier")?;
    region(row, 13, Markers { span: span(row)?, warmup: None, multiplier })
}

fn span(row: &Row) -> Result<Span, String> {
    let marker = |first: usize| -> Result<Marker, String> {
        Ok(Marker {
            address: hex(row, first, "address")?,
            image: row.field(first + 1).into(),
            offset: hex(row, first + 2, "offset")?,
            count: count(row, first + 3, "count")?,
        })
    };
    Ok(Span {
        start: marker(3)?,
        end: marker(7)?,
        end_relative_count: count(row, 11, "relative count")?,
        length: count(row, 12, "length")?,
    })
}

fn region<B>(row: &Row, weight_column: usize, bounds: B) -> Result<Region<B>, String> {
    let weight = row.decimal(weight_column, "weight")?;
    if !(0.0..=1.0).contains(&weight) {
        return Err(format!("the weight {weight} is not a share; give one from 0 to 1"));
    }
    let thread = match row.field(1) {
        all if all.eq_ignore_ascii_case("global") => None,
        text => Some(
            text.parse()
                .map_err(|_| format!("'{text}' is no thread; give its number or global"))?,
        ),
    };
    let comment = row.field(0).to_ascii_lowercase();
    let slice = comment.rsplit_once("from slice").and_then(|(_, slice)| slice.trim().parse().ok());
    Ok(Region { id: count(row, 2, "region id")?, thread, slice, weight, bounds })
}

fn need_fields(row: &Row, needed: usize) -> Result<(), String> {
    match row.fields.len() {
        found if found < needed => Err(format!(
            "it has {found} of a region's {needed} fields; complete it, or begin a comment with #"
        )),
        _ => Ok(()),
    }
}

fn count(row: &Row, column: usize, name: &str) -> Result<u64, String> {
    let text = row.field(column);
    parse_count(text).map_err(|error| format!("the {name} '{text}': {error}"))
}

fn hex(row: &Row, column: usize, name: &str) -> Result<u64, String> {
    let text = row.field(column).to_ascii_lowercase();
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16)
        .map_err(|_| format!("the {name} '{text}' is not hexadecimal; write it like 0x4069d0"))
}
