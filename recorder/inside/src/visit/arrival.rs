//! From the moment that the supervisor lets go of the threads to the guest's first instruction.
//!
//! The threads pass the turn round. In the first round each takes over what the kernel keeps for
//! it; then the main thread logs the memory; in the second round each logs itself.

use alloc::boxed::Box;

use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use linux_raw_sys::prctl::PR_GET_TID_ADDRESS;
use pinball_engine::layout::Layout;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{self, Kind};
use pinball_format::wire;
use pinball_guest::registers::{RAX, Registers};
use pinball_link::places::{ATTACHMENT, STACKS};
use pinball_link::{Attachment, Descriptors, EMULATED_LIMITS, Message, Thread};
use pinball_runtime::convert::name_vectors;
use pinball_runtime::socket;
use pinball_runtime::start::create_heap;

use super::vectors::HostImage;
use super::waits::{self, Suspended};
use super::{Visit, recall, rseq};
use crate::descriptors::duplicate_high;
use crate::kernel::{self, Fd};
use crate::limits::Lifted;
use crate::log::{self, SOCKET};
use crate::mailbox::{Mailbox, Stacks};
use crate::recorder::{Process, Recorder, Shared};
use crate::signals;
use crate::startup::{Host, create_task};
use crate::task::Task;
use crate::turn::TURN;

/// What the main thread has made for the others.
struct Welcome {
    attachment: Attachment,
    recorder: Shared<Recorder>,
    process: Shared<Process>,
}

static WELCOME: AtomicPtr<Welcome> = AtomicPtr::new(core::ptr::null_mut());

/// Only the supervisor calls it, by its name.
#[used]
static ENTRY: unsafe extern "C" fn(u64, usize, usize) -> ! = pinball_arrive;

/// Where thread number `index` starts, on the stack of its block.
///
/// # Safety
/// The image must be loaded and relocated at `base`, with `length` bytes of an [`Attachment`] and a
/// zeroed block for each thread in their places, and the rest of the engine's areas free.
#[unsafe(no_mangle)]
unsafe extern "C" fn pinball_arrive(base: u64, length: usize, index: usize) -> ! {
    // SAFETY: the caller's promise. The welcome is there before any other thread has a turn.
    let (mut task, attachment) = unsafe {
        let mailbox = Mailbox::of_block(base + STACKS.start, index);
        if index == 0 {
            lead(base, length);
        }
        TURN.wait(mailbox);
        let Welcome { attachment, recorder, process } = &*WELCOME.load(Relaxed);
        let id = event::Task { process: 0, thread: index as u32 };
        (Task::new(recorder.clone(), process.clone(), mailbox, id), attachment)
    };
    task.take_over(&attachment.threads[index]);
    task.await_round();
    task.log_self();
    task.await_round();
    task.begin_turn();
    task.set_out()
}

fn receive(channel: &Fd) -> Option<Fd> {
    socket::receive(channel.0, &mut [0]).ok()?.1.map(Fd)
}

/// # Safety
/// As for [`pinball_arrive`].
unsafe fn lead(base: u64, length: usize) -> ! {
    // SAFETY: the caller's promise.
    let bytes = unsafe {
        create_heap(base);
        core::slice::from_raw_parts((base + ATTACHMENT) as *const u8, length)
    };
    let (mut attachment, _) = wire::decode::<Attachment>(bytes).expect("the supervisor made it");
    let (lifted, channel) = (Lifted::new(), Fd(attachment.channel));
    let [socket, control, lifeline] = [(); 3].map(|()| {
        let hidden = receive(&channel).and_then(|fd| duplicate_high(fd.0).ok());
        hidden.expect("the supervisor has seen room for descriptors").keep()
    });
    SOCKET.store(socket, Relaxed);
    drop(lifted);
    attachment.handoff.descriptors = Descriptors { socket, control, lifeline, ..Descriptors::NONE };
    attachment.handoff.limits = EMULATED_LIMITS.map(kernel::limit);

    let (layout, count) = (Layout { low: attachment.low, high: base }, attachment.threads.len());
    let (capabilities, vdso) = (attachment.capabilities, attachment.stubs.vdso.start);
    let host = Host { layout, capabilities, vdso, kernels: &[] };
    // SAFETY: the caller's promise, and the supervisor has seen that the CPU has `xsave`.
    let (mut task, image) = unsafe {
        let stacks = Stacks::with_blocks(layout.in_high(STACKS), count);
        let mailbox = Mailbox::of_block(base + STACKS.start, 0);
        (create_task(&host, &attachment.handoff, stacks, mailbox), HostImage::new())
    };
    let stubs = attachment.stubs.clone();
    task.recorder.visit =
        Some(Visit { stubs, image, stack_start: 0, waiting: 0, is_declined: false });
    task.recorder.tasks = count as u32;
    (task.process.next_thread, task.process.live_threads) = (count as u32, count as u32);
    let (recorder, process) = (task.recorder.clone(), task.process.clone());
    let welcome = Box::leak(Box::new(Welcome { attachment, recorder, process }));
    WELCOME.store(welcome, Relaxed);
    task.host(&welcome.attachment, channel)
}

