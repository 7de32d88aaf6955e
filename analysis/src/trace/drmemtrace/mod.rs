//! DynamoRIO's drmemtrace format, which drcachesim and Scarab read, with encodings and threads.
//!
//! Each thread's entries are a trace of their own, in which control goes nowhere without a branch
//! or a marker. Timestamps are made from the count, so that a reader can restore the recorded order.

mod entry;
mod files;
mod tool;

pub use self::files::{Directory, Interleaved, names_directory};
pub use self::tool::Threads;
