//! Misuse of the heap: a block that is read or freed after it was freed, and an allocator's own
//! words that the program has overwritten.

use iced_x86::{FlowControl, Register};
use pinball_format::Exit;
use pinball_guest::registers::RDI;
use pinball_replayer::{Error, Frame};

use super::dataflow::{Source, address_source, operand, read_operand, whole};
use super::frees::{self, Fate};
use super::origin::store_step;
use super::past::Past;
use super::report::{Findings, Role};
use super::trail::{Aim, End, Trail, Use, follow};
use super::window::Window;
use crate::allocators::{self, Role as Allocator};

/// A destructor may overwrite a block so many instructions before it frees it.
const DESTRUCTION: u64 = 1 << 26;
const MOST_LOADS: usize = 2;
const MOST_FRAMES: usize = 32;
/// Between `abort` and the function whose check failed, glibc's allocator has two frames.
const REPORTING_FRAMES: usize = 2;
/// A failed comparison is among so many instructions before the call that reports it.
const CHECK_INSTRUCTIONS: u64 = 64;

/// Whether one of a trail's loads was from a block that had been freed. That is then the origin.
pub fn find_stale_load(
    past: &mut Past,
    trail: &Trail,
    found: &mut Findings,
) -> Result<bool, Error> {
    for (ran, address) in trail.loads.iter().take(MOST_LOADS) {
        past.go_before(ran.count)?;
        let is_heap =
            past.mapping(*address).is_some_and(|it| it.name.is_empty() || it.name == b"[heap]");
        let is_wanted =
            is_heap && past.symbols.variable_at(*address).is_none() && !is_in_allocator(past)?;
        let Some(operand) = read_operand(&ran.instruction).filter(|_| is_wanted) else { continue };
        let (from, at) = (
            address_source(operand.base(), operand.index()),
            Use { count: ran.count, thread: ran.thread, size: 8 },
        );
        // A later `free` would not explain the value.
        let store =
            trail.stores.iter().find(|it| it.ran.count < ran.count && it.address == *address);
        let end = store.map_or(ran.count, |it| ran.count.min(it.ran.count + DESTRUCTION));
        if let Some(block) = find_free(past, from, at, end, found)? {
            past.go_before(ran.count)?;
            let what =
                format!("{address:#x} was read through a pointer to the freed block {block:#x}");
            found.trail.push(past.step(Role::Load, what)?);
            return Ok(true);
        }
    }
    Ok(false)
}

/// Follows a pointer to its allocation. If that block is freed before `end`, this is the origin.
fn find_free(
    past: &mut Past,
    from: Source,
    at: Use,
    end: u64,
    found: &mut Findings,
) -> Result<Option<u64>, Error> {
    let End::Allocated(count, block @ 1..) = follow(past, from, at, Aim::Pointer, 0)?.end else {
        return Ok(None);
    };
    let (freed, verb) = match frees::first(past, block, count..end)? {
        Fate::Freed(at) => (at, "freed"),
        Fate::Moved(at) => (at, "moved"),
        Fate::Kept => return Ok(None),
        Fate::KeptUntil(at) => {
            found.unknown.push(format!(
                "whether the block {block:#x} was freed after count {at}: the search takes too long"
            ));
            return Ok(None);
        }
    };
    past.go_before(freed)?;
    found.add_origin(past.step(Role::Free, format!("the block {block:#x} was {verb}"))?);
    past.go_before(count)?;
    found.trail.push(past.step(Role::Allocation, format!("the block {block:#x} was allocated"))?);
    Ok(Some(block))
}

fn named_frames(past: &mut Past) -> Result<Vec<(Frame, String)>, Error> {
    let registers = past.registers()?;
    let frames = past.frames(&registers, MOST_FRAMES)?;
    let name =
        |it: &Frame| past.symbols.locate(it.address()).map(|it| it.function.name().to_owned());
    Ok(frames.into_iter().map(|it| (it, name(&it).unwrap_or_default())).collect())
}

