//! What a recorded process and its supervisor share. Internal to `pinball`.
//!
//! All processes send [`Message`]s over one socket, whose end of file tells the supervisor that the
//! last of them has gone. They share one [`Control`] page. Each address space has a [`ring`].
#![no_std]
#![deny(missing_docs)]

extern crate alloc;

mod attachment;
mod handoff;
pub mod pagemap;
pub mod places;
pub mod ring;

use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use pinball_format::event::ObjectId;
use serde::{Deserialize, Serialize};

pub use self::attachment::{Attachment, Contents, Leaving, Region, Restart, Rseq, Stubs, Thread};
pub use self::handoff::{
    Descriptors, EMULATED_LIMITS, Handoff, Identity, Logged, Resumed, Settings,
};

/// Programs and libraries are stored, and noted as used, in pieces of this size.
pub const PIECE: u64 = 128 << 10;

/// The state components that a running process may have in use: ours, and the rights of its
/// protection keys.
pub const VISITED_COMPONENTS: u64 = 0x2e7;
/// A file that changed within this many seconds may well change again.
pub const RECENT_SECONDS: i64 = 10;

/// From a recorded process to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message<'a> {
    /// The first program can be loaded. It waits for one byte in answer. A running process says it
    /// a second time, and does not wait, when its state has been logged.
    Recordable,
    /// The attached ring carries this process's events from now on.
    Hello(u32),
    /// The attached program or library has been mapped.
    File {
        /// Its name in the page store.
        id: ObjectId,
        /// Its path.
        path: &'a [u8],
        /// Store all of it, not only what is asked for.
        whole: bool,
        /// It may change at any moment, so this process waits until it has been read.
        waiter: Option<u32>,
    },
    /// The first process has mapped the attached file, which has this path. It waits for
    /// [`Places`] in answer.
    Locate(&'a [u8]),
    /// This process's ring is filling up.
    Filling(u32),
    /// This process will log nothing more.
    Done(u32),
    /// The first program cannot be run.
    Refused(Refusal),
    /// The engine has failed.
    Failed(&'a str),
    /// The running process is stopped, and will be recorded when it is continued.
    Stopped,
}

/// Where a file has the symbol at which the log begins: offsets, each with whether the code there is
/// the resolver of an indirect function.
pub type Places = alloc::vec::Vec<(u64, bool)>;
/// The most bytes that they may take.
pub const LONGEST_PLACES: usize = 128 << 10;

/// Why a program cannot be recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// The kernel would refuse it, with this error number.
    Errno(i32),
    /// The same, for its `#!` or ELF interpreter.
    Interpreter(i32),
    /// It is a 32-bit program.
    Narrow,
    /// It is for another architecture.
    Foreign,
    /// It is set-uid or set-gid.
    Privileged,
    /// It can be executed but not read.
    Unreadable,
    /// Its fixed addresses leave the engine no room.
    NoRoom,
}

/// The page that all share. It starts the file whose rest holds snapshots of translations.
#[repr(C)]
pub struct Control {
    /// The number of the last process that was born.
    pub last_process: AtomicU32,
    /// Nothing more is to be logged.
    pub abandoned: AtomicBool,
    /// The sequence number of the next output.
    pub next_output: AtomicU64,
    /// For stdout and stderr: the id of the thread that is writing there, and [`Self::WAITED_FOR`].
    pub output_locks: [AtomicU32; 2],
    /// By signal: the time stamp counter when it last reached the first process.
    pub signalled_at: [AtomicU64; 65],
    /// Whether a file has had the symbol of [`Logged::From`].
    pub has_places: AtomicBool,
    /// How often its instruction has been reached, up to the time at which the log began.
    pub hits: AtomicU64,
    /// The bits of the engine's `Features` that a process has used although it was not shown them.
    pub used_features: AtomicU64,
    /// The bytes of snapshots so far.
    pub snapshot_bytes: AtomicU64,
    /// A hash table of programs: the key, and `page of the snapshot << 32 | bytes of code`.
    pub snapshots: [[AtomicU64; 2]; 199],
}

impl Control {
    /// Its room in the file.
    pub const SIZE: usize = 4096;
    /// A bit of an output lock.
    pub const WAITED_FOR: u32 = 1 << 31;
}

const _: () = assert!(size_of::<Control>() <= Control::SIZE);
