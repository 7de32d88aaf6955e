//! The page of a profile: its timeline, its flame graphs and its tables.

use std::io::{self, Write};

use super::html::{self, text};
use super::{flame_graph, timeline};
use crate::profile::{Axis, Graph, Table, Timeline};

const MOST_ROWS: usize = 100;

pub fn write(
    out: &mut impl Write,
    title: &str,
    timeline: &Timeline,
    graphs: &[Graph],
    tables: &[Table],
) -> io::Result<()> {
    html::begin(out, title)?;
    if timeline.axis == Axis::Count {
        timeline::write(out, timeline)?;
    }
    flame_graph::write(out, graphs)?;
    tables.iter().try_for_each(|table| write_table(out, table))?;
    html::end(out)
}

fn write_table(out: &mut impl Write, Table { caption, columns, rows }: &Table) -> io::Result<()> {
    writeln!(out, "<h2>{}</h2>\n<table class=\"rows\"><tr>", text(caption))?;
    for (index, column) in columns.iter().enumerate().filter(|_| !rows.is_empty()) {
        let class = if index + 1 < columns.len() { " class=\"number\"" } else { "" };
        write!(out, "<th{class}>{column}</th>")?;
    }
    for (figures, lines) in rows.iter().take(MOST_ROWS) {
        write!(out, "</tr>\n<tr>")?;
        html::write_numbers(out, &Vec::from_iter(figures.iter().map(|figure| text(figure))))?;
        let lines: Vec<_> = lines.iter().map(|line| text(line)).collect();
        write!(out, "<td><code>{}</code></td>", lines.join("\n"))?;
    }
    writeln!(out, "</tr></table>")?;
    if rows.len() > MOST_ROWS {
        writeln!(out, "<p>And {} more, which --json lists.</p>", rows.len() - MOST_ROWS)?;
    }
    Ok(())
}
