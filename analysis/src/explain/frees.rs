//! Finds the call that ends a block's life.
//!
//! A breakpoint at `free` is exact, but makes a program that frees much several times slower. So it
//! is used only near where the allocator touches the block, and a watchpoint finds those places.

use std::ops::Range;

use pinball_guest::registers::RAX;
use pinball_replayer::history::Traps;
use pinball_replayer::{Error, GuestAddr, Watchpoint};

use super::past::{Past, no_traps, watch};
use crate::allocators::{self, Role};

/// A call of `free` has touched its block within so many instructions.
const NEAR: u64 = 1 << 12;
/// A search by breakpoints alone covers at most so many.
const REACH: u64 = 1 << 30;
/// Freeing a neighbour can touch the block's size too.
const MOST_STOPS: usize = 2000;

/// Each has a count.
pub enum Fate {
    Freed(u64),
    /// By `realloc`.
    Moved(u64),
    Kept,
    /// The search has ended here.
    KeptUntil(u64),
}

/// What first happens to a block within these counts, which begin at its allocation.
pub fn first(past: &mut Past, block: u64, mut counts: Range<u64>) -> Result<Fate, Error> {
    past.go_before(counts.start)?;
    let calls =
        past.calls_of(&allocators::names(Role::may_free), Some(block..block.saturating_add(1)));
    if has_only_glibcs_allocator(past) {
        // Its `free` and `realloc` begin by reading the size before the block.
        let size =
            Watchpoint { reads: true, writes: false, ..watch(block.saturating_sub(8)..block) };
        for _ in 0..MOST_STOPS {
            if !past.forward_to_watch(&size, counts.end)? {
                return Ok(Fate::Kept);
            }
            let count = past.count();
            // They still have the pointer then.
            if past.registers()?.0.contains(&block) {
                let start = past.back_by_own(NEAR, count).max(counts.start);
                match among_calls(past, block, &calls, start..count, counts.end)? {
                    Fate::Kept => past.go_before(count)?,
                    fate => return Ok(fate),
                }
            }
            counts.start = count;
        }
    }
    let end = counts.end.min(counts.start.saturating_add(REACH));
    Ok(match among_calls(past, block, &calls, counts.start..end, counts.end)? {
        Fate::Kept if end < counts.end => Fate::KeptUntil(end),
        fate => fate,
    })
}

fn has_only_glibcs_allocator(past: &Past) -> bool {
    let has = |name: &str| !past.symbols.find(name).is_empty();
    has("::__libc_malloc") && !allocators::SIGNATURES.into_iter().any(has)
}

/// Looks at the calls that begin within `counts`, and are over by `end`.
fn among_calls(
    past: &mut Past,
    block: u64,
    calls: &Traps,
    counts: Range<u64>,
    end: u64,
) -> Result<Fate, Error> {
    past.go_before(counts.start)?;
    let resizers = past.calls_of(&allocators::names(Role::returns_block), None).breakpoints;
    while past.forward(calls, counts.end)? {
        let count = past.count();
        if !resizers.contains(&past.registers()?.pc()) {
            return Ok(Fate::Freed(count));
        } else if result(past, end)?.is_some_and(|new| new != block && new != 0) {
            return Ok(Fate::Moved(count));
        }
    }
    Ok(Fate::Kept)
}

/// Runs the function that `past` stands at the entry of, and gives its result if that comes before `end`.
fn result(past: &mut Past, end: u64) -> Result<Option<u64>, Error> {
    let (thread, slot) = (past.thread(), past.registers()?.sp().0);
    let traps = Traps { breakpoints: vec![GuestAddr(past.number(slot, 8)?)], ..no_traps() };
    while past.forward(&traps, end)? {
        if past.thread() == thread {
            return Ok(Some(past.registers()?.0[RAX]));
        }
    }
    Ok(None)
}
