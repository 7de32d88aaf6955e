//! Gives an attached process back to the kernel.
//!
//! Each thread writes a signal frame with the guest's state, and waits for the others. The last
//! restores the process. Then each restores what the kernel keeps for it, and returns through its
//! frame by way of a stub in the vDSO, where the last one unmaps us.

use core::arch::asm;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general as k;
use pinball_engine::Mnemonic;
use pinball_engine::fault::UserContext;
use pinball_engine::layout::HIGH_SIZE;
use pinball_engine::memory::{READ, WRITE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::Ending;
use pinball_guest::registers::RAX;
use pinball_guest::{GuestAddr, PAGE};
use pinball_link::Resume;
use zerocopy::IntoBytes;

use super::process::Attached;
use super::{memory, rseq};
use crate::host::mailbox::Mailbox;
use crate::host::{detach_signal, futex, handler, signals};
use crate::memory::robust::HEAD_SIZE;
use crate::memory::{Guest, change};
use crate::process::exit;
use crate::signals::deliver_pending;
use crate::signals::frame::{self, CONTEXT_SIZE, RED_ZONE};
use crate::state::Suspended;
use crate::state::{Process, Task, Thread};
use crate::syscalls::end_suspended;
use crate::syscalls::finish::SYSCALL_LENGTH;

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;
/// The number and the arguments of the guest's call, which lie before the frame.
const CALL_SIZE: u64 = 56;
/// More than a frame takes.
const FRAME_ROOM: u64 = 4 * PAGE;

/// How one thread gets back to the guest's code.
struct ExitPlan {
    stub: GuestAddr,
    /// The address of its frame's context.
    frame: GuestAddr,
    resume: Resume,
    /// The signals that end the call that it stands before.
    ended_by: u64,
}

/// Returns to the guest's own code when all threads are ready to.
#[cold]
pub fn detach(task: &mut Task, attached: &Attached, suspended: Option<Suspended>) -> ! {
    signals::block_all();
    let suspended = if deliver_pending(task, end_suspended) { None } else { suspended };
    task.note_preemption();
    let (plan, ready) =
        (ExitPlan::make(task, attached, suspended), attached.ready.fetch_add(1, Relaxed) + 1);
    let own = task.thread.mailbox;
    let others =
        |task: &Task| task.space.stacks.occupied().filter(move |other| !core::ptr::eq(*other, own));
    if ready == 1 {
        others(task).for_each(Mailbox::interrupt_to_detach);
    }
    if ready < task.space.process.live_threads {
        let (place, thread) = (task.end_turn(), &*task.thread);
        // The kernel clears this word, and wakes its waiter, when the thread needs us no more.
        let word = sys::input(&own.occupied);
        let last_call = (Sysno::futex, [word, k::FUTEX_WAKE_OP.into(), 1, 0, word, 0]);
        // SAFETY: nothing here uses the heap, and the process has been restored before we leave.
        unsafe {
            task.space.release(place, || {
                while attached.is_restored.load(Acquire) == 0 {
                    let _ = futex::wait(&attached.is_restored, 0, None);
                }
                plan.leave(thread, last_call)
            })
        }
    }
    exit::log_end(task, Ending::Unrecorded);
    detach_signal::disarm(task.thread.descriptors().hidden.detach_pipe);
    let others = others(task);
    finish(task, attached, &plan, || {
        attached.is_restored.store(1, Release);
        futex::wake_all(sys::input(&attached.is_restored));
        for other in others {
            while other.occupied.load(Acquire) != 0 {
                let _ = futex::wait(&other.occupied, 1, None);
            }
        }
    })
}

/// The same for a forked child, which has no other thread and no log.
pub fn detach_only_thread(task: &mut Task, attached: &Attached) -> ! {
    signals::block_all();
    let plan = ExitPlan::make(task, attached, None);
    finish(task, attached, &plan, || {})
}

/// Restores the process, and leaves it. `await_others` must return when no other thread runs our code.
fn finish(task: &mut Task, attached: &Attached, plan: &ExitPlan, await_others: impl FnOnce()) -> ! {
    let (thread, space) = (&mut *task.thread, &mut *task.space);
    thread.saved.0 = *space.guest.registers();
    // SAFETY: this function does not return, and every other thread has given up the turn for good.
    unsafe { memory::give_back(&mut space.guest, space.layout, attached.stack_start) };
    thread.descriptors().all_hidden().into_iter().for_each(sys::close);
    space.process.limits.make_real();
    // Ignoring our signal first drops any that is still on its way.
    signals::set_ignored(detach_signal::SIGNAL, true);
    for signal in
        signals::catchable().filter(|&it| handler::is_caught(it, &space.process.action(it)))
    {
        // SAFETY: it is the guest's own action, and every thread has its signals blocked.
        let _ = unsafe { space.process.action(signal).install(signal) };
    }
    await_others();
    // SAFETY: the process has been restored, and nothing else uses our memory.
    unsafe { plan.leave(thread, (Sysno::munmap, [space.layout.high, HIGH_SIZE, 0, 0, 0, 0])) }
}

impl ExitPlan {
    /// Writes the thread's frame.
    fn make(task: &mut Task, attached: &Attached, suspended: Option<Suspended>) -> Self {
        let (thread, space) = (&*task.thread, &mut *task.space);
        let (guest, stub) = (&mut space.guest, attached.stubs.exit);
        let registers = *guest.registers();
        let ended_by = suspended.map_or(0, |it| it.ended_by(&space.process, thread.mask));
        // A thread that has not come back from the stub since an earlier recording has its frame.
        if registers.pc() == attached.stubs.wait && write_call(guest, registers.sp(), suspended) {
            return Self { stub, frame: registers.sp(), resume: Resume::AfterCall, ended_by };
        }
        let vectors = frame::save_vectors(&mut guest.machine.cpu, space.host_xsave);
        let tops = [
            handlers_stack(thread, &space.process, registers.sp()),
            Some(registers.sp().wrapping_sub(RED_ZONE)),
        ];
        let frame = tops
            .into_iter()
            .flatten()
            .find_map(|top| write_frame(guest, thread, &vectors, top).ok());
        let frame = frame.unwrap_or_else(|| {
            // A thread without a usable stack has to keep these pages.
            let room = guest.map.place(FRAME_ROOM).unwrap_or_default().span(FRAME_ROOM);
            let mapped = change::map_zeros(guest, room.clone(), READ | WRITE, 0, b"");
            mapped
                .and_then(|()| write_frame(guest, thread, &vectors, room.end))
                .expect("there is no memory")
        });
        // Code that has not run since we came can still be hidden.
        let is_at_call = guest
            .machine
            .decode()
            .map_or(suspended.is_some(), |it| it.mnemonic() == Mnemonic::Syscall);
        let resume = if write_call(guest, frame, suspended) {
            let _ = guest.put(
                frame + offset_of!(UserContext, rip) as u64,
                &(registers.rip + SYSCALL_LENGTH),
            );
            Resume::AfterCall
        } else if is_at_call && registers.general[RAX] == Sysno::restart_syscall as u64 {
            Resume::Iret
        } else {
            Resume::Sigreturn
        };
        Self { stub, frame, resume, ended_by }
    }

    /// Makes the last changes to the frame, and returns how the stub is to use it.
    fn settle(&self, context: &mut UserContext) -> Resume {
        if signals::pending() & self.ended_by != 0 {
            context.rip += if self.resume == Resume::AfterCall { 0 } else { SYSCALL_LENGTH };
            context.general[UserContext::RAX] = sys::join(Err(Errno::EINTR)) as u64;
            return Resume::Sigreturn;
        } else if self.resume == Resume::Iret {
            // From the slot of `rsp` on, the context becomes the five words that `iretq` takes.
            let UserContext { general: [.., rsp], rip, rflags, segments, .. } = *context;
            let [.., first] = &mut context.general;
            (*first, context.rip, context.rflags, context.segments, context.error) =
                (rip, segments & 0xffff, rflags, rsp, segments >> 48);
        }
        self.resume
    }

    /// Gives the kernel back what it kept for this thread, and has the stub make our last call.
    ///
    /// # Safety
    /// The process must have been restored, and the call be fit to make from the guest's stack.
    unsafe fn leave(&self, thread: &Thread, (number, arguments): (Sysno, [u64; 6])) -> ! {
        signals::set_real_mask(!0);
        thread.held.iter().for_each(|info| signals::queue(thread.tid, info));
        let stack = thread.alternate_stack.to_words(GuestAddr::NULL);
        // SAFETY: the log has ended, and all of this is the guest's own state. The frame was written
        // by `make`. The stub uses no memory of ours.
        unsafe {
            let _ = sys::call(Sysno::sigaltstack, [sys::input(&stack)]);
            let _ = sys::call(Sysno::set_robust_list, [thread.robust_head.0, HEAD_SIZE]);
            let _ = sys::call(Sysno::set_tid_address, [thread.clear_tid.0]);
            let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_FS, thread.saved.0.fs_base]);
            let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_GS, thread.saved.0.gs_base]);
            thread.rseq.into_iter().for_each(|rseq| rseq::give_to_kernel(rseq));
            let resume = self.settle(&mut *(self.frame.0 as *mut UserContext));
            asm!("mov rsp, r12", "mov rbx, r13", "jmp r14",
                in("r12") self.frame.0 - if resume == Resume::Sigreturn { 0 } else { CALL_SIZE },
                in("r13") resume as u64, in("r14") self.stub.0, in("rax") number as u64,
                in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
                in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
                options(noreturn))
        }
    }
}

