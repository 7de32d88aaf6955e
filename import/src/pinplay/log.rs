//! A pinball of PinPlay's once it is parsed and found complete.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use pinball_format::Header;

use super::schedule::Turn;
use super::thread::Thread;

/// A complete pinball of PinPlay's, with an order for its threads.
pub struct Log {
    pub(super) basename: PathBuf,
    pub(super) header: Header,
    pub(super) ranges: Vec<Range<u64>>,
    /// For each page, which record of `.text` has its last copy.
    pub(super) last_copies: BTreeMap<u64, u64>,
    pub(super) threads: Vec<Thread>,
    /// How many threads are alive at the start.
    pub(super) first_threads: usize,
    pub(super) turns: Vec<Turn>,
}
