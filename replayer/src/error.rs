//! Why a replay failed. Each message names the cause, and then the remedy.

use std::fmt::{self, Display};
use std::io;

use pinball_format::event::Task;
use pinball_format::{OpenError, Problem};
use pinball_guest::{Count, GuestAddr};
use pinball_protocol::Difference;

use crate::choice::ChoiceError;

/// Why a replay failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no pinball, or no use in its manifest.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The pinball is incomplete or damaged.
    #[error("{0}")]
    Damaged(#[from] Problem),
    /// The guest did something else than it did when it was recorded.
    #[error("{0}")]
    Diverged(Box<Divergence>),
    /// This CPU cannot run the guest.
    #[error(
        "this CPU lacks {}, which the recorded program needs; replay on a CPU that has it, or \
         record again with --cpu x86-64-v3 or --cpu x86-64-v2",
        .0.join(", ")
    )]
    MissingFeatures(Vec<String>),
    /// No such process.
    #[error("the pinball has no process {0}; `pinball info` lists them")]
    NoSuchProcess(u32),
    /// A name fits no process, or several.
    #[error("{0}")]
    NoSuchChoice(#[from] ChoiceError),
    /// The process never comes to a point. The text has the cause and the remedy.
    #[error("{0}")]
    NoSuchPoint(String),
    /// The guest's addresses leave none for the engine.
    #[error("the guest leaves the engine no 254 MB under 2 GB; it cannot be replayed")]
    NoRoom,
    /// The system refused something that the sandbox needs.
    #[error("cannot start the replay's sandbox: {0}; {remedy}", remedy = pinball_images::remedy(.0))]
    CannotStart(std::io::Error),
    /// A hard limit leaves the sandbox no room.
    #[error(
        "a replay reserves 6 GB of address space (not of memory); raise `ulimit -v` and `ulimit -d`"
    )]
    NoAddressSpace,
    /// The sandbox ended by itself, or broke the protocol.
    #[error(
        "the replay's sandbox failed: {0}; check the memory and process limits, and report it if they are ample"
    )]
    Sandbox(String),
    /// The sandbox cannot be copied safely here.
    #[error(
        "the replay's sandbox cannot fork here: seccomp has no listener for us, and ptrace fails ({0}); \
         allow ptrace, or replay outside this container or tracer"
    )]
    NoForks(nix::errno::Errno),
    /// A debugger cannot be served. The text has the cause and the remedy.
    #[error("{0}")]
    Debugger(String),
    /// The [`Client`](crate::Client) has ended the wait.
    #[error("it was interrupted; give the same command again")]
    Interrupted,
    /// The caller's own output failed.
    #[error("cannot write the output: {0}; send it somewhere else")]
    Output(io::Error),
}

impl Error {
    pub(crate) fn scratch(cause: io::Error) -> Self {
        Self::Debugger(format!(
            "cannot write the debugger's files: {cause}; set TMPDIR to a roomy directory with a short path"
        ))
    }

    pub(crate) fn sandbox(cause: impl Display) -> Self {
        Self::Sandbox(cause.to_string())
    }
}

/// Where a replay left its recording.
#[derive(Clone, Debug)]
pub struct Divergence {
    /// The process and thread.
    pub task: Task,
    /// The process's count.
    pub count: Count,
    /// The instruction's address.
    pub address: GuestAddr,
    /// Its function or image, if it has one.
    pub symbol: Option<String>,
    /// What differs.
    pub difference: Difference,
}

impl Display for Divergence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { task: Task { process, thread }, count, address, symbol, difference } = self;
        let Difference { subject, expected, actual } = difference;
        write!(
            out,
            "the replay diverged in process {process}, thread {thread}, at count {count}, at {address} \
             ({}): for {subject}, expected {expected}, found {actual}; replay an unaltered copy, on a CPU \
             of the vendor that recorded it",
            symbol.as_deref().unwrap_or("no symbol"),
        )
    }
}
