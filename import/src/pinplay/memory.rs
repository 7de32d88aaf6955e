//! `.address` and `.text`: the ranges, and their pages.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use pinball_format::event::PAGE;
use pinball_format::{Code, Problem};

use super::lines::{Lines, hex, name_of, problem, value};

/// 64 GiB.
const MAX_PAGES: u64 = 1 << 24;
const WORDS: usize = PAGE as usize / 8;

pub fn read_ranges(basename: &Path) -> Result<Vec<Range<u64>>, Problem> {
    let mut lines = Lines::open(basename, ".address")?;
    let (mut ranges, mut pages) = (Vec::<Range<u64>>::new(), 0);
    while lines.advance()? {
        let range = match lines.fields()[..] {
            [start, end, _, _] => hex(start).zip(hex(end)).map(|(start, end)| start..end),
            _ => None,
        };
        let range = range
            .filter(|range| !range.is_empty() && (range.start | range.end).is_multiple_of(PAGE))
            .filter(|range| ranges.last().is_none_or(|last| last.end <= range.start))
            .ok_or_else(|| lines.not("the next range of whole pages"))?;
        pages += (range.end - range.start) / PAGE;
        if pages > MAX_PAGES {
            return Err(lines.fault(Code::OverLimit, "passes the limit of 64 GiB"));
        }
        ranges.push(range);
    }
    if ranges.is_empty() {
        let what = "is empty: the logger writes it last, so it did not finish";
        return Err(problem(Code::EmptyAddressFile, &lines.name, what));
    }
    Ok(ranges)
}

/// Reads `.text` a page at a time.
pub struct Pages {
    lines: Lines,
    pub bytes: Vec<u8>,
}

impl Pages {
    pub fn open(basename: &Path) -> Result<Self, Problem> {
        Ok(Self { lines: Lines::open(basename, ".text")?, bytes: Vec::new() })
    }

    /// Reads the next page into `bytes`, and returns its address.
    pub fn advance(&mut self) -> Result<Option<u64>, Problem> {
        if !self.lines.advance()? {
            return Ok(None);
        }
        let address = self.header()?;
        self.bytes.clear();
        let mut word = 0;
        while self.bytes.len() < PAGE as usize {
            self.lines.expect("its last page is whole")?;
            let (token, room) = (self.lines.line(), WORDS - self.bytes.len() / 8);
            let parsed = match token.strip_prefix(':') {
                Some(times) => times.parse().ok().filter(|&it| it <= room).map(|it| (word, it)),
                None => value(token, word).map(|next| (next, 1)),
            };
            let times;
            (word, times) = parsed.ok_or_else(|| self.lines.not("a word of this page"))?;
            self.bytes.extend(std::iter::repeat_n(word.to_le_bytes(), times).flatten());
        }
        Ok(Some(address))
    }

    fn header(&self) -> Result<u64, Problem> {
        let fields = self.lines.fields();
        let address = fields[0].strip_prefix('/').and_then(hex);
        match (address.filter(|address| address.is_multiple_of(PAGE)), &fields[1..]) {
            (Some(address), ["0", "0"]) => Ok(address),
            (Some(_), [_, _]) => Err(self.lines.fault(Code::Unsupported, "restores a page lazily")),
            _ => Err(self.lines.not("the head of a page")),
        }
    }
}

/// For each page, which record of `.text` is its last copy: that one counts.
pub fn find_last_copies(basename: &Path) -> Result<BTreeMap<u64, u64>, Problem> {
    let mut pages = Pages::open(basename)?;
    let (mut last_copies, mut ordinal) = (BTreeMap::new(), 0);
    while let Some(address) = pages.advance()? {
        if ordinal == MAX_PAGES {
            return Err(pages.lines.fault(Code::OverLimit, "passes the limit of 64 GiB"));
        }
        last_copies.insert(address, ordinal);
        ordinal += 1;
    }
    Ok(last_copies)
}

/// The range that holds an address.
pub fn range_of(ranges: &[Range<u64>], address: u64) -> Option<&Range<u64>> {
    let after = ranges.partition_point(|range| range.end <= address);
    ranges.get(after).filter(|range| range.contains(&address))
}

pub fn compare(
    basename: &Path,
    ranges: &[Range<u64>],
    pages: &BTreeMap<u64, u64>,
) -> Result<(), Problem> {
    let mismatch =
        |suffix, what| Err(problem(Code::PagesMismatch, name_of(basename, suffix), what));
    let mut listed = ranges.iter().flat_map(|range| range.clone().step_by(PAGE as usize));
    if let Some(page) = listed.find(|page| !pages.contains_key(page)) {
        return mismatch(".text", format!("lacks the page at {page:#x}, which .address lists"));
    }
    match pages.keys().find(|&&page| range_of(ranges, page).is_none()) {
        Some(page) => mismatch(".address", format!("lacks the page at {page:#x}, which .text has")),
        None => Ok(()),
    }
}
