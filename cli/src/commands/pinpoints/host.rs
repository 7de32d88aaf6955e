//! What the phases show on stderr, and their way to the recorder.

use std::ffi::OsString;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::ProgressBar;
use pinball_analysis::pinpoints::{Host, Step};
use pinball_analysis::summary::Phase;
use pinball_format::text::escape;

use crate::commands::record;
use crate::progress;

pub struct Terminal {
    keeps_stdout: bool,
    bar: Mutex<Option<ProgressBar>>,
}

impl Terminal {
    /// With `keeps_stdout`, the program's stdout goes to stderr.
    pub fn new(keeps_stdout: bool) -> Self {
        Self { keeps_stdout, bar: Mutex::default() }
    }

    fn bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Host for Terminal {
    fn record(&self, command: &[OsString], cpu: &str, dir: &Path) -> Result<(), String> {
        record::for_tool(command, record::parse_level(cpu)?, dir, self.keeps_stdout)
    }

    fn progress(&self, step: Step, done: u64, total: u64) {
        let mut bar = self.bar();
        let bar = bar.get_or_insert_with(|| progress::bar(step.name(), total));
        bar.set_length(total);
        bar.set_position(done);
    }

    fn ended(&self, Phase { name, status, reason }: &Phase) {
        *self.bar() = None;
        let reason = reason.as_ref().map_or(String::new(), |it| format!(": {}", escape(it)));
        eprintln!("{name:15} {}{reason}", status.name());
    }

    fn warn(&self, note: &str) {
        eprintln!("pinball: warning: {}", escape(note));
    }
}
