//! What goes to the supervisor: events, pages and files.
//!
//! If the supervisor has gone, or has given up, the guest runs on and nothing is logged.

mod channel;
mod events;
pub mod output_lock;
mod repeats;
pub mod stretches;

pub use self::channel::{report_failure, send};
pub use self::events::Log;
