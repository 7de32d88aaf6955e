//! The frames of one call stack, which a thread or a coroutine runs on.
//!
//! A frame's *slot* is the stack address that holds its return address. So slots fall from a caller
//! to its callee, except that a tail call keeps its caller's.

use super::recent::Link;

/// The slot of a frame that no call made.
pub const NO_SLOT: u64 = u64::MAX;
/// A stack pointer that has jumped further below the innermost slot is on another stack.
const LARGEST_FRAME: u64 = 8 << 10;

#[derive(Clone, Copy)]
pub struct Frame {
    pub link: Link,
    pub slot: u64,
    /// Its stack's instructions when it began.
    pub start: u64,
    pub is_handler: bool,
}

#[derive(Default)]
pub struct Frames {
    /// The outermost first.
    pub all: Vec<Frame>,
    /// Those that have run on this stack.
    pub instructions: u64,
}

impl Frames {
    pub fn innermost_slot(&self) -> Option<u64> {
        self.all.last().map(|top| top.slot).filter(|&slot| slot != NO_SLOT)
    }

    /// The frame that goes on if control comes to the middle of `function` with this stack pointer:
    /// how far that is from the frame's last call, and the frame's depth.
    pub fn resumption(&self, function: u32, pointer: u64) -> Option<(u64, usize)> {
        const UNKNOWN: u64 = u64::MAX;
        let frames = self.all.iter().enumerate().rev();
        let mut fitting =
            frames.filter(|(_, it)| it.link.function == function && it.slot >= pointer);
        fitting.find_map(|(depth, frame)| match self.all.get(depth + 1) {
            Some(callee) if callee.slot < pointer => Some((pointer - callee.slot, depth)),
            Some(callee) if callee.slot != frame.slot && !callee.is_handler => None,
            _ => Some((UNKNOWN, depth)),
        })
    }

    /// Whether a stack pointer is on this stack, as far as the slots show. A coroutine's stack may
    /// lie inside a frame, so one that comes to a function's entry must be near a slot.
    pub fn holds(&self, pointer: u64, is_entry: bool) -> bool {
        let Some(innermost) = self.innermost_slot() else { return true };
        let mut slots = self.all.iter().map(|it| it.slot).filter(|&slot| slot != NO_SLOT);
        match innermost.checked_sub(pointer) {
            Some(below) => below < LARGEST_FRAME,
            None => slots.any(|slot| if is_entry { slot == pointer } else { slot + 8 >= pointer }),
        }
    }
}
