//! From the moment that the injector lets go of the threads to the guest's first instruction.
//!
//! The threads pass the turn round twice. In the first round each takes over what the kernel keeps
//! for it. Then the main thread logs the memory. In the second round each logs its registers.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::prctl::PR_GET_TID_ADDRESS;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{self, Kind};
use pinball_guest::registers::RAX;
use pinball_guest::{Count, GuestAddr, Registers};
use pinball_link::{Attachment, Contents, Descriptors, EMULATED_LIMITS, Message, Restart};
use pinball_runtime::socket;

use super::process::Attached;
use super::{memory, rseq};
use crate::host::files::Fd;
use crate::host::limits::{self, RaisedLimits};
use crate::host::mailbox::Mailbox;
use crate::host::turn::Turn;
use crate::host::xsave::HostXsave;
use crate::host::{detach_signal, hidden, signals, stacks};
use crate::log;
use crate::state::{AddressSpace, AlternateStack, Suspended, Task, Thread};
use crate::syscalls::finish::SYSCALL_LENGTH;

/// What the main thread has made for the others. Each uses its own part, during its turns.
struct Prepared {
    turn: &'static Turn<AddressSpace>,
    found: Vec<pinball_link::Thread>,
    /// By index; the main thread has its own.
    threads: Vec<Option<Box<Thread>>>,
}

static PREPARED: AtomicPtr<Prepared> = AtomicPtr::new(core::ptr::null_mut());

fn receive(channel: &Fd) -> Option<Fd> {
    socket::receive(channel.0, &mut [0]).ok()?.1.map(Fd)
}

/// Fills in what only the process itself can get: its descriptors to the supervisor, and its limits.
pub fn complete_handoff(attachment: &mut Attachment, channel: &Fd) {
    let raised = RaisedLimits::new();
    let [socket, control, detach_pipe] = [(); 3].map(|()| {
        let hidden = receive(channel).and_then(|fd| hidden::duplicate(fd.0).ok());
        hidden.expect("the injector has seen room for descriptors").keep()
    });
    drop(raised);
    attachment.handoff.descriptors =
        Descriptors { socket, control, detach_pipe, ..Descriptors::NONE };
    attachment.handoff.limits = EMULATED_LIMITS.map(limits::get);
}

/// The main thread's part.
///
/// # Safety
/// `attachment` must describe this process, whose other threads wait in [`other_thread`].
pub unsafe fn main_thread(task: &mut Task, attachment: Attachment, channel: Fd) {
    let Attachment { stubs, regions, threads: found, .. } = attachment;
    let space = &mut *task.space;
    let count = found.len() as u32;
    // SAFETY: the injector has seen that the CPU has `xsave`.
    space.host_xsave = Some(unsafe { HostXsave::new() });
    (space.guest.map.is_adopted, space.guest.tasks) = (true, count);
    (space.process.next_thread, space.process.live_threads) = (count, count);
    detach_signal::expect();
    signals::catchable().for_each(|it| space.process.inherit_action(it, signals::real_action(it)));

    let mailboxes: Vec<_> = space.stacks.occupied().collect();
    let sibling = |(thread, &mailbox)| {
        (thread != 0)
            .then(|| Box::new(task.thread.sibling(event::Task { process: 0, thread }, mailbox)))
    };
    let threads = (0..).zip(&mailboxes).map(sibling).collect();
    // SAFETY: the caller's promise.
    unsafe { take_from_kernel(task, &found[0]) };
    let prepared = Box::into_raw(Box::new(Prepared { turn: task.space.turn(), found, threads }));
    PREPARED.store(prepared, Release);
    mailboxes[1..].iter().for_each(|other| task.space.enqueue(other));
    task.space.yield_to(0);

    let (guest, raised) = (&mut task.space.guest, RaisedLimits::new());
    guest.log.channel.open(0);
    guest.log.start(&guest.machine.cpu, task.thread.id, task.thread.tid, false);
    // SAFETY: the caller's promise, and all other threads wait for a turn.
    let is_whole = unsafe { memory::adopt_all(guest, &regions, &stubs, || receive(&channel)) };
    drop((raised, channel));
    task.space.yield_to(0);

    // SAFETY: it is our turn, and the others have finished with it.
    let mut found = unsafe { core::mem::take(&mut (*prepared).found) };
    log_thread(task, &mut found[0].interrupted);
    task.guest().log_event(Kind::Ready);
    let stack = regions.iter().find(|region| region.contents == Contents::Stack);
    let stack_start = GuestAddr(stack.map_or(0, |region| region.range.start));
    Attached::publish(stubs, stack_start, found.iter().map(|it| it.interrupted).collect());
    let pipe = task.thread.descriptors().hidden.detach_pipe;
    if !is_whole || log::send(&Message::Recordable, None).is_err() || !detach_signal::arm(pipe) {
        task.thread.mailbox.request_detach();
    }
    task.space.schedule.start_slice(Count::ZERO);
}

