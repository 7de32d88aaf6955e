//! PinPlay's own pinballs: sets of text files that share a basename.
//!
//! [`read`] parses them and orders the threads, and [`import`] writes our events. The files are
//! untrusted, so every size in them is bounded, and what no public sample shows is refused.

mod calls;
mod convert;
mod error;
mod global;
mod lines;
mod log;
mod memory;
mod registers;
#[cfg(feature = "replay")]
mod replay;
mod schedule;
mod state;
mod step;
mod survey;
mod thread;

pub use self::calls::Probe;
pub use self::convert::import;
pub use self::error::{ImportError, ProbeError};
pub use self::log::Log;
#[cfg(feature = "replay")]
pub use self::replay::import_by_replay;
pub use self::survey::{Survey, basename, read};
