//! Recordings that take more than one plain run of the recorder. Internal to `pinball`.
//!
//! The recorder and the replayer know nothing of each other; what needs both lives here.
#![deny(missing_docs)]

mod complete;
mod inputs;
mod range;
mod until_failure;

pub use pinball_recorder::{Level, Notice};

pub use self::complete::{CaptureError, Capturer};
pub use self::range::{NoRegion, Range, RangeError, record_range};
pub use self::until_failure::{LastRun, until_failure};

/// Hears what the user should know at once about a recording.
pub type Notify<'a> = &'a (dyn Fn(Notice) + Sync);
