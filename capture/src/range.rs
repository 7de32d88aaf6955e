//! Records only a range of a run.
//!
//! The recorder logs a little more than the range into a temporary pinball, and the exact region is
//! cut from a replay of that.

use std::ffi::OsString;
use std::path::Path;

use pinball_format::event::Topic;
use pinball_format::units::show_count;
use pinball_format::{Destination, Exit, Manifest, WriteError, WriteOptions};
use pinball_recorder::{Logged, Options, Recorded, Recorder};
use pinball_replayer::slice::{self, SliceError};
use pinball_replayer::{Point, Recording};

use crate::Notify;

/// A part of the first process's run.
#[derive(Clone, Debug)]
pub struct Range {
    /// Its first instruction.
    pub start: Point,
    /// `None` for all the rest.
    pub length: Option<u64>,
    /// Where it ends, in place of a length. The log then runs to the program's end.
    pub end: Option<Point>,
}

/// Why a range was not recorded.
#[derive(Debug, thiserror::Error)]
pub enum RangeError {
    /// The program did not start.
    #[error(transparent)]
    Record(#[from] pinball_recorder::Error),
    /// The program ran.
    #[error("the program {0}, but there is no region: {1}")]
    NoRegion(Exit, Box<NoRegion>),
}

/// Why a run gave no region.
#[derive(Debug, thiserror::Error)]
pub enum NoRegion {
    /// The log could not be written.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// The log misses something, which the text names.
    #[error("{0}")]
    Lost(String),
    /// The first instruction did not run often enough.
    #[error("{}", .start.explain_miss(0, *.had_symbol, *.hits))]
    Missed {
        /// The point.
        start: Point,
        /// Whether any file had its symbol.
        had_symbol: bool,
        /// How often it did run.
        hits: u64,
    },
    /// The process ended at this count, before the range.
    #[error("its log ends at count {}; start before that", show_count(*.0))]
    EndsEarly(u64),
    /// The process was killed before it logged anything.
    #[error("it never came to the range; start earlier")]
    NothingLogged,
    /// The region could not be cut from the log.
    #[error(transparent)]
    Slice(#[from] SliceError),
}

/// Runs a command, and writes the region to `dir`. Unless it `keeps_passed`, a run that passes gives
/// `None`.
pub fn record_range(
    command: &[OsString],
    range: &Range,
    dir: &Path,
    options: Options,
    keeps_passed: bool,
    notify: Notify,
) -> Result<Option<Recorded>, RangeError> {
    // A place that cannot be used is refused before the program runs.
    let destination = Destination::reserve(dir, options.write.force);
    let scratch = destination.and_then(|it| it.scratch()).map_err(pinball_recorder::Error::from)?;
    let log = scratch.path().join(dir.file_name().unwrap_or("log".as_ref()));
    let symbol = match &range.start {
        Point::Symbol { name, .. } => name.clone(),
        _ => String::new(),
    };
    let options = Options { logged: range.logged(), symbol, ..options };
    let recorder = Recorder::new(&options)?;
    let run = recorder.run(command, &log, &options, &[], notify)?;
    if run.has_passed() && !keeps_passed {
        run.discard();
        return Ok(None);
    }
    let recorded = run.keep();
    // From here on, a signal is meant for us.
    drop(recorder);
    // The recorder has filled in any `%p`.
    let name = recorded.path.file_name().filter(|_| dir.file_name().is_some());
    let dir = name.map_or(dir.into(), |name| dir.with_file_name(name));
    match range.cut(&recorded, &dir, options.write) {
        Ok(region) => Ok(Some(Recorded { path: dir, manifest: Ok(region), ..recorded })),
        Err(why) => Err(RangeError::NoRegion(recorded.exit, why.into())),
    }
}

impl Range {
    fn logged(&self) -> Logged {
        let length = self.length.unwrap_or(u64::MAX);
        match self.start {
            Point::Count(start) => Logged::Range { start, end: start.saturating_add(length) },
            Point::Symbol { nth, .. } => Logged::From { address: None, nth, length },
            Point::Address { address, nth } => Logged::From { address: Some(address), nth, length },
            // Only a replay can find these, so the whole run is logged.
            Point::End | Point::Output(_) | Point::Mark { .. } => {
                Logged::Range { start: 0, end: u64::MAX }
            }
        }
    }

    fn cut(&self, log: &Recorded, dir: &Path, write: WriteOptions) -> Result<Manifest, NoRegion> {
        let start = self.start_in(log)?;
        let recording = Recording::open(&log.path, true).map_err(SliceError::from)?;
        let write = WriteOptions { atomic: true, ..write };
        let options = slice::Options { origin: "record", fat: false, write };
        let (start, length) = match &self.end {
            Some(end) => {
                slice::between(&recording, 0, &start, end, &mut ()).map_err(SliceError::from)?
            }
            None => (start, self.length.unwrap_or(u64::MAX)),
        };
        Ok(slice::slice(&recording, 0, (&start, length, 0), dir, options, &mut ())?)
    }

    /// Where the range starts in the log.
    fn start_in(&self, log: &Recorded) -> Result<Point, NoRegion> {
        let manifest = log.manifest.as_ref().map_err(WriteError::clone)?;
        if let Some(note) = manifest.notes.iter().find(|note| note.topic == Topic::Lost) {
            return Err(NoRegion::Lost(note.text.clone()));
        }
        let process = manifest.process(0).filter(|process| process.instructions != 0);
        match (&self.start, process) {
            (Point::Symbol { nth, .. } | Point::Address { nth, .. }, _) if log.hits < *nth => {
                let (start, had_symbol) = (self.start.clone(), log.had_symbol);
                Err(NoRegion::Missed { start, had_symbol, hits: log.hits })
            }
            (_, None) => Err(NoRegion::NothingLogged),
            (&Point::Count(start), Some(process)) if process.instructions <= start => {
                Err(NoRegion::EndsEarly(process.instructions))
            }
            (Point::Count(_) | Point::End | Point::Output(_) | Point::Mark { .. }, _) => {
                Ok(self.start.clone())
            }
            (_, Some(process)) => Ok(Point::Count(process.first_count)),
        }
    }
}
