//! Collects a trace's records, and passes them on in batches.
//!
//! A tool's methods cannot fail, so the first error of the file is kept here until the replay ends.

use std::io::{self, Write};

use pinball_replayer::Error;

const BATCH_BYTES: usize = 256 << 10;
/// The newest bytes stay behind when a batch is passed on, so that a tool can still amend them.
const HELD_BACK_BYTES: usize = 4 << 10;

pub struct Buffer<'a> {
    pub bytes: Vec<u8>,
    failure: Option<io::Error>,
    out: &'a mut dyn Write,
    progress: &'a mut dyn FnMut(u64),
}

impl<'a> Buffer<'a> {
    pub fn new(out: &'a mut dyn Write, progress: &'a mut dyn FnMut(u64)) -> Self {
        Self { bytes: Vec::new(), failure: None, out, progress }
    }

    /// `count` is the process's, for the report of progress.
    #[inline]
    pub fn drain_if_full(&mut self, count: u64) {
        if self.bytes.len() >= BATCH_BYTES {
            self.drain(self.bytes.len() - HELD_BACK_BYTES);
            (self.progress)(count);
        }
    }

    fn drain(&mut self, length: usize) {
        if self.failure.is_none() {
            self.failure = self.out.write_all(&self.bytes[..length]).err();
        }
        self.bytes.drain(..length);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn finish(mut self) -> Result<(), Error> {
        self.drain(self.bytes.len());
        self.failure.map_or(Ok(()), |error| Err(Error::Output(error)))
    }
}
