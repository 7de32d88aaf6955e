//! Writes the `N.checkpoints` files. A pinball is whole without them, so they must never be the cause
//! of its failure: they stop when room gets short, and at the first write that fails.

use std::collections::BTreeMap;

use super::sink::{Growing, Sink};
use crate::checkpoint::{Label, Part};
use crate::name::FileName;
use crate::wire;

/// Checkpoints stop unless the disk has this much free, and several times what they have taken.
const LEAST_FREE: u64 = 256 << 20;
const FREE_PER_BYTE: u64 = 8;

#[derive(Default)]
pub struct CheckpointsWriter {
    files: BTreeMap<u32, Growing>,
    pub bytes: u64,
    has_stopped: bool,
}

impl CheckpointsWriter {
    /// Returns false once they have stopped.
    pub fn append(&mut self, sink: &mut Sink, stream: u32, label: &Label, body: &[u8]) -> bool {
        let needed = LEAST_FREE + FREE_PER_BYTE * self.bytes;
        self.has_stopped |= sink.disk.free_space().is_ok_and(|free| free < needed);
        if self.has_stopped {
            return false;
        }
        let (name, before, mut encoded) = (FileName::Checkpoints(stream), sink.written, Vec::new());
        let file = self.files.entry(stream).or_insert_with(|| Growing::new(name));
        wire::encode(label, &mut encoded);
        self.has_stopped = sink.frame(file, &encoded, body).is_err();
        self.bytes += sink.written - before;
        if let Part::End { .. } = label.part {
            sink.disk.hasten(file.name);
        }
        !self.has_stopped
    }

    /// Lists the files of the streams that exist.
    pub fn close(&self, sink: &mut Sink, has_stream: impl Fn(u32) -> bool) {
        let of_streams = self.files.iter().filter(|&(&stream, _)| has_stream(stream));
        of_streams.for_each(|(_, file)| sink.close(file));
    }
}
