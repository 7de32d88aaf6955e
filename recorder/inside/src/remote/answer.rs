//! Answers the questions that any thread of an address space can.

use alloc::vec::Vec;

use pinball_engine::sys::{self, Errno};
use pinball_guest::{GuestAddr, PAGE};
use zerocopy::IntoBytes;

use super::entries;
use super::exchange::{Addressee, CAPACITY, Exchange, Question};
use crate::state::links::State;
use crate::state::{AddressSpace, Task, Tracee};

pub fn answer(space: &mut AddressSpace, question: Question, bytes: &[u8]) -> sys::Result<Vec<u8>> {
    let guest = &mut space.guest;
    match question {
        Question::Read { address, length, is_forced } => {
            let mut read = alloc::vec![0; (length as usize).min(CAPACITY)];
            let done = up_to_fault(address, read.len(), |at, part| match is_forced {
                true => guest.read_forced(at, &mut read[part]),
                false => guest.read(at, &mut read[part]),
            });
            read.truncate(done);
            Ok(read)
        }
        Question::Write { address, is_forced } => {
            let done = up_to_fault(address, bytes.len(), |at, part| match is_forced {
                true => guest.force(at, &bytes[part]),
                false => guest.write(at, &bytes[part]),
            });
            Ok(done.as_bytes().into())
        }
        Question::Entry { entry, offset } => {
            let text = entries::own_text(space, entry).ok_or(Errno::ENOENT)?;
            Ok(text.get(offset as usize..).unwrap_or(&[]).into())
        }
        Question::Limit { resource, new } => {
            let old = space.process.limits.get(resource).ok_or(Errno::EINVAL)?;
            new.map(|new| space.process.limits.set(resource, new)).transpose()?;
            Ok(old.as_bytes().into())
        }
        Question::Trace { .. } => Err(Errno::ESRCH),
    }
}

/// Accesses so many bytes, a page at a time if not all can be. Returns how many came before a fault.
fn up_to_fault(
    start: GuestAddr,
    length: usize,
    mut access: impl FnMut(GuestAddr, core::ops::Range<usize>) -> sys::Result<()>,
) -> usize {
    if access(start, 0..length).is_ok() {
        return length;
    }
    let mut done = 0;
    while done < length {
        let at = start.wrapping_add(done as u64);
        let end = length.min(done + (PAGE - at.page_offset()) as usize);
        if access(at, done..end).is_err() {
            break;
        }
        done = end;
    }
    done
}

/// Does what others want of this thread, if its doorbell has rung.
#[inline]
pub fn answer_doorbell(task: &mut Task) {
    if task.thread.mailbox.take_doorbell() {
        answer_all(task);
        task.thread.mailbox.set_mask(task.thread.mask);
    }
}

#[cold]
fn answer_all(task: &mut Task) {
    let Ok(exchange) = Exchange::open(&task.space) else { return };
    let me = Addressee::Space(task.space.card.number as u32);
    while exchange.answer_one(me, |question, bytes| answer(&mut task.space, question, bytes)) {}
    let me = task.party();
    let mut new = exchange.links.all().filter(|link| link.state() == State::Attaching);
    if let Some(link) =
        new.find(|link| (link.tracee.get().pid, link.tracee.get().tid) == (me.pid, me.tid))
    {
        // An older link is one whose tracer has been killed.
        task.thread.tracee.inspect(|old| old.link.set_state(State::Free));
        link.tracee.set(me);
        link.set_state(State::Running);
        task.thread.tracee = Some(Tracee::new(link));
        task.space.process.set_traced(true);
    }
}
