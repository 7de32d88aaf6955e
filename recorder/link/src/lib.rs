//! What a recorded process and its supervisor share. Internal to `pinball`.
//!
//! All processes send [`Message`]s over one socket, whose end of file tells the supervisor that the
//! last of them has gone. They share one [`Control`] file. Each address space has a [`ring`].
#![no_std]
#![deny(missing_docs)]

extern crate alloc;

mod attachment;
pub mod checkpoint;
mod control;
pub mod copies;
pub mod files;
mod handoff;
pub mod places;
pub mod ring;
mod snapshots;
pub mod transfer;

use pinball_format::event::ObjectId;
use serde::{Deserialize, Serialize};

pub use self::attachment::{Attachment, Contents, Region, Restart, Resume, Rseq, Stubs, Thread};
pub use self::control::{
    COPIES, Control, EXCHANGE, FileFlags, FileSlot, RUNNING_PROGRAMS, SNAPSHOTS, Table,
};
pub use self::handoff::{
    Checkpointing, Descriptors, EMULATED_LIMITS, Handoff, Identity, Logged, Resumed, Settings,
    Threading,
};

pub use self::snapshots::SnapshotPlace;

/// Programs and libraries are stored, and noted as used, in pieces of this size.
pub const PIECE: u64 = 128 << 10;
/// The same for one that is stored whole. Each is a file in the user's cache, and takes time to make.
pub const LARGE_PIECE: u64 = 4 * PIECE;
/// A process's first programs and libraries are copied and stored whole, up to this size each.
pub const WHOLE_FILE: u64 = 8 << 20;

/// The state components that a running process may have in use: ours, and the rights of its
/// protection keys.
pub const ATTACHABLE_COMPONENTS: u64 = 0x2e7;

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
        /// The copy that guests map, whose bytes are those to store.
        copy: Option<copies::FileCopy>,
    },
    /// The first process has mapped the attached file, which has this path. It waits for
    /// [`Places`] in answer.
    Locate(&'a [u8]),
    /// The attached file has the next [parts](checkpoint) of a checkpoint of this process.
    Checkpoint(u32),
    /// This process's ring is filling up.
    Filling(u32),
    /// This process will log nothing more.
    Done(u32),
    /// The first program cannot be run.
    Refused(Refusal),
    /// The engine has failed.
    Failed(&'a str),
    /// This process sends `SIGKILL` to the supervisor's process group. It waits for an answer in its ring.
    KillGroup(u32),
    /// This process waits, for an answer in its ring, until the supervisor has closed every file
    /// that it has been sent.
    CloseFiles(u32),
    /// This process waits, for an answer in its ring, until the translations that the cache has
    /// under this key are in the control file.
    LoadTranslations(u32, u64),
    /// A process has given up rights. It can still write to the control file, so no code from there
    /// may be kept for later runs.
    Confined,
    /// The only process that there has been has saved its translations, and is about to exit.
    LastSave,
    /// A process has spent most of its time on a slow path.
    Slow {
        /// Which path.
        cause: &'a str,
        /// The instruction that took it most.
        address: u64,
        /// The file that is mapped there, if any, and the offset in it.
        place: Option<(&'a [u8], u64)>,
    },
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
    Is32Bit,
    /// It is for another architecture.
    OtherArchitecture,
    /// It is set-uid or set-gid, or has capabilities, and that would give it rights.
    Privileged,
    /// It can be executed but not read.
    Unreadable,
    /// Its fixed addresses leave the engine no room.
    NoRoom,
}
