//! The text that shows a debugger's user how far a long move has come.

use std::time::{Duration, Instant};

/// A shorter wait shows nothing.
const QUIET: Duration = Duration::from_secs(1);
/// Between two updates: of one line on a terminal, and of a log.
const REDRAWN: Duration = Duration::from_millis(200);
const LOGGED: Duration = Duration::from_secs(5);
const ERASE: &str = "\r\x1b[K";

pub struct Meter {
    is_terminal: bool,
    due: Instant,
    /// Our line is on the terminal.
    is_shown: bool,
    /// The program's last output has left a line open.
    is_in_line: bool,
}

impl Meter {
    pub fn new(is_terminal: bool) -> Self {
        Self { is_terminal, due: Instant::now() + QUIET, is_shown: false, is_in_line: false }
    }

    /// What to print now, if anything.
    pub fn update(&mut self, done: u64, total: u64) -> Option<String> {
        if self.is_in_line || Instant::now() < self.due {
            return None;
        }
        let percent = (u128::from(done) * 100 / u128::from(total.max(1))).min(99);
        let text = format!("pinball: replaying, {percent}%; Ctrl-C stops");
        (self.due, self.is_shown) =
            (Instant::now() + if self.is_terminal { REDRAWN } else { LOGGED }, self.is_terminal);
        Some(if self.is_terminal { format!("{ERASE}{text}") } else { text + "\n" })
    }

    /// Begins a new quiet time, since the user is about to be shown `next`. Returns what to print first.
    pub fn clear(&mut self, next: &[u8]) -> &'static str {
        self.due = Instant::now() + QUIET;
        self.is_in_line = next.last().is_some_and(|&last| last != b'\n');
        if std::mem::take(&mut self.is_shown) { ERASE } else { "" }
    }
}