fn is_in_allocator(past: &mut Past) -> Result<bool, Error> {
    Ok(named_frames(past)?.iter().any(|it| allocators::role_of(&it.1).is_some()))
}

/// Looks at an abort that comes from an allocator, or from the stack protector.
pub fn examine_abort(
    past: &mut Past,
    exit: Option<Exit>,
    found: &mut Findings,
) -> Result<(), Error> {
    past.go_to_end(exit)?;
    let frames = named_frames(past)?;
    let depth = |name| frames.iter().position(|it| it.1 == name);
    let checker = match (depth("__stack_chk_fail"), is_in_allocator(past)?) {
        (Some(reporter), _) => Some(reporter + 1),
        (None, true) if find_double_free(past, &frames, found)? => return Ok(()),
        (None, true) => depth("abort").map(|it| it + REPORTING_FRAMES + 1),
        (None, false) => return Ok(()),
    };
    if let Some((checker, _)) = checker.and_then(|depth| frames.get(depth)) {
        past.go_to_end(exit)?;
        find_overwrite(past, checker, found)?;
    }
    if found.origin.is_none() {
        found.unknown.push("what made the C library's check fail".into());
    }
    Ok(())
}

/// `frames` are those of the abort, at which `past` stands.
fn find_double_free(
    past: &mut Past,
    frames: &[(Frame, String)],
    found: &mut Findings,
) -> Result<bool, Error> {
    let frees = |it: &(Frame, String)| allocators::role_of(&it.1).is_some_and(Allocator::may_free);
    let Some((caller, _)) = frames.iter().rposition(frees).and_then(|depth| frames.get(depth + 1))
    else {
        return Ok(false);
    };
    if !back_to_call(past, caller)? {
        return Ok(false);
    }
    let (at, pointer) =
        (Use { count: past.count(), thread: past.thread(), size: 8 }, past.registers()?.0[RDI]);
    // A function that ends in a jump to `free` may have been given something else.
    let traps = past.calls_of(&allocators::names(Allocator::may_free), None);
    let (at, pointer) = match past.forward(&traps, u64::MAX)? && past.thread() == at.thread {
        true => (Use { count: past.count(), ..at }, past.registers()?.0[RDI]),
        false => (at, pointer),
    };
    let Some(block) = find_free(past, Source::Copy(whole(Register::RDI)), at, at.count, found)?
    else {
        return Ok(false);
    };
    past.go_before(at.count)?;
    let again = if pointer == block { "was freed again" } else { "had a pointer into it freed" };
    found.trail.push(past.step(Role::Free, format!("the block {block:#x} {again}"))?);
    Ok(true)
}

/// Goes back to the call that a frame is in the middle of: the last write of its return address.
fn back_to_call(past: &mut Past, frame: &Frame) -> Result<bool, Error> {
    past.back_to_write(frame.stack_pointer().saturating_sub(8)..frame.stack_pointer())
}

/// Follows the operands of the last comparison that `checker` made before its call, to a store of
/// the program's own.
fn find_overwrite(past: &mut Past, checker: &Frame, found: &mut Findings) -> Result<(), Error> {
    if !back_to_call(past, checker)? {
        return Ok(());
    }
    let (thread, count) = (past.thread(), past.count());
    let window = Window::before(past, count, CHECK_INSTRUCTIONS)?;
    let own = window.back_from(count).filter(|it| it.thread == thread);
    let mut tested =
        own.skip_while(|it| it.instruction.flow_control() != FlowControl::ConditionalBranch);
    let Some(check) = tested.find(|it| it.instruction.rflags_modified() != 0) else {
        return Ok(());
    };
    let at = Use { count: check.count, thread, size: 8 };
    for holder in (0..2).filter_map(|index| operand(check, index, 0)) {
        for store in &follow(past, Source::Copy(holder), at, Aim::Offset, 0)?.stores {
            past.go_before(store.ran.count)?;
            if !is_in_allocator(past)? && store.old != store.new {
                found.add_origin(store_step(past, store, "the check failed because ")?);
                return Ok(());
            }
        }
    }
    Ok(())
}
