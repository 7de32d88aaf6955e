//! The forms in which every view gives its results. All text in them is the guest's own, and not
//! yet escaped.

use std::io::{self, Write};

use pinball_format::text::escape;

use super::graph::Graph;

/// The results of a view.
pub trait Report {
    fn tables(&self) -> Vec<Table>;
    /// The one that the view ranks by comes first.
    fn graphs(&self) -> Vec<Graph>;
    fn timeline(&self) -> Timeline;
}

/// A sentence, and rows under it.
pub struct Table {
    pub caption: String,
    /// Every column but the last holds figures.
    pub columns: &'static [&'static str],
    /// The last cell of a row may have several lines.
    pub rows: Vec<(Vec<String>, Vec<String>)>,
}

impl Table {
    /// Writes at most `most` rows, each with at most `most_lines` lines.
    pub fn write(&self, out: &mut impl Write, most: usize, most_lines: usize) -> io::Result<()> {
        writeln!(out, "{}", self.caption)?;
        let (rows, Some((last, columns))) =
            (&self.rows[..most.min(self.rows.len())], self.columns.split_last())
        else {
            return Ok(());
        };
        let heading = (columns.iter().map(|&name| name.into()).collect(), vec![last.to_string()]);
        let shown = || [&heading].into_iter().filter(|_| !rows.is_empty()).chain(rows);
        let width = |column: usize| shown().map(|row| escape(&row.0[column]).chars().count()).max();
        let widths: Vec<_> = (0..columns.len()).map(|it| width(it).unwrap_or(0)).collect();
        for (figures, lines) in shown() {
            let cells = figures.iter().map(escape).zip(&widths);
            let mut margin: String =
                cells.map(|(cell, width)| format!("  {cell:>width$}")).collect();
            for line in lines.iter().take(most_lines) {
                writeln!(out, "{margin}  {}", escape(line))?;
                margin = " ".repeat(widths.iter().map(|width| width + 2).sum::<usize>() + 2);
            }
        }
        match self.rows.len() - rows.len() {
            0 => Ok(()),
            more => writeln!(out, "  and {more} more, which --json lists"),
        }
    }
}

/// What the moments of a timeline are.
#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    Count,
    Nanoseconds,
}

/// What happened when.
pub struct Timeline {
    pub axis: Axis,
    pub tracks: Vec<Track>,
    pub counters: Vec<Counter>,
}

/// What one thread did.
pub struct Track {
    pub thread: u32,
    pub name: String,
    /// By their starts. One that lies inside another comes after it.
    pub slices: Vec<Slice>,
}

pub struct Slice {
    pub name: String,
    /// A word for its kind, which chooses its colour.
    pub category: &'static str,
    pub start: u64,
    pub end: u64,
}

/// A number of bytes that changes. All counters of a timeline have the same moments.
pub struct Counter {
    pub name: &'static str,
    /// Each moment, with the value from then on.
    pub values: Vec<(u64, u64)>,
}
