//! A region as a PinPoints file gives it: by counts, or by how often some instructions have run.

use crate::simpoint::Selection;

/// A region, with `B` saying where it lies.
#[derive(Clone, Debug, PartialEq)]
pub struct Region<B> {
    /// Unique in its file. PinPoints makes it the cluster plus 1.
    pub id: u64,
    /// The thread whose instructions are counted; `None` for all (`global`).
    pub thread: Option<u32>,
    /// The slice that the comment names, if it does.
    pub slice: Option<usize>,
    pub weight: f64,
    pub bounds: B,
}

/// The instructions `start..start + length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    pub start: u64,
    pub length: u64,
}

/// The moment just before an instruction runs for the `count`th time, from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// Its address in the run that was profiled. In another run, go by `image` and `offset`.
    pub address: u64,
    /// The file's name, without its directory.
    pub image: String,
    /// From the image's lowest address.
    pub offset: u64,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: Marker,
    pub end: Marker,
    /// How often the instruction of `end` runs from `start` on.
    pub end_relative_count: u64,
    pub length: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Markers {
    pub span: Span,
    pub warmup: Option<Span>,
    /// The cluster's instructions over those of a mean slice.
    pub multiplier: f64,
}

/// The regions of one file, in its order. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub enum Regions {
    ByCount(Vec<Region<Counts>>),
    ByAddress(Vec<Region<Markers>>),
}

/// The regions of a selection, given the lengths of the slices that it was made from.
pub fn from_selection(
    selection: &Selection,
    lengths: &[u64],
    thread: Option<u32>,
) -> Vec<Region<Counts>> {
    let regions = selection.points.iter().map(|point| Region {
        id: point.cluster as u64 + 1,
        thread,
        slice: Some(point.slice),
        weight: point.weight,
        bounds: Counts { start: lengths[..point.slice].iter().sum(), length: lengths[point.slice] },
    });
    regions.collect()
}

/// An image's name as the files have it. They have no quoting, so a character that would split a
/// field or start a spreadsheet's formula becomes `_`.
pub fn plain_field(name: &str) -> String {
    let plain = |(index, character): (usize, char)| {
        let is_formula = index == 0 && "=+-@".contains(character);
        let splits = character.is_control() || ",;\"".contains(character);
        if is_formula || splits { '_' } else { character }
    };
    name.char_indices().map(plain).collect()
}
