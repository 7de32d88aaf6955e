//! The writers of a pinball's framed files.

use super::checkpoints::CheckpointsWriter;
use super::store::StoreWriter;
use super::streams::StreamsWriter;
use crate::name::FileName;

pub struct Contents {
    pub store: StoreWriter,
    pub streams: StreamsWriter,
    pub checkpoints: CheckpointsWriter,
}

impl Contents {
    pub fn new() -> Self {
        let (streams, checkpoints) = Default::default();
        Self { store: StoreWriter::new(FileName::Pages), streams, checkpoints }
    }
}
