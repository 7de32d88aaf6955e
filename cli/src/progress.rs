//! Progress bars, which show on a terminal only.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pinball_replayer::{Client, Listener};

/// A shorter wait shows nothing.
const QUIET: Duration = Duration::from_secs(1);

/// A bar that vanishes when it is dropped.
pub fn bar(what: &'static str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:15} {wide_bar} {percent:>3}%, {eta} left");
    let style = style.expect("the template is well formed");
    ProgressBar::new(length)
        .with_style(style)
        .with_message(what)
        .with_finish(ProgressFinish::AndClear)
}

/// Shows a bar once the way to a moment of a replay has taken a while. Ctrl-C ends the process.
pub struct Seeking {
    began: Instant,
    bar: Option<ProgressBar>,
}

impl Seeking {
    pub fn begin() -> Self {
        Self { began: Instant::now(), bar: None }
    }
}

impl Listener for Seeking {}

impl Client for Seeking {
    fn advance(&mut self, done: u64, total: u64) {
        if self.began.elapsed() >= QUIET {
            let bar = self.bar.get_or_insert_with(|| bar("replaying", total));
            bar.set_length(total);
            bar.set_position(done);
        }
    }
}
