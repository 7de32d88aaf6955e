//! Puts a value's trail into words, and picks the step at which the trouble began.

use pinball_guest::registers::RAX;
use pinball_replayer::Error;

use super::past::Past;
use super::report::{Findings, Role, Step};
use super::trail::{End, Store, Trail};

/// What the value was to the instruction that used it.
#[derive(Clone, Copy)]
pub enum Named {
    Address,
    Divisor,
}

pub fn store_step(past: &mut Past, store: &Store, prefix: &str) -> Result<Step, Error> {
    past.go_before(store.ran.count)?;
    let (place, Store { old, new, .. }) = (past.place(store.address), store);
    let what = match store.is_exact {
        true if old == new => format!("{prefix}{new:#x} was stored in {place}"),
        true => format!("{prefix}{new:#x} was stored in {place}, over {old:#x}"),
        false => {
            let (start, length) =
                (store.ran.written.start, store.ran.written.end - store.ran.written.start);
            let bytes = if length == 1 { "1 byte".into() } else { format!("{length} bytes") };
            let start = past.place(start);
            format!("{prefix}a write of {bytes} at {start} left {new:#x} in {place}, over {old:#x}")
        }
    };
    past.step(Role::Store, what)
}

/// The earliest store that spoiled an address. If none did, it is the earliest that was meant for
/// this value: a run of bytes that fills another run of bytes says little.
fn first_store(stores: &[Store]) -> Option<usize> {
    let is_meant =
        |&index: &usize| index == 0 || stores[index].is_exact || stores[index - 1].is_exact;
    stores.iter().rposition(|it| it.spoils).or((0..stores.len()).rfind(is_meant))
}

/// The step at a trail's end, unless that is its earliest store.
fn end_step(past: &mut Past, trail: &Trail, value: &str) -> Result<Option<Step>, Error> {
    let (End::Constant(count)
    | End::Computed(count)
    | End::Kernel(count, _)
    | End::Allocated(count, _)) = trail.end
    else {
        return Ok(None);
    };
    if trail.stores.last().is_some_and(|it| it.ran.count == count) {
        return Ok(None);
    }
    past.go_before(count)?;
    let registers = past.registers()?;
    let call = past.syscall_at(&registers)?.map(|it| it.0);
    let (role, what) = match (&trail.end, call) {
        (End::Allocated(_, 0), _) => {
            (Role::Allocation, "the allocation failed, and returned null".into())
        }
        (End::Allocated(_, block), _) => (
            Role::Allocation,
            format!("{value} is made from the block {block:#x}, which was allocated"),
        ),
        (End::Kernel(_, None), Some(call)) => {
            (Role::Syscall, format!("{value} is made from the result of {call}"))
        }
        (&End::Kernel(_, Some(at)), Some(call)) => {
            (Role::Syscall, format!("{} has what {call} put there", past.place(at)))
        }
        (&End::Kernel(_, at), _) => {
            let place = at.map_or(value.into(), |at| past.place(at));
            (Role::Load, format!("{place} has what a file, another process or a signal put there"))
        }
        (End::Constant(_), _) if trail.returned.is_some() => {
            (Role::Computation, format!("{value} was set to a constant, which this call returned"))
        }
        (End::Constant(_), _) => (Role::Computation, format!("{value} was set to a constant")),
        _ => (Role::Computation, format!("{value} was computed")),
    };
    past.step(role, what).map(Some)
}

pub fn describe(
    past: &mut Past,
    trail: &Trail,
    named: Named,
    found: &mut Findings,
) -> Result<(), Error> {
    let value = match named {
        Named::Address => "the address",
        Named::Divisor => "the divisor",
    };
    let steps =
        trail.stores.iter().map(|it| store_step(past, it, "")).collect::<Result<Vec<_>, _>>()?;
    let (first, end) = (first_store(&trail.stores), end_step(past, trail, value)?);
    let is_spoiled = first.is_some_and(|it| trail.stores[it].spoils);
    let is_fresh = matches!(trail.end, End::Kernel(_, Some(_))) && is_fresh(past)?;
    // A store of what a call returned only passes it on.
    let has_failed = trail.returned.is_some() && !matches!(trail.end, End::Allocated(_, 1..));
    let is_first = |_: &&Step| !is_fresh && (first.is_none() || has_failed && !is_spoiled);
    found.origin = end.as_ref().filter(is_first).or(first.map(|it| &steps[it])).cloned();
    let is_near = |end: &Step| steps.last().is_some_and(|it| it.at.stack == end.at.stack);
    let end = end.filter(|it| {
        !is_near(it) || found.origin.as_ref().is_some_and(|origin| origin.at.count == it.at.count)
    });
    // What came before the damage is of no interest.
    let is_damage =
        is_spoiled && matches!(trail.end, End::Initial | End::Lost(_) | End::Computed(_));
    let kept = first.filter(|_| is_spoiled).map_or(usize::MAX, |it| it + 1);
    found.trail.extend(steps.into_iter().chain(end).take(kept));
    match (&trail.end, trail.loads.last()) {
        _ if is_damage => {}
        (End::Initial, _) if let Some(count) = trail.returned => {
            past.go_before(count)?;
            let result = past.registers()?.0[RAX];
            let what = format!("{value} is made from {result:#x}, which this call returned");
            found.add_origin(past.step(Role::Computation, what)?);
        }
        (End::Initial, Some((ran, address))) => {
            past.go_before(ran.count)?;
            let what = format!("{value} was read from {}, which had not been written since the pinball began", past.place(*address));
            found.trail.push(past.step(Role::Load, what)?);
        }
        (End::Initial, None) => found.unknown.push(format!("where {value} came from: it is older than the pinball, or a variable was never set")),
        (End::Lost(count), _) => found.unknown.push(format!("where {value} came from before count {count}: it is moved or changed too often to follow")),
        _ => {}
    }
    Ok(())
}

/// `status` is the trail of an exit's status.
pub fn describe_status(past: &mut Past, status: &Trail, found: &mut Findings) -> Result<(), Error> {
    let step = end_step(past, status, "the status")?;
    let stored = status.stores.last().filter(|_| step.is_none());
    found.trail.extend(step.or(stored.map(|it| store_step(past, it, "the status ")).transpose()?));
    Ok(())
}

/// Whether `past` stands at a call that only makes new memory.
fn is_fresh(past: &mut Past) -> Result<bool, Error> {
    let registers = past.registers()?;
    Ok(past.syscall_at(&registers)?.is_none_or(|it| ["mmap", "brk", "mremap"].contains(&it.0)))
}

/// `index` is the trail of what chose the place that a bad value was read from.
pub fn describe_index(past: &mut Past, index: &Trail, found: &mut Findings) -> Result<(), Error> {
    if let Some(store) = index.stores.first() {
        found.add_origin(store_step(past, store, "that place was chosen after ")?);
    }
    Ok(())
}
