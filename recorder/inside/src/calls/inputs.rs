//! Shows the kernel the guest's memory that it is to read.

use alloc::vec::Vec;
use core::ops::Range;

use pinball_engine::layout::PAGE;
use pinball_engine::memory::READ;
use pinball_engine::sys;

use super::buffers::Vector;
use crate::table::Row;
use crate::task::Task;

/// No mapping lies below this, so a smaller argument is no pointer.
const LEAST_POINTER: u64 = 1 << 16;
/// The bytes that are copied for one call. Beyond them, the kernel finds a fault.
const MOST_COPIED: usize = 256 << 20;

impl Task {
    /// Where the kernel finds all of `range`, until the call ends.
    #[inline]
    pub(super) fn input(&mut self, range: Range<u64>) -> u64 {
        let pointer = self.recorder.for_kernel(range.clone());
        self.copy_if_torn(range).unwrap_or(pointer)
    }

    /// An alias has other neighbours than the guest's mapping, so what runs over its edge is copied.
    #[inline]
    fn copy_if_torn(&mut self, range: Range<u64>) -> Option<u64> {
        if !self.recorder.space.is_torn(&range) || self.recorder.extent(&range, READ).0 < range.end
        {
            return None;
        }
        let length = (range.end - range.start) as usize;
        if self.input_copies.iter().map(Vec::len).sum::<usize>() + length > MOST_COPIED {
            return Some(0);
        }
        let mut copy = alloc::vec![0u8; length];
        self.recorder.read(range.start, &mut copy).ok()?;
        let pointer = sys::input(&*copy);
        self.input_copies.push(copy);
        Some(pointer)
    }

    /// The same vectors, for the kernel to read through.
    pub(super) fn gather(&mut self, address: u64, count: u64) -> sys::Result<Vec<Vector>> {
        let mut vectors = self.vectors(address, count)?;
        for [start, length] in &mut vectors {
            *start = self.input(*start..start.saturating_add(*length));
        }
        Ok(vectors)
    }

    /// Lets the kernel read hidden memory. Any argument may be a pointer to a string or a structure.
    /// One of 32 bits may as well be a number, so only a fault makes us point it at an alias.
    #[inline]
    pub(super) fn prepare_inputs(
        &mut self,
        row: &Row,
        arguments: &mut [u64; 6],
        has_faulted: bool,
    ) {
        let is_output = |at: usize| {
            row.outputs.iter().map_while(Option::as_ref).any(|it| usize::from(it.argument) == at)
        };
        for at in 0..usize::from(row.arity) {
            let start = arguments[at];
            if start < LEAST_POINTER || is_output(at) {
                continue;
            }
            let long = row.input.filter(|(pointer, ..)| usize::from(*pointer) == at);
            let length = long.map_or(PAGE, |(_, length, header)| {
                arguments[usize::from(length)].saturating_add(header.into())
            });
            let range = start..start.saturating_add(length);
            let pointer = self.recorder.for_kernel(range.clone());
            if row.futexes >> at & 1 != 0 {
                arguments[at] = pointer;
            } else if long.is_some() || has_faulted || pointer != start && start >> 32 != 0 {
                arguments[at] = self.copy_if_torn(range).unwrap_or(pointer);
            }
        }
    }

    /// After `EFAULT`: returns whether hidden memory may have been the cause.
    #[cold]
    pub(super) fn prepare_retry(&mut self, row: &Row, arguments: &mut [u64; 6]) -> bool {
        let tried = *arguments;
        self.prepare_inputs(row, arguments, true);
        self.recorder.reveal_all_objects() || tried != *arguments
    }
}
