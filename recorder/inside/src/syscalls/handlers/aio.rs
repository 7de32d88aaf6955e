//! The calls of kernel AIO.

use alloc::vec::Vec;

use pinball_engine::memory::{READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_guest::{GuestAddr, PAGE};
use zerocopy::IntoBytes;

use super::uring::{NOT_ATTACHED, Table, refused};
use crate::async_io::aio::{Context, Event};
use crate::host::doorbell;
use crate::host::outcome::Outcome;
use crate::memory::{Guest, change};
use crate::state::{AddressSpace, Task};
use crate::syscalls::perform::{Overlap, inputs, make};
use crate::syscalls::reply::{Reply, deny};
use crate::syscalls::row::Call;

/// A call that asks for more takes this many.
const MOST_AT_ONCE: u64 = 1 << 16;

fn find<'a>(
    space: &'a mut AddressSpace,
    call: &Call,
) -> sys::Result<(&'a mut Context, &'a mut Guest)> {
    let context = space.async_io.contexts.iter_mut().find(|it| it.name == call.address(0));
    Ok((context.ok_or(Errno::EINVAL)?, &mut space.guest))
}

pub fn setup(task: &mut Task, call: &Call) -> Reply {
    let guest = task.guest();
    if guest.map.is_adopted {
        return deny("io_setup", Errno::ENOSYS, NOT_ATTACHED);
    }
    let mut real: u64 = guest.get(call.address(1))?;
    // SAFETY: the kernel writes one word, and maps its ring at free addresses.
    unsafe { sys::call(Sysno::io_setup, [call.arguments[0], sys::output(&mut real)]) }?;
    let events = u64::from(Context::ring_of(real)[0]) + 1;
    guest.map.reserve(real..real + (events * size_of::<Event>() as u64).next_multiple_of(PAGE));
    let name = guest.map.place(PAGE).ok_or(Errno::ENOMEM)?;
    change::map_zeros(guest, name.span(PAGE), READ | WRITE, 0, b"/[aio] (deleted)")?;
    guest.has_async_io = true;
    task.space.async_io.contexts.push(Context::new(name, real));
    task.guest().put(call.address(1), &name)?;
    Ok(Outcome::ZERO)
}

pub fn destroy(task: &mut Task, call: &Call) -> Reply {
    let (real, overlap) = (find(&mut task.space, call)?.0.real, Overlap::blocking(task));
    // SAFETY: the call waits until the kernel has finished with all scratch.
    let outcome = unsafe { make(task, Sysno::io_destroy, &[real, 0, 0, 0, 0, 0], overlap) };
    if outcome == Outcome::ZERO {
        task.space.async_io.contexts.retain(|context| context.name != call.address(0));
        change::unmap(task.guest(), &call.address(0).span(PAGE))?;
    }
    Ok(outcome)
}

pub fn submit(task: &mut Task, call: &Call) -> Reply {
    let count =
        u64::try_from(call.arguments[1] as i64).map_err(|_| Errno::EINVAL)?.min(MOST_AT_ONCE);
    let (mut table, mut names) = (Table(task.thread, task.space.guest.log.control), Vec::new());
    let (context, guest) = find(&mut task.space, call)?;
    for index in 0..count {
        let original = guest.get(call.address(2).wrapping_add(8 * index));
        match original.map_err(Into::into).and_then(|it| context.prepare(guest, &mut table, it)) {
            Ok(name) => names.push(name),
            // As with the kernel, the guest learns of it when it submits the rest.
            Err(_) if index != 0 => break,
            Err(refusal) => return refused("io_submit", refusal),
        }
    }
    let arguments = [context.real, names.len() as u64, sys::input(&*names), 0, 0, 0];
    // SAFETY: the kernel writes only to our control blocks, and to scratch that the context keeps.
    let outcome =
        unsafe { make(task, Sysno::io_submit, &arguments, Overlap::of(task, call.row, -1)) };
    let (context, guest) = find(&mut task.space, call)?;
    context.withdraw(&names[outcome.value().unwrap_or(0) as usize..]);
    if context.has_output(&names) {
        context.log_finished_output(guest);
    }
    Ok(outcome)
}

pub fn cancel(task: &mut Task, call: &Call) -> Reply {
    // The kernel reads the block's key before it looks for the context.
    task.guest().get::<u32>(call.address(1).wrapping_add(8))?;
    let (context, _) = find(&mut task.space, call)?;
    let arguments =
        [context.real, context.name_of(call.address(1)).ok_or(Errno::EINVAL)?, 0, 0, 0, 0];
    // SAFETY: the kernel reports the result as an event, and writes nothing here.
    Ok(unsafe { make(task, Sysno::io_cancel, &arguments, Overlap::No) })
}

/// `io_getevents` and `io_pgetevents`.
pub fn get_events(task: &mut Task, call: &Call) -> Reply {
    let [_, least, most, _, timeout, masking] = call.arguments;
    let (real, most) =
        (find(&mut task.space, call)?.0.real, (most as i64).min(MOST_AT_ONCE as i64));
    let mut events = alloc::vec![Event::default(); most.max(0) as usize];
    let [mask, size]: [u64; 2] = match call.row.number == Sysno::io_pgetevents && masking != 0 {
        true => task.guest().get(GuestAddr(masking))?,
        false => [0; 2],
    };
    let mask = (mask != 0).then(|| task.guest().get::<u64>(GuestAddr(mask))).transpose()?;
    let real_mask = mask.map(|mask| doorbell::leave_out_of(mask).unwrap_or(mask));
    let masking = [real_mask.as_ref().map_or(0, sys::input), size];
    let timeout = inputs(task).pointer_to(GuestAddr(timeout).span(16));
    let arguments =
        [real, least, most as u64, sys::output(&mut *events), timeout, sys::input(&masking)];
    // SAFETY: the kernel writes inside `events`.
    let outcome = unsafe { make(task, call.row.number, &arguments, Overlap::blocking(task)) };
    if outcome != Outcome::NotStarted && task.thread.mailbox.has_signal() {
        task.thread.temporary_mask = mask;
    }
    let events = &mut events[..outcome.value().unwrap_or(0) as usize];
    if let Ok((context, guest)) = find(&mut task.space, call) {
        context.complete(guest, events);
        guest.write(call.address(3), events.as_bytes())?;
    }
    Ok(outcome)
}
