//! Opens a pinball for a command that replays it, and tells the user what was chosen for them.

use std::path::Path;
use std::sync::Arc;

use pinball_analysis::subject::Subject;
use pinball_format::Pinball;
use pinball_replayer::{Error, ProcessChoice, Recording};

use crate::failure::Failure;
use crate::output::{say, warn};

pub fn open(dir: &Path, partial: bool) -> Result<Arc<Recording>, Failure> {
    let recording = Recording::open(dir, partial)?;
    recording.vendor_warning().into_iter().for_each(warn);
    Ok(recording)
}

/// The number of the process that `--process` names, if it was given.
pub fn chosen(pinball: &Pinball, process: &Option<ProcessChoice>) -> Result<Option<u32>, Error> {
    Ok(process.as_ref().map(|choice| choice.resolve(pinball.manifest())).transpose()?)
}

/// The process of `--process`, or else the busiest. It must have the thread of `--thread`.
pub fn subject(
    recording: Arc<Recording>,
    process: &Option<ProcessChoice>,
    thread: Option<u32>,
) -> Result<Subject, Failure> {
    let process = chosen(recording.pinball(), process)?;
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
