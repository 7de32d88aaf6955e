//! Signals as the guest sees them.
//!
//! A signal waits in its thread's mailbox until the guest stands at an instruction boundary. We then
//! build the frame that the kernel would, and log it as bytes, so a replay knows nothing of signals.

mod deliver;
pub mod frame;

pub use self::deliver::{deliver, deliver_fault, deliver_pending, force, set_action};
