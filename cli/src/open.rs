//! Opens a pinball for a command that replays it, and tells the user what was chosen for them.

use std::path::Path;
use std::sync::Arc;

use pinball_analysis::subject::Subject;
use pinball_replayer::Recording;

use crate::failure::Failure;
use crate::output::{say, warn};

pub fn open(dir: &Path, partial: bool) -> Result<Arc<Recording>, Failure> {
    let recording = Recording::open(dir, partial)?;
    recording.vendor_warning().into_iter().for_each(warn);
    Ok(recording)
}

/// The process of `--process`, or else the busiest. It must have the thread of `--thread`.
pub fn subject(
    recording: Arc<Recording>,
    process: Option<u32>,
    thread: Option<u32>,
) -> Result<Subject, Failure> {
    let subject = Subject::choose(recording, process)?;
    subject.explain_default().filter(|_| process.is_none()).into_iter().for_each(say);
    match thread {
        Some(thread) if !subject.has_thread(thread)? => Err(Failure::usage(format!(
            "no thread {thread} runs in process {}; `pinball profile --view threads` lists them",
            subject.index()
        ))),
        _ => Ok(subject),
    }
}
