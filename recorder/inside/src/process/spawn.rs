//! New tasks in this address space: threads, and children that borrow it.
//!
//! Each is a real task on a stack of ours. It touches only its mailbox until it has its first turn.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::arch::naked_asm;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{self, Kind};
use pinball_guest::Count;

use super::clone::{Child, Request, new_process_number};
use crate::host::ids::Id;
use crate::host::mailbox::Mailbox;
use crate::host::stacks;
use crate::host::turn::Turn;
use crate::state::races::RaceFinder;
use crate::state::{AddressSpace, Process, Sharer, Task, Thread};

/// What a new task starts from. It lies at the top of that task's stack.
#[derive(Clone, Copy)]
struct NewTask {
    mailbox: &'static Mailbox,
    thread: NonNull<Thread>,
    turn: &'static Turn<AddressSpace>,
    request: Request,
}

impl NewTask {
    /// Makes the state of a new task, which is freed when its mailbox is no longer occupied.
    fn prepare(parent: &mut Task, request: Request, id: event::Task) -> sys::Result<Self> {
        free_exited(parent);
        let mailbox = parent.space.stacks.allocate()?;
        let mut thread = Box::new(parent.thread.sibling(id, mailbox));
        let cpu = &mut parent.space.guest.machine.cpu;
        thread.saved = (request.child_registers(cpu.registers), *cpu.xmm());
        if !request.has(k::CLONE_THREAD) {
            thread.alternate_stack = parent.thread.alternate_stack;
        }
        if !request.has(k::CLONE_FILES) {
            thread.note_unshared_descriptors();
        }
        let thread = Box::leak(thread);
        thread.publish_saved();
        let thread = NonNull::from(thread);
        parent.space.spawned.push((mailbox, thread));
        Ok(Self { mailbox, thread, turn: parent.space.turn(), request })
    }

    /// Makes the real task. The kernel clears its mailbox's `occupied` if `flags` ask for that.
    ///
    /// # Safety
    /// Call it once, with `CLONE_VM`, and enqueue the task's mailbox.
    unsafe fn start(self, flags: u64) -> sys::Result<Child> {
        let place = (stacks::stack_top(self.mailbox) - size_of::<Self>() as u64) & !15;
        let mut pidfd = 0;
        // SAFETY: nothing uses the new stack yet, and the child's frames lie below `place`.
        let id = sys::split(unsafe {
            (place as *mut Self).write(self);
            clone_onto(flags, place, &mut pidfd, sys::input(&self.mailbox.occupied))
        })?;
        Ok(Child { id: id as u32, pidfd })
    }
}

/// `clone`, where the child calls [`child_main`] with its first stack pointer.
#[unsafe(naked)]
unsafe extern "C" fn clone_onto(flags: u64, stack: u64, pidfd: &mut u32, occupied: u64) -> i64 {
    naked_asm!("mov r10, rcx", "mov eax, {}", "syscall", "test rax, rax", "jz 2f", "ret",
        "2: mov rdi, rsp", "call {}", const Sysno::clone as u32, sym child_main);
}

/// # Safety
/// Only a task that [`NewTask::start`] has made may call it.
unsafe extern "C" fn child_main(new: &NewTask) -> ! {
    let NewTask { mailbox, mut thread, turn, request } = *new;
    // SAFETY: the block and the thread's state were made for this task. The parent lets go of the
    // latter before it passes the turn on.
    let mut task = unsafe {
        stacks::use_for_signals(mailbox);
        let space = turn.join(mailbox);
        Task { thread: thread.as_mut(), space }
    };
    task.begin_turn();
    task.thread.tid = Id::Thread.get();
    request.set_up_child(&mut task);
    mailbox.set_mask(task.thread.mask);
    (task.space.thread_main)(&mut task)
}

/// Frees what was kept for tasks that have gone.
fn free_exited(Task { space, .. }: &mut Task) {
    let gone = space.spawned.extract_if(.., |(mailbox, _)| mailbox.occupied.load(Acquire) == 0);
    let gone: Vec<_> = gone.collect();
    space.reap_sharers();
    for (mailbox, thread) in gone {
        // A thread that exits by itself clears its id, and is in no queue.
        if mailbox.tid.load(Relaxed) != 0 {
            space.dequeue(mailbox);
        }
        // SAFETY: it came from a box in `prepare`, and its task has gone.
        drop(unsafe { Box::from_raw(thread.as_ptr()) });
        space.stacks.free(mailbox);
    }
}

