//! A page of a profile's tables.

use std::io::{self, Write};

use super::html::{self, text};
use crate::profile::Table;

const MOST_ROWS: usize = 500;

pub fn write(out: &mut impl Write, title: &str, tables: &[Table]) -> io::Result<()> {
    html::begin(out, title)?;
    for Table { caption, columns, rows } in tables {
        writeln!(out, "<h2>{}</h2>\n<table><tr>", text(caption))?;
        for column in columns.iter().filter(|_| !rows.is_empty()) {
            write!(out, "<th>{column}</th>")?;
        }
        for (figures, lines) in rows.iter().take(MOST_ROWS) {
            write!(out, "</tr>\n<tr style=\"vertical-align:top\">")?;
            for figure in figures {
                write!(out, "<td class=\"number\">{}</td>", text(figure))?;
            }
            let lines: Vec<_> = lines.iter().map(|line| text(line)).collect();
            write!(out, "<td><code>{}</code></td>", lines.join("<br>"))?;
        }
        writeln!(out, "</tr></table>")?;
        if rows.len() > MOST_ROWS {
            writeln!(out, "<p>And {} more, which --json lists.</p>", rows.len() - MOST_ROWS)?;
        }
    }
    html::end(out)
}
