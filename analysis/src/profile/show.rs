//! The views as tables, for a terminal or a page.

use std::cmp::Reverse;
use std::io::{self, Write};

use pinball_format::text::escape;
use pinball_format::units::{show_count, show_size};

use super::hotspots::Hotspots;
use super::memory::Memory;
use super::places::Caller;
use super::threads::Threads;

/// A sentence, and rows under it. All text is the guest's own, not yet escaped.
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
        let width = |column: usize| shown().map(|row| row.0[column].len()).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns.len()).map(width).collect();
        for (figures, lines) in shown() {
            let cells = figures.iter().zip(&widths);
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

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn stack(first: String, callers: &[Caller]) -> Vec<String> {
    [first].into_iter().chain(callers.iter().map(Caller::to_string)).collect()
}

impl Hotspots {
    pub fn tables(&self) -> Vec<Table> {
        let functions = self.functions.iter().map(|it| {
            let [own, total, calls] = [it.own, it.total, it.calls].map(show_count);
            let figures = vec![own, percent(it.own, self.instructions), total, calls];
            (figures, vec![format!("{} ({})", it.name, it.image)])
        });
        let mut lines: Vec<_> = self
            .functions
            .iter()
            .flat_map(|it| it.lines.iter().map(move |line| (it, line)))
            .collect();
        lines.sort_by_key(|(_, line)| Reverse(line.own));
        let caption = match lines.is_empty() {
            true => "No source line is known; compile with -g.",
            false => "By source line:",
        };
        let lines = lines.into_iter().map(|(function, it)| {
            let figures = vec![show_count(it.own), percent(it.own, self.instructions)];
            (figures, vec![format!("{}:{} ({})", it.file, it.line, function.name)])
        });
        vec![
            Table {
                caption: format!("{} instructions, by function:", show_count(self.instructions)),
                columns: &["self", "share", "total", "calls", "function"],
                rows: functions.collect(),
            },
            Table {
                caption: caption.into(),
                columns: &["self", "share", "line"],
                rows: lines.collect(),
            },
        ]
    }
}

impl Memory {
    pub fn tables(&self) -> Vec<Table> {
        let peaks = self.sites.iter().map(|it| {
            let figures = [
                show_size(it.peak_bytes),
                show_count(it.allocations),
                show_size(it.allocated_bytes),
            ];
            (figures.into(), stack(it.allocator.into(), &it.stack))
        });
        let mut leaks: Vec<_> = self.sites.iter().filter(|it| it.leaked_blocks > 0).collect();
        leaks.sort_by_key(|it| Reverse(it.leaked_bytes));
        let leaks = leaks.into_iter().map(|it| {
            let figures = vec![show_size(it.leaked_bytes), show_count(it.leaked_blocks)];
            (figures, stack(it.allocator.into(), &it.stack))
        });
        let (allocations, peak) = (show_count(self.allocations), show_size(self.peak_bytes));
        vec![
            Table {
                caption: format!("{allocations} allocations, with a peak of {peak}."),
                columns: &["peak", "allocations", "in all", "stack"],
                rows: peaks.collect(),
            },
            Table {
                caption: format!("{} still allocated at the end.", show_size(self.leaked_bytes)),
                columns: &["leaked", "blocks", "stack"],
                rows: leaks.collect(),
            },
        ]
    }
}

impl Threads {
    pub fn tables(&self) -> Vec<Table> {
        let cell = self
            .threads
            .iter()
            .map(|it| it.instructions)
            .sum::<u64>()
            .div_ceil(super::threads::CELLS as u64);
        let mark = |pair: &[u64]| {
            let eighths = (4 * pair.iter().sum::<u64>()).div_ceil(cell.max(1)).min(8);
            ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][eighths as usize]
        };
        let threads = self.threads.iter().map(|it| {
            let figures =
                vec![it.thread.to_string(), show_count(it.instructions), show_count(it.turns)];
            (figures, vec![it.timeline.chunks(2).map(mark).collect()])
        });
        let waits = self.waits.iter().map(|it| {
            let waited_for = it.waited_for.map_or("-".into(), |thread| thread.to_string());
            let figures = [
                it.thread.to_string(),
                waited_for,
                show_count(it.count),
                show_count(it.instructions),
            ];
            let state = if it.unfinished { ", until the end" } else { "" };
            (figures.into(), stack(format!("on {}{state}", it.lock), &it.stack))
        });
        let caption = match self.waits.is_empty() {
            true => "No thread slept on a lock.",
            false => "Waits, with the instructions that ran meanwhile:",
        };
        vec![
            Table {
                caption: "Threads, with their share of each part of the run:".into(),
                columns: &["thread", "instructions", "turns", "timeline"],
                rows: threads.collect(),
            },
            Table {
                caption: caption.into(),
                columns: &["thread", "waited for", "times", "instructions", "lock and stack"],
                rows: waits.collect(),
            },
        ]
    }
}
