//! Results on stdout.

use std::io::{self, Write};

use serde::Serialize;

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
