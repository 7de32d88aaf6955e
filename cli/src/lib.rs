//! Record, open, verify and replay pinballs, and watch a replay with a [`Tool`] of your own.
//!
//! ```no_run
//! use pinball::{Block, Pinball, Tool, Wants};
//!
//! struct Counter(usize);
//!
//! impl Tool for Counter {
//!     fn wants(&self) -> Wants {
//!         Wants::default().blocks()
//!     }
//!
//!     fn block(&mut self, block: &Block) {
//!         self.0 += block.instructions.len();
//!     }
//! }
//!
//! let pinball = Pinball::open("run")?;
//! let mut counter = Counter(0);
//! pinball.replay_with(pinball.first_process(), &mut counter)?;
//! println!("{} instructions", counter.0);
//! # Ok::<(), pinball::Error>(())
//! ```
#![deny(missing_docs)]

use std::ffi::OsString;
use std::fmt::{self, Display};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

/// The decoder whose `Instruction` a [`Block`] holds.
pub use iced_x86;
pub use pinball_format::Exit;
use pinball_format::event::Standard;
pub use pinball_replayer::ReadError;
pub use pinball_replayer::tool::{
    self, Access, Block, Code, Guest, Probe, Symbol, Syscall, Tool, Transfer, Wants,
};
use pinball_replayer::{Output, Recording, Session, default_jobs, replay_all};

/// Why something failed. It displays as one line: the cause, then the remedy.
#[derive(Debug)]
pub struct Error(Box<dyn std::error::Error + Send + Sync>);

impl Error {
    fn new(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self(Box::new(cause))
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&pinball_format::text::escape(self.0.to_string()))
    }
}

impl std::error::Error for Error {}

/// Something that keeps a pinball from being complete.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// A stable name, as in `pinball verify --json`.
    pub code: &'static str,
    /// What was found, and in which file.
    pub message: String,
    /// What to do about it.
    pub remedy: &'static str,
}

/// Runs a command, with the caller's environment and standard streams, and records it into a new
/// directory. Returns how it ended; `Ok` means that the pinball is complete.
///
/// ```
/// let scratch = tempfile::tempdir()?;
/// let dir = scratch.path().join("run");
/// let exit = pinball::record(["sh", "-c", "echo hello; exit 3"], &dir)?;
/// assert_eq!(exit, pinball::Exit::Code(3));
/// assert!(pinball::verify(&dir)?.is_empty());
///
/// let mut output = Vec::new();
/// pinball::Pinball::open(&dir)?.replay(&mut output, std::io::sink())?;
/// assert_eq!(output, b"hello\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn record(
    command: impl IntoIterator<Item: Into<OsString>>,
    dir: impl AsRef<Path>,
) -> Result<Exit, Error> {
    let command: Vec<OsString> = command.into_iter().map(Into::into).collect();
    let recorded = pinball_recorder::record(&command, dir.as_ref(), &Default::default(), &|_| {})
        .map_err(Error::new)?;
    let shortcoming = recorded.manifest.map_err(Error::new)?.shortcomings().into_iter().next();
    shortcoming.map_or(Ok(recorded.exit), |problem| Err(Error::new(problem)))
}

/// Checks every byte of a pinball without running it. It is complete if there is no problem,
/// whatever the program's status was. Fails only if `dir` is no pinball at all.
pub fn verify(dir: impl AsRef<Path>) -> Result<Vec<Problem>, Error> {
    let problems = pinball_format::verify(dir.as_ref()).map_err(Error::new)?.problems;
    let publish = |found: pinball_format::Problem| Problem {
        code: found.code.name_and_remedy().0,
        message: found.message,
        remedy: found.remedy,
    };
    Ok(problems.into_iter().map(publish).collect())
}

/// A complete pinball that this machine can replay.
pub struct Pinball(Arc<Recording>);

impl Pinball {
    /// Fails if it is incomplete or damaged, or needs a feature that this CPU lacks.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Recording::open(dir.as_ref(), false).map(Self).map_err(Error::new)
    }

    /// The process that the others descend from: 0, except in a region of another process.
    pub fn first_process(&self) -> u32 {
        self.0.first_process()
    }

    /// The numbers of all processes, in the order of their birth.
    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.0.pinball().manifest().processes.iter().map(|process| process.index)
    }

    /// How the first process ended; `None` if its end was not recorded.
    pub fn exit(&self) -> Option<Exit> {
        self.0.pinball().manifest().process(self.first_process())?.exit()
    }

    /// Replays every process, and writes their output again. `Ok` means that it was exact.
    pub fn replay(
        &self,
        mut stdout: impl Write + Send,
        mut stderr: impl Write + Send,
    ) -> Result<(), Error> {
        let mut sink = |output: Output, bytes: &[u8]| match output.stream {
            Standard::Out => stdout.write_all(bytes),
            Standard::Error => stderr.write_all(bytes),
        };
        replay_all(&self.0, default_jobs(), &mut sink).map(drop).map_err(Error::new)
    }

    /// Replays one process with a tool, and drops its output.
    pub fn replay_with(&self, process: u32, tool: &mut (impl Tool + ?Sized)) -> Result<(), Error> {
        let replay = |mut session: Session| tool::run(&mut session, tool, None);
        Session::open(&self.0, process).and_then(replay).map(drop).map_err(Error::new)
    }
}