impl Task {
    /// The main thread's part in the rounds.
    fn host(&mut self, attachment: &Attachment, channel: Fd) -> ! {
        recall::expect();
        for signal in signals::catchable() {
            let action = signals::real_action(signal);
            self.process.actions[signal as usize] = action;
            if signals::is_caught(signal, &action) {
                signals::install(signal, &action);
            }
        }
        self.take_over(&attachment.threads[0]);
        self.recorder.stacks.occupied().skip(1).for_each(|other| _ = TURN.request(other));
        self.await_round();
        self.log_memory_of(attachment, channel);
        self.await_round();
        self.log_self();
        self.recorder.log(Kind::Ready);
        let Descriptors { socket, lifeline, .. } = self.process.descriptors.hidden;
        if log::send(socket, &Message::Recordable, None).is_err() || !recall::arm(lifeline) {
            self.mailbox.recall();
        }
        let recorder = &mut *self.recorder;
        recorder.schedule.start_slice(0);
        self.set_out()
    }

    fn log_memory_of(&mut self, attachment: &Attachment, channel: Fd) {
        let (_lifted, task, tid) = (Lifted::new(), self.id, self.tid);
        let recorder = &mut *self.recorder;
        recorder.log.open(0);
        recorder.log_start(task, tid, false);
        recorder.adopt_memory(&attachment.regions, || receive(&channel));
    }

    /// Lets every other thread have one turn.
    fn await_round(&self) {
        TURN.request(self.mailbox);
        TURN.pass(0);
        TURN.wait(self.mailbox);
    }

    /// Takes over what the kernel keeps for the calling thread, and gives it ours instead.
    fn take_over(&mut self, thread: &Thread) {
        self.saved.0 = Registers::from_words(thread.registers);
        self.saved.1.copy_from_slice(thread.xmm.map(u128::to_le_bytes).as_flattened());
        (self.tid, self.mask, self.rseq) = (thread.tid, thread.mask, thread.rseq);
        self.suspended = thread.interrupted.map(|restart| Suspended { restart, deadline: None });
        self.mailbox.tid.store(thread.tid, Relaxed);
        let (mut stack, mut size) = ([0u64; 3], 0u64);
        // SAFETY: the kernel writes one value to each, and later clears the mailbox's word.
        unsafe {
            let robust_list = sys::output(&mut self.robust_list);
            let clear_tid = sys::output(&mut self.clear_tid);
            let _ = sys::call(Sysno::sigaltstack, [0, sys::output(&mut stack)]);
            let _ = sys::call(Sysno::get_robust_list, [0, robust_list, sys::output(&mut size)]);
            let _ = sys::call(Sysno::prctl, [PR_GET_TID_ADDRESS.into(), clear_tid]);
            let _ = sys::call(Sysno::set_tid_address, [sys::input(&self.mailbox.occupied)]);
            thread.rseq.into_iter().for_each(|rseq| rseq::take_from_kernel(rseq));
        }
        self.alternate_stack = [stack[0], stack[1] & u64::from(k::SS_AUTODISARM), stack[2]];
        self.mailbox.adopt();
        self.recorder.machine.cpu.reset_host_gs();
        // Our copies may fault.
        signals::block_all();
    }

    /// Makes the machine hold this thread's registers, and logs them.
    fn log_self(&mut self) {
        if waits::is_pending(waits::interrupting(self)) {
            let registers = &mut self.saved.0;
            registers.rip += 2;
            registers.general[RAX] = sys::join(Err(Errno::EINTR)) as u64;
            self.suspended = None;
        }
        self.mirror_robust_list();
        let recorder = &mut *self.recorder;
        (recorder.machine.cpu.registers, *recorder.machine.cpu.xmm()) = self.saved;
        let vectors = recorder.machine.cpu.vectors();
        recorder.log(Kind::Vectors(name_vectors(&vectors)));
        let registers = event::Registers(self.saved.0.to_words());
        recorder.log(match self.id.thread {
            0 => Kind::Registers(registers),
            _ => Kind::Birth { task: self.id, tid: self.tid, count: 0, registers },
        });
    }

    fn set_out(&mut self) -> ! {
        self.mailbox.set_mask(self.mask);
        self.run()
    }
}
