//! What `record --last` keeps on the disk: the *window* at the end of a run.
//!
//! While the run lasts, the window is a *spool*. Each stream is cut into *segments* at its
//! checkpoints, and each program or library has a file of its own, so either can be deleted. A pinball
//! is assembled from the spool when the run ends, when it is saved, or when a reader finds one.

use serde::{Deserialize, Serialize};

use crate::checkpoint;
use crate::event::{Ending, ObjectId};

/// A segment: its stream, and its number in that.
pub type SegmentId = (u32, u32);

/// The label of a frame in a segment. The order of the variants is the format.
#[derive(Clone, Serialize, Deserialize)]
pub enum Label {
    /// The first frame. Its body is the process's command, as in an `Exec`.
    Head(Lineage),
    /// The body is events.
    Events,
    /// The body is an object that the events after it load.
    Blob(ObjectId),
    /// A part of the checkpoint at which the segment begins.
    Checkpoint(checkpoint::Part),
    /// The body is the arrival at a system call. It counts only if no events follow.
    Arrival,
    /// The stream has been closed, with this ending unless it has logged one.
    Closed(Ending),
}

/// Where a process came from.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lineage {
    pub parent: Option<u32>,
    /// The segment that has its birth.
    pub born_in: Option<SegmentId>,
    /// It starts from a copy of its parent's memory.
    pub is_forked: bool,
}
