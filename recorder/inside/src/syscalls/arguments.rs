//! Points the arguments of a call at the memory that the kernel must read for them.

use pinball_engine::memory::READ;
use pinball_guest::{GuestAddr, PAGE};

use super::row::Row;
use crate::memory::inputs::Inputs;
use crate::memory::snapshot;

/// No mapping lies below this, so a smaller argument is no pointer.
const LEAST_POINTER: u64 = 1 << 16;

/// Prepares whatever the arguments may point to: any of them may be a string or a structure.
/// One of 32 bits may as well be a number, so only a fault makes us point it at an alias.
#[inline]
pub fn prepare(inputs: &mut Inputs, row: &Row, arguments: &mut [u64; 6], has_faulted: bool) {
    for at in 0..usize::from(row.arity) {
        let start = arguments[at];
        if start < LEAST_POINTER || row.outputs().any(|it| usize::from(it.argument) == at) {
            continue;
        }
        let long = row.input.filter(|(pointer, ..)| usize::from(*pointer) == at);
        let length = long.map_or(PAGE, |(_, length, header)| {
            arguments[usize::from(length)].saturating_add(header.into())
        });
        let range = GuestAddr(start).span(length);
        if long.is_some() {
            arguments[at] = inputs.pointer_to(range);
            continue;
        }
        let pointer = inputs.guest.for_kernel(range.clone());
        if row.futexes >> at & 1 != 0 {
            arguments[at] = pointer;
        } else if has_faulted || pointer != start && start >> 32 != 0 {
            arguments[at] = inputs.copy_if_scattered(range).unwrap_or(pointer);
        }
    }
}

/// After `EFAULT`: returns whether hidden memory may have been the cause. `given` are the guest's arguments.
#[cold]
pub fn prepare_retry(
    inputs: &mut Inputs,
    row: &Row,
    given: &[u64; 6],
    arguments: &mut [u64; 6],
) -> bool {
    let tried = *arguments;
    prepare(inputs, row, arguments, true);
    // Revealing stores every library whole, and runtimes probe calls with bad pointers all the time. It
    // can help only if the kernel has read a structure, which may hold further pointers.
    let mut unknown = (0..row.arity).filter(|&at| ![row.path, row.gathers].contains(&Some(at)));
    let has_structure =
        unknown.any(|at| inputs.guest.can_use(&GuestAddr(given[usize::from(at)]).span(1), READ));
    has_structure && snapshot::reveal_all_objects(inputs.guest) || tried != *arguments
}