/// The top of the alternate stack, if all handlers run there: such a program may have no room on
/// its own stack.
fn handlers_stack(thread: &Thread, process: &Process, sp: GuestAddr) -> Option<GuestAddr> {
    let stack = thread.alternate_stack;
    let is_free = stack.size >= FRAME_ROOM && sp.0.wrapping_sub(stack.start.0) > stack.size;
    (is_free && process.handled_with(k::SA_ONSTACK) == process.handled_with(0)).then(|| stack.top())
}

/// Returns the address of the context.
fn write_frame(
    guest: &mut Guest,
    thread: &Thread,
    vectors: &[u8],
    top: GuestAddr,
) -> sys::Result<GuestAddr> {
    let vectors_at = GuestAddr(top.0.wrapping_sub(vectors.len() as u64) & !63);
    let at = GuestAddr(vectors_at.0.wrapping_sub(CONTEXT_SIZE) & !15);
    let context =
        frame::context(guest.registers(), thread.alternate_stack, thread.mask, vectors_at);
    guest.write(vectors_at, vectors)?;
    guest.write(
        at.wrapping_sub(CALL_SIZE),
        &[&[0; CALL_SIZE as usize], context.as_bytes()].concat(),
    )?;
    Ok(at)
}

/// Puts the guest's call before a frame, with the time that it has left. Returns whether there is
/// such a call for the stub to make.
fn write_call(guest: &mut Guest, frame: GuestAddr, suspended: Option<Suspended>) -> bool {
    let Some(deadline) = suspended.and_then(|it| it.deadline) else { return false };
    let time_at = frame + offset_of!(UserContext, reserved) as u64;
    let (number, mut arguments) =
        (guest.registers().general[RAX], guest.registers().syscall_arguments());
    let time = deadline.shorten(&mut arguments, time_at);
    let [a, b, c, d, e, f] = arguments;
    guest.put(time_at, &time).and(guest.put(frame - CALL_SIZE, &[number, a, b, c, d, e, f])).is_ok()
}
