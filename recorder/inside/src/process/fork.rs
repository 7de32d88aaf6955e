//! New processes with a copy of this address space. The child has only the thread that forked, and
//! a stream of its own that starts from its parent's state.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::CLONE_FILES;
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{self, Kind};
use pinball_guest::{Count, GuestAddr};

use super::busy;
use super::clone::{Child, Request, new_process_number};
use crate::host::card::Card;
use crate::host::ids::Id;
use crate::host::{signals, stacks};
use crate::memory::{change, sharing};
use crate::state::Task;
use crate::state::lanes::LanePool;
use crate::state::links::Party;
use crate::state::schedule::Schedule;
use crate::state::slow_paths::SlowPaths;
use crate::state::translations::SharedTranslations;

/// Returns `None` in the child, which has logged everything. Signals must be blocked.
pub fn fork(task: &mut Task, request: &Request) -> sys::Result<Option<Child>> {
    let guest = &mut task.space.guest;
    guest.stop_lanes();
    task.thread.robust_list().publish_unshared(guest);
    sharing::share(guest, &GuestAddr::USER);
    let process = new_process_number(guest);
    guest.log_event(Kind::Fork { process });
    // The child must not show its parent's card.
    let (parent, card) = (task.party(), Card::own());
    Card::default().publish();
    let made = fork_unlogged(task, request);
    if !matches!(made, Ok(None)) {
        card.publish();
    }
    match made {
        Ok(None) => become_child(task, request, process, parent),
        Ok(Some(_)) => {}
        Err(_) => task.guest().log_event(Kind::Unborn { process }),
    }
    made
}

/// Makes the child, and gives it the thread state that the kernel would. It is connected to no ring.
pub fn fork_unlogged(task: &mut Task, request: &Request) -> sys::Result<Option<Child>> {
    task.guest().stop_lanes();
    let (thread, mut pidfd) = (&mut *task.thread, 0u32);
    // SAFETY: the child has a copy of all our memory, which no other thread is changing.
    let id =
        unsafe { sys::call(Sysno::clone, [request.real_flags(), 0, sys::output(&mut pidfd)]) }?;
    if request.has(CLONE_FILES) {
        thread.descriptors().is_shared_outside = true;
    } else if id == 0 {
        thread.note_unshared_descriptors();
    }
    if id != 0 {
        return Ok(Some(Child { id: id as u32, pidfd }));
    }
    // SAFETY: this is the child.
    unsafe { task.space.reset_after_fork() };
    signals::note_arrivals_in(None);
    thread.mailbox.robust[0].store(0, Relaxed);
    (thread.tid, thread.robust_head) = (Id::Thread.get(), GuestAddr::NULL);
    thread.held.clear();
    task.space.lanes = LanePool::new(&task.space.settings, &task.space.guest.machine);
    let guest = &mut task.space.guest;
    guest.log.stretches.forget_all();
    guest.robust_lists_on_lanes.fill(None);
    guest.log.channel.disconnect();
    guest.tasks = 1;
    Ok(None)
}

fn become_child(task: &mut Task, request: &Request, number: u32, parent: Party) {
    let (thread, space) = (&mut *task.thread, &mut *task.space);
    thread.id = event::Task { process: number, thread: 0 };
    busy::mark_running(thread.descriptors().hidden.program);
    *space.process = space.process.child(number, parent, false);
    space.others.clear();
    space.sharers.clear();
    space.async_io.note_fork();
    stacks::clear_at_exit(thread.mailbox);
    thread.mailbox.tid.store(thread.tid, Relaxed);
    (space.card.number, space.card.pid) = (number.into(), thread.tid.into());
    (space.current, space.translations) = (thread.id, SharedTranslations::default());
    (space.slow_paths, space.guest.machine.cpu.detours) = (SlowPaths::new(), Default::default());
    space.schedule = Schedule::new(space.settings.chaos, number);

    let guest = &mut space.guest;
    guest.machine.cpu.count = Count::ZERO;
    if !space.is_orphaned {
        guest.log.channel.open(number);
    }
    space.range.begin_process(guest, number);
    guest.log.start(&guest.machine.cpu, thread.id, thread.tid, true);
    *guest.registers() = request.child_registers(*guest.registers());
    guest.log_registers();
    change::apply_fork_advice(guest);
    request.set_up_child(task);
    task.note_preemption();
    task.guest().log_event(Kind::Ready);
}
