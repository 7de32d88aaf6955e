//! From a source line to its code, by the line tables.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gimli::{Dwarf, LineProgramHeader, Reader, Unit};

/// See [`super::Dwarf::statements`]. The linker leaves the rows of discarded code, which `is_code` denies.
pub fn statements<R: Reader>(
    dwarf: &Dwarf<R>,
    file: &str,
    line: u32,
    is_code: impl Fn(u64) -> bool,
) -> Vec<u64> {
    let (wanted, line) = (Path::new(file.trim_start_matches("./")), u64::from(line));
    let (mut units, mut best, mut found) = (dwarf.units(), u64::MAX, Vec::new());
    while let Ok(Some(header)) = units.next() {
        let Ok(unit) = dwarf.unit(header) else { continue };
        let Some(program) = unit.line_program.clone() else { continue };
        let (mut rows, mut are_wanted) = (program.rows(), HashMap::new());
        while let Ok(Some((header, row))) = rows.next_row() {
            let here = row.line().map_or(0, u64::from);
            let is_wanted = || {
                path_of(dwarf, &unit, header, row.file_index())
                    .is_some_and(|it| it.ends_with(wanted))
            };
            if (line..=best).contains(&here)
                && row.is_stmt()
                && !row.end_sequence()
                && *are_wanted.entry(row.file_index()).or_insert_with(is_wanted)
                && is_code(row.address())
            {
                if here < std::mem::replace(&mut best, here) {
                    found.clear();
                }
                found.push(row.address());
            }
        }
    }
    found
}

fn path_of<R: Reader>(
    dwarf: &Dwarf<R>,
    unit: &Unit<R>,
    header: &LineProgramHeader<R>,
    index: u64,
) -> Option<PathBuf> {
    let file = header.file(index)?;
    let parts = file.directory(header).into_iter().chain([file.path_name()]);
    let parts = unit
        .comp_dir
        .clone()
        .into_iter()
        .chain(parts.filter_map(|it| dwarf.attr_string(unit, it).ok()));
    // An absolute part replaces those before it.
    parts.map(|part| Some(part.to_string_lossy().ok()?.into_owned())).collect()
}
