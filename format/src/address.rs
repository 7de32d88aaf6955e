//! `N.address`: the ranges that a process ever mapped, as text.

use std::ops::Range;

/// The last line ties the file to its pinball.
pub fn to_text(id: &str, process: u32, ranges: &[Range<u64>]) -> String {
    let lines = ranges.iter().map(|range| format!("{:#x} {:#x}\n", range.start, range.end));
    lines.chain([format!("# pinball {id} process {process}\n")]).collect()
}

/// `None` unless the ranges ascend and do not overlap.
pub fn parse(bytes: &[u8]) -> Option<Vec<Range<u64>>> {
    let number = |field: &str| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok();
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for line in str::from_utf8(bytes).ok()?.lines().filter(|line| !line.starts_with('#')) {
        let (start, end) = line.split_once(' ')?;
        let range = number(start)?..number(end)?;
        if range.is_empty() || ranges.last().is_some_and(|last| last.end > range.start) {
            return None;
        }
        ranges.push(range);
    }
    Some(ranges)
}
