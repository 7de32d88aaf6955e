//! The labels of the frames in `N.checkpoints`.
//!
//! A checkpoint is the state of an address space at a [`Kind::Checkpoint`](crate::event::Kind) of its
//! stream. A replay that starts from it goes on exactly as one that has run up to there. It stores
//! only the pages that have changed; each other page is in the latest earlier frame that has it.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::event::Span;

/// The label of a frame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// The count of the checkpoint that the frame belongs to.
    pub count: u64,
    /// What the frame holds.
    pub part: Part,
}

/// A part of a checkpoint. The order of the variants is the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// The body is the bytes of these ranges, one after another.
    Pages(Vec<Span>),
    /// The body is events, from `Start` on, which make the tasks and the mappings.
    Events,
    /// The body is a list of ranges that differ from what they were mapped with.
    Written,
    /// The checkpoint is whole. One without this part is ignored.
    End {
        /// The size of all those ranges.
        bytes: u64,
    },
}
