//! The places at which a stream can be entered: its stretches of events, and its stored checkpoints.

use pinball_format::{Checkpoint, Checkpoints, Pinball, Problem, Stretch};
use pinball_guest::Count;

/// Restoring a checkpoint takes about as long as replaying this many instructions, and this many
/// more for each byte.
const RESTORING: u64 = 1 << 24;
const RESTORING_A_BYTE: u64 = 8;

pub(crate) struct StreamIndex {
    /// In order. There is at least one.
    pub stretches: Vec<Stretch>,
    checkpoints: Option<Checkpoints>,
}

/// A checkpoint in the pinball.
#[derive(Clone, Copy)]
pub(crate) struct Stored<'a> {
    pub file: &'a Checkpoints,
    pub checkpoint: &'a Checkpoint,
    /// The events that follow it.
    pub stretch: &'a Stretch,
}

impl Stored<'_> {
    /// The first count that can be reached from it. At its own count, some events have passed.
    pub fn first_count(&self) -> Count {
        Count(self.checkpoint.count).saturating_add(1)
    }

    /// Whether restoring it is quicker than replaying up to it from `count`.
    pub fn is_worth_it_from(&self, count: Count) -> bool {
        let cost = self.checkpoint.bytes.saturating_mul(RESTORING_A_BYTE).saturating_add(RESTORING);
        self.checkpoint.count > count.0.saturating_add(cost)
    }
}

impl StreamIndex {
    pub fn read(pinball: &Pinball, stream: u32) -> Result<Self, Problem> {
        let stretches = pinball.events(stream)?.stretches();
        Ok(Self { stretches, checkpoints: pinball.checkpoints(stream) })
    }

    /// The checkpoints whose events have reached the disk too, the latest first.
    pub fn stored(&self) -> impl Iterator<Item = Stored<'_>> {
        self.checkpoints.iter().flat_map(move |file| {
            file.list().iter().rev().filter_map(move |checkpoint| {
                let first = self.stretches.partition_point(|it| it.start.count < checkpoint.count);
                let mut same = self.stretches[first..]
                    .iter()
                    .take_while(|it| it.start.count == checkpoint.count);
                Some(Stored { file, checkpoint, stretch: same.find(|it| it.start.is_checkpoint)? })
            })
        })
    }

    /// The stretch that holds the event with this number.
    pub fn stretch_of(&self, event: u64) -> &Stretch {
        &self.stretches[self.stretches.partition_point(|it| it.start.events <= event).max(1) - 1]
    }
}
