//! What the image learns when it starts: one more environment variable, which the guest never sees.

use alloc::vec::Vec;

use pinball_format::event::{Standard, Task};
use pinball_format::wire;
use pinball_guest::Count;
use serde::{Deserialize, Serialize};

const PREFIX: &[u8] = b"PINBALL_HANDOFF=";

/// The resource limits that the guest only believes it has lowered: `RLIMIT_FSIZE`, `RLIMIT_DATA`,
/// `RLIMIT_NOFILE` and `RLIMIT_AS`.
pub const EMULATED_LIMITS: [u32; 4] = [1, 2, 7, 9];

/// A file's device and inode.
pub type Identity = (u64, u64);

/// The descriptors that the guest must not see.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Descriptors {
    /// To the supervisor.
    pub socket: i32,
    /// The [`Control`](crate::Control) file.
    pub control: i32,
    /// The image, for `execve`.
    pub image: i32,
    /// The guest's program; -1 until it has been opened.
    pub program: i32,
    /// A pipe whose end of file ends the recording of a running process; -1 in any other.
    pub detach_pipe: i32,
}

impl Descriptors {
    /// None is open.
    pub const NONE: Self =
        Self { socket: -1, control: -1, image: -1, program: -1, detach_pipe: -1 };
}

/// How much of a run is logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Logged {
    /// Every process.
    #[default]
    All,
    /// The first process only, and of that little more than these counts.
    Range {
        /// The first.
        start: u64,
        /// The last.
        end: u64,
    },
    /// The same, from just before the `nth` run of an instruction.
    From {
        /// Where it is; `None` for a symbol, which the supervisor finds.
        address: Option<u64>,
        /// From 1.
        nth: u64,
        /// How many instructions.
        length: u64,
    },
    /// Nothing, or nothing more.
    Nothing,
}

/// Which checkpoints are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Checkpointing {
    /// None.
    #[default]
    Off,
    /// Ever further apart, each with the pages that have changed.
    Incremental,
    /// The same, but close enough to replay even a short run in parts.
    Dense,
    /// About once in this many milliseconds, each with all pages.
    Periodic(u64),
}

/// How the threads of a process run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Threading {
    /// Side by side while that is faster, and otherwise in turns.
    #[default]
    Auto,
    /// One at a time.
    Turns,
    /// Side by side, whatever it costs.
    Parallel,
}

/// What holds for a whole recording.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The CPU level, as its number.
    pub level: u8,
    /// The seed of a chaotic schedule.
    pub chaos: Option<u64>,
    /// It is `Turns` in a chaotic schedule.
    pub threading: Threading,
    /// How many threads of a process may run at once.
    pub lanes: u8,
    /// Programs and libraries are stored whole, however large.
    pub whole_files: bool,
    /// What is still to be logged.
    pub logged: Logged,
    /// It is `Off` unless all is logged.
    pub checkpointing: Checkpointing,
    /// The files of stdout and stderr, unless they are such as `/dev/null`, which anyone may open
    /// for reasons of their own.
    pub destinations: [Option<Identity>; 2],
}

/// The `execve` that led here.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resumed {
    /// The call's number.
    pub number: u64,
    /// Its arguments.
    pub arguments: [u64; 6],
    /// The digest of the stream; `None` if a new stream starts.
    pub chain: Option<u64>,
    /// The number of the process's next thread.
    pub next_thread: u32,
    /// The guest's signal mask.
    pub mask: u64,
    /// The signals that it ignores.
    pub ignored: u64,
    /// The recorded thread that made the process: the number and the id of its process, and its id.
    pub parent: Option<[u32; 3]>,
}

/// All that outlives an `execve`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handoff {
    /// See [`Descriptors`].
    pub descriptors: Descriptors,
    /// See [`Settings`].
    pub settings: Settings,
    /// The program, as it was named.
    pub path: Vec<u8>,
    /// Who runs it.
    pub task: Task,
    /// The process's count.
    pub count: Count,
    /// `None` for the first program.
    pub resumed: Option<Resumed>,
    /// The guest's descriptors for the recording's stdout and stderr.
    pub standard: Vec<(i32, Standard)>,
    /// The soft and hard values of [`EMULATED_LIMITS`].
    pub limits: [[u64; 2]; 4],
    /// The instructions of the guest's seccomp filters, oldest first.
    pub filters: Vec<Vec<u64>>,
}

impl Handoff {
    /// The variable, as `NAME=value`: two letters for each byte.
    pub fn to_variable(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        wire::encode(self, &mut bytes);
        let letters = bytes.iter().flat_map(|byte| [b'a' + (byte >> 4), b'a' + (byte & 15)]);
        PREFIX.iter().copied().chain(letters).collect()
    }

    /// The inverse of [`Self::to_variable`].
    pub fn from_variable(variable: &[u8]) -> Option<Self> {
        let pairs = variable.strip_prefix(PREFIX)?.as_chunks().0;
        let byte = |&[high, low]: &[u8; 2]| high.wrapping_sub(b'a') << 4 | low.wrapping_sub(b'a');
        wire::decode(&pairs.iter().map(byte).collect::<Vec<_>>()).ok().map(|(handoff, _)| handoff)
    }
}
