//! Where the recorder keeps things in a process: parts of the high area, and descriptors.

use core::ops::Range;

use pinball_engine::layout::high;

use crate::Control;

const GIB: u64 = 1 << 30;

/// The start of the control file.
pub const CONTROL: u64 = high::SPARE.start;
/// The encoded [`Attachment`](crate::Attachment).
pub const ATTACHMENT: u64 = CONTROL + Control::SIZE as u64;
/// The control file's [`EXCHANGE`](crate::EXCHANGE).
pub const EXCHANGE: u64 = RING - (16 << 20);
/// The ring.
pub const RING: u64 = CONTROL + GIB;
/// A block for each host thread.
pub const STACKS: Range<u64> = RING + GIB..RING + 15 * GIB;
/// Our own mappings of what stands behind the guest's. The robust lists' nodes follow, and take as
/// much room.
pub const ALIASES: Range<u64> = STACKS.end..STACKS.end + 140 * GIB;
/// The shadows of memory that others write.
pub const SHADOWS: Range<u64> = 2 * ALIASES.end - ALIASES.start..high::SPARE.end;

/// The size and alignment of a block: a stack for our code, above it one for the signal handler,
/// and a page for the thread's mailbox.
pub const BLOCK: u64 = 256 << 10;
/// The size of the handler's stack.
pub const SIGNAL_STACK: u64 = 60 << 10;

/// Where to look for a free number for a descriptor of ours, in order, under a limit on descriptors.
/// Just under 1024 is high enough to be out of the way, and low enough to keep `fork` cheap.
pub fn hidden_descriptors(limit: u64) -> [u64; 2] {
    [limit.min(1024).saturating_sub(8).max(3), 3]
}
