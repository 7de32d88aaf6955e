//! Results on stdout, and messages on stderr. A guest's text is escaped in both.

use std::fmt::Display;
use std::io::{self, Write};

use pinball_format::text::escape;
use serde::Serialize;

/// Writes a line to stderr. If that is full or closed there is nobody to tell, and the work goes on.
pub fn status_line(line: impl Display) {
    let _ = io::stderr().write_all((escape(line.to_string()) + "\n").as_bytes());
}

pub fn say(message: impl Display) {
    status_line(format_args!("pinball: {message}"));
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

/// Writes `value` as one line of JSON.
pub fn json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    // JSON lets DEL, C1 controls and changes of direction stand, and a terminal obeys them.
    let text = serde_json::to_string(value)?;
    for run in text.split_inclusive(|character| character > '~') {
        match run.char_indices().next_back().filter(|&(_, last)| last > '~') {
            Some((index, last)) => {
                out.write_all(&run.as_bytes()[..index])?;
                for unit in last.encode_utf16(&mut [0; 2]) {
                    write!(out, "\\u{unit:04x}")?;
                }
            }
            None => out.write_all(run.as_bytes())?,
        }
    }
    writeln!(out)
}