fn log_birth(space: &mut AddressSpace, request: &Request, (task, tid): (event::Task, u32)) {
    let AddressSpace { guest, range, .. } = space;
    let registers = request.child_registers(*guest.registers());
    let words = event::Registers(registers.to_words());
    guest.log_event(Kind::Birth { task, tid, count: 0, registers: words });
    guest.tasks += 1;
    range.park(guest, (task, tid), (Count::ZERO, &registers));
}

/// Signals must be blocked.
pub fn spawn_thread(task: &mut Task, request: Request) -> sys::Result<Child> {
    let id = event::Task { thread: task.space.process.next_thread, ..task.thread.id };
    let new = NewTask::prepare(task, request, id)?;
    let flags = request.real_flags() | u64::from(k::CLONE_VM | k::CLONE_CHILD_CLEARTID);
    // SAFETY: it is enqueued below.
    let child =
        unsafe { new.start(flags) }.inspect_err(|_| new.mailbox.occupied.store(0, Release))?;
    new.mailbox.tid.store(child.id, Relaxed);
    task.space.enqueue(new.mailbox);
    let space = &mut *task.space;
    space.process.next_thread += 1;
    space.process.live_threads += 1;
    log_birth(space, &request, (id, child.id));
    space.schedule.start_slice_after_birth(space.guest.count());
    if let (Some(seed), None) = (space.settings.chaos, &space.race_finder) {
        space.race_finder = RaceFinder::start(&mut space.guest.machine, seed);
    }
    Ok(child)
}

fn child_process(task: &Task, request: &Request, number: u32) -> Process {
    let mut child = task.space.process.child(number, task.party(), true);
    if request.has(k::CLONE_SIGHAND) {
        child.actions_owner = task.space.process.actions_owner;
    }
    child
}

/// Makes a process that uses this memory, and takes turns with its threads. It lives in our stream
/// until it executes a program or ends. Signals must be blocked.
pub fn spawn_sharer(task: &mut Task, request: Request) -> sys::Result<Child> {
    task.guest().stop_lanes();
    let mut new = NewTask::prepare(task, request, task.thread.id)?;
    let flags =
        request.real_flags() & !u64::from(k::CLONE_VFORK) | u64::from(k::CLONE_CHILD_CLEARTID);
    // SAFETY: it is enqueued below.
    let child =
        unsafe { new.start(flags) }.inspect_err(|_| new.mailbox.occupied.store(0, Release))?;
    let id = event::Task { process: new_process_number(&task.space.guest), thread: 0 };
    // SAFETY: the child does not touch its state before its first turn.
    unsafe { new.thread.as_mut().id = id };
    new.mailbox.tid.store(child.id, Relaxed);
    task.space.enqueue(new.mailbox);
    let process = child_process(task, &request, id.process);
    task.space.others.push(process);
    task.space.sharers.push(Sharer {
        id,
        mailbox: new.mailbox,
        has_ended: false,
        is_leaving: false,
    });
    log_birth(&mut task.space, &request, (id, child.id));
    Ok(child)
}

/// Returns when the child has executed a program or ended; until then it lives in our stream. Its
/// id is not known before it runs, so it is logged as 0. Signals must be blocked.
pub fn vfork(task: &mut Task, request: Request) -> sys::Result<Child> {
    task.guest().stop_lanes();
    task.space.lanes.wake_all();
    let id = event::Task { process: new_process_number(&task.space.guest), thread: 0 };
    let new = NewTask::prepare(task, request, id)?;
    let process = child_process(task, &request, id.process);
    task.space.others.push(process);
    log_birth(&mut task.space, &request, (id, 0));

    let (place, flags) =
        (task.end_turn(), request.real_flags() | u64::from(k::CLONE_VM | k::CLONE_VFORK));
    // SAFETY: `start` does not use the heap, and returns when the child has left our memory.
    let (made, had_turn) = unsafe { task.space.lend_to(new.mailbox, place, || new.start(flags)) };
    if had_turn && task.space.current == id {
        task.begin_turn_after_kill();
    } else {
        task.begin_turn();
    }
    task.space.log_death(id);
    task.space.others.retain(|process| process.number != id.process);
    new.mailbox.occupied.store(0, Release);
    made
}
