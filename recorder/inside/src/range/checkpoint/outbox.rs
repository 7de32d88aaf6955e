//! Gathers the parts of one checkpoint in memory files, and [hands them over](pinball_link::checkpoint).

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::sys::{self, Errno};
use pinball_format::checkpoint::{Label, Part};
use pinball_format::wire;
use pinball_link::Message;
use pinball_link::checkpoint::{FILE_BYTES, MOST_WAITING, weight};

use crate::host::files::{self, Fd};
use crate::host::futex;
use crate::memory::Guest;

/// The usual size of a body. Restoring one page unpacks all of its body.
pub const BODY_BYTES: usize = 256 << 10;
/// Between two looks at how far the supervisor has come.
const PAUSE_MS: u64 = 5;

pub struct Outbox {
    process: u32,
    count: u64,
    /// The hard limit on a file's size. A write past it would raise a signal.
    size_limit: u64,
    /// The file that has not been sent yet, and its size.
    file: Option<Fd>,
    size: u64,
    sent: u64,
}

impl Outbox {
    pub fn new(process: u32, count: u64, size_limit: u64) -> Self {
        Self { process, count, size_limit, file: None, size: 0, sent: 0 }
    }

    /// The size of all parts so far.
    pub fn bytes(&self) -> u64 {
        self.sent + self.size
    }

    pub fn put(&mut self, guest: &mut Guest, part: Part, body: &[u8]) -> sys::Result<()> {
        let mut label = Vec::new();
        wire::encode(&Label { count: self.count, part }, &mut label);
        let lengths = [label.len(), body.len()].map(|length| (length as u32).to_le_bytes());
        let head = [lengths.as_flattened(), &label].concat();
        let length = (head.len() + body.len()) as u64;
        if self.size + length > FILE_BYTES.min(self.size_limit) {
            self.flush(guest)?;
        }
        let file = match &mut self.file {
            _ if length > self.size_limit => return Err(Errno::EFBIG),
            Some(file) => file,
            none => none.insert(files::memory_file(c"pinball-checkpoint", 0)?),
        };
        self.size += length;
        sys::write_all(file.0, &head).and_then(|()| sys::write_all(file.0, body))
    }

    /// Sends what there is, once the supervisor has room for it.
    pub fn flush(&mut self, guest: &mut Guest) -> sys::Result<()> {
        let Some(file) = self.file.take() else { return Ok(()) };
        let (control, channel) = (guest.log.control, &mut guest.log.channel);
        let is_wanted = || !control.refuses_checkpoints.load(Relaxed);
        while channel.is_on()
            && is_wanted()
            && control.waiting_checkpoints.load(Relaxed) >= MOST_WAITING
        {
            futex::sleep(PAUSE_MS);
            // This finds out if the supervisor has gone.
            channel.tell(&Message::Filling(self.process), None);
        }
        if !channel.is_on() || !is_wanted() {
            return Err(Errno::EPIPE);
        }
        channel.tell(&Message::Checkpoint(self.process), Some(file.0));
        // If we are killed just before this, others wait too little, and not for ever.
        control.waiting_checkpoints.fetch_add(weight(self.size), Relaxed);
        self.sent += core::mem::take(&mut self.size);
        Ok(())
    }
}
