//! Turns one process of a pinball into a static executable. Internal to `pinball`.
//!
//! The executable runs the guest's own code at its own addresses, one *segment* at a time: a stretch
//! of one thread without events. A jump patched into the code ends each segment. A small runtime
//! then crosses the *gap* to the next segment, by copying the recorded memory and registers.
//!
//! What must stay true: whenever a segment starts, the registers and all pages that it uses are as
//! in the recording, apart from its one patch.

mod elf;
mod gaps;
mod layout;
mod memory;
mod patch;
mod plan;
mod script;
mod survey;

pub use self::elf::Executable;
pub use self::plan::{Options, Tally, export};

/// Why there is no executable. It displays as the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Replay(#[from] pinball_replayer::Error),
    #[error(
        "the program uses memory at {0:#x}, where the executable's own data must lie; record it \
         again, or export a trace with `pinball trace`"
    )]
    AddressTaken(u64),
}
