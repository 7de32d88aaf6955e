//! The recorder's own use of the kernel. Nothing here knows of the guest's state.
//!
//! A safe function in this layer takes no raw address that the kernel would write through, so no
//! argument can make it damage our memory.

pub mod card;
pub mod clock;
pub mod core_dump;
pub mod detach_signal;
pub mod doorbell;
pub mod files;
pub mod futex;
pub mod handler;
pub mod hidden;
pub mod ids;
pub mod limits;
pub mod mailbox;
pub mod outcome;
pub mod procfs;
mod run_queue;
pub mod signals;
pub mod stacks;
pub mod turn;
pub mod xsave;