/// The part of each other thread.
///
/// # Safety
/// `mailbox` must top the block of the calling thread, which is number `index` of the attachment.
pub unsafe fn other_thread(mailbox: &'static Mailbox, index: usize) -> Task<'static> {
    // SAFETY: the main thread has stored the pointer before we have a turn, and only the thread whose
    // turn it is follows it.
    unsafe {
        let prepared = || &mut *PREPARED.load(Acquire);
        let space = Turn::join_later(mailbox, || prepared().turn);
        let thread =
            Box::leak(prepared().threads[index].take().expect("each thread has its own index"));
        let mut task = Task { thread, space };
        take_from_kernel(&mut task, &prepared().found[index]);
        task.space.yield_to(0);
        log_thread(&mut task, &mut prepared().found[index].interrupted);
        task.space.yield_to(0);
        task.begin_turn();
        task
    }
}

/// Takes over what the kernel keeps for the calling thread, and gives it ours instead.
///
/// # Safety
/// `found` must describe the calling thread, which runs on the block of its mailbox.
unsafe fn take_from_kernel(Task { thread, space }: &mut Task, found: &pinball_link::Thread) {
    thread.saved = (Registers::from_words(found.registers), zerocopy::transmute!(found.xmm));
    (thread.tid, thread.mask, thread.rseq) = (found.tid, found.mask, found.rseq);
    thread.mailbox.tid.store(found.tid, Relaxed);
    thread.publish_saved();
    let (mut stack, mut size) = ([0u64; 3], 0u64);
    // SAFETY: the kernel writes one value to each. The rest is the caller's promise.
    unsafe {
        let (robust_head, clear_tid) =
            (sys::output(&mut thread.robust_head), sys::output(&mut thread.clear_tid));
        let _ = sys::call(Sysno::sigaltstack, [0, sys::output(&mut stack)]);
        let _ = sys::call(Sysno::get_robust_list, [0, robust_head, sys::output(&mut size)]);
        let _ = sys::call(Sysno::prctl, [PR_GET_TID_ADDRESS.into(), clear_tid]);
        found.rseq.into_iter().for_each(|rseq| rseq::take_from_kernel(rseq));
        stacks::use_for_signals(thread.mailbox);
    }
    stacks::clear_at_exit(thread.mailbox);
    thread.alternate_stack = AlternateStack::from_words(stack).unwrap_or_default();
    space.guest.machine.cpu.reset_host_gs();
    // Our copies may fault.
    signals::block_all();
}

/// Makes the CPU hold this thread's registers, and logs them. If a signal is pending that would have
/// ended the call that the thread was in, that call fails now.
fn log_thread(Task { thread, space }: &mut Task, interrupted: &mut Option<Restart>) {
    let ended_by = |restart| Suspended::new(restart).ended_by(&space.process, thread.mask);
    if interrupted.take_if(|restart| ended_by(*restart) & signals::pending() != 0).is_some() {
        thread.saved.0.rip += SYSCALL_LENGTH;
        thread.saved.0.general[RAX] = sys::join(Err(Errno::EINTR)) as u64;
    }
    let AddressSpace { guest, range, .. } = &mut **space;
    thread.robust_list().publish(guest);
    (guest.machine.cpu.registers, *guest.machine.cpu.xmm()) = thread.saved;
    range.park(guest, thread.ids(), (Count::ZERO, &thread.saved.0));
    let vectors = guest.machine.cpu.vectors();
    guest.log_vectors(&vectors);
    let registers = event::Registers(thread.saved.0.to_words());
    guest.log_event(match thread.id.thread {
        0 => Kind::Registers(registers),
        _ => Kind::Birth { task: thread.id, tid: thread.tid, count: 0, registers },
    });
}
