//! The end of a visit.
//!
//! Each thread writes a signal frame with the guest's state, and waits for the others. The last
//! restores the process. Then each restores what the kernel keeps for it, and returns through its
//! frame by way of a stub in the vDSO, where the last one unmaps us.

use alloc::vec::Vec;
use core::arch::asm;
use core::mem::offset_of;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};

use linux_raw_sys::general as k;
use pinball_engine::Mnemonic;
use pinball_engine::fault::{Action, UserContext};
use pinball_engine::layout::{HIGH_SIZE, PAGE};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::Ending;
use pinball_guest::registers::{RAX, RSP};
use pinball_link::{Leaving, Stubs};

use super::waits::{self, Suspended};
use super::{recall, rseq};
use crate::frame::RED_ZONE;
use crate::kernel::{self, bytes_of};
use crate::mailbox::Mailbox;
use crate::robust::HEAD_SIZE;
use crate::signals::{self, IGNORE};
use crate::task::Task;

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;
/// The number and the arguments of the guest's call, which lie before the frame.
const CALL_SIZE: u64 = 56;
const CONTEXT_SIZE: u64 = size_of::<UserContext>() as u64;

/// The process has been restored. A futex.
static RELEASED: AtomicU32 = AtomicU32::new(0);

/// How a thread goes on.
struct Way {
    stub: u64,
    /// The address of its frame's context.
    frame: u64,
    leaving: Leaving,
    /// The signals that end the call that it stands before.
    interrupting: u64,
}

impl Way {
    /// Makes the last changes to the frame, and returns how the stub is to use it.
    fn finish(&self, context: &mut UserContext) -> Leaving {
        if waits::is_pending(self.interrupting) {
            context.rip += if self.leaving == Leaving::Waiting { 0 } else { 2 };
            context.general[UserContext::RAX] = sys::join(Err(Errno::EINTR)) as u64;
            return Leaving::Returning;
        } else if self.leaving == Leaving::Restarting {
            let UserContext { general: [.., rsp], rip, rflags, segments, .. } = *context;
            let [.., first] = &mut context.general;
            (*first, context.rip, context.rflags, context.segments, context.error) =
                (rip, segments & 0xffff, rflags, rsp, segments >> 48);
        }
        self.leaving
    }
}

impl Task {
    /// Leaves when all threads are ready to.
    #[cold]
    pub fn depart(&mut self) -> ! {
        signals::block_all();
        self.deliver_signals();
        self.abort_sequence();
        let way = self.prepare_way();
        let visit = self.recorder.visit.as_mut().expect("only a visit is recalled");
        visit.waiting += 1;
        let waiting = visit.waiting;
        if waiting == 1 {
            self.others().for_each(Mailbox::summon);
        }
        if waiting < self.process.live_threads {
            self.end_turn();
            while RELEASED.load(Acquire) == 0 {
                let _ = kernel::wait(&RELEASED, 0, None);
            }
            // The kernel clears the word and wakes its waiter, when this thread needs us no more.
            let word = sys::input(&self.mailbox.occupied);
            self.leave(&way, Sysno::futex, [word, k::FUTEX_WAKE_OP.into(), 1, 0, word, 0]);
        }
        self.saved.0 = *self.registers();
        self.end_process(Ending::Unrecorded);
        recall::disarm(self.process.descriptors.hidden.lifeline);
        self.restore_process();
        RELEASED.store(1, Release);
        let wake_all = [sys::input(&RELEASED), k::FUTEX_WAKE.into(), i32::MAX as u64];
        let _ = kernel::plain(Sysno::futex, wake_all);
        for other in self.others() {
            while other.occupied.load(Acquire) != 0 {
                let _ = kernel::wait(&other.occupied, 1, None);
            }
        }
        self.leave_last(&way)
    }

    /// A forked child has no other thread, and no log.
    pub fn depart_alone(&mut self) -> ! {
        signals::block_all();
        let way = self.prepare_way();
        self.saved.0 = *self.registers();
        self.restore_process();
        self.leave_last(&way)
    }

    fn others(&self) -> impl Iterator<Item = &'static Mailbox> + use<> {
        let own = self.mailbox;
        self.recorder.stacks.occupied().filter(move |other| !core::ptr::eq(*other, own))
    }

    fn stands_at_restart(&self) -> bool {
        let machine = &self.recorder.machine;
        // Code that has not run since we came can still be hidden.
        let is_call = machine
            .decode()
            .map_or(self.suspended.is_some(), |it| it.mnemonic() == Mnemonic::Syscall);
        is_call && machine.cpu.registers.general[RAX] == Sysno::restart_syscall as u64
    }

    fn prepare_way(&mut self) -> Way {
        let Stubs { exit: stub, wait, .. } =
            self.recorder.visit.as_ref().expect("only a visit ends").stubs;
        let registers = *self.registers();
        let rsp = registers.general[RSP];
        let interrupting = waits::interrupting(self);
        // A thread that has not come back from the stub since an earlier visit has its frame.
        if registers.rip == wait && self.write_call(rsp) {
            return Way { stub, frame: rsp, leaving: Leaving::Waiting, interrupting };
        }
        let tops = [self.top_of_handlers_stack(rsp), Some(rsp.wrapping_sub(RED_ZONE))];
        let frame = tops.into_iter().flatten().find_map(|top| self.write_frame(top).ok());
        let frame = frame.unwrap_or_else(|| {
            // A thread without a usable stack has to keep these pages.
            let start = self.recorder.space.place(4 * PAGE).unwrap_or(0);
            let protection = sys::READ_WRITE as u8;
            let mapped = self.recorder.map_zeros(start..start + 4 * PAGE, protection, 0, b"");
            mapped.and_then(|()| self.write_frame(start + 4 * PAGE)).expect("there is no memory")
        });
        let leaving = if self.write_call(frame) {
            let _ = self
                .recorder
                .put(frame + offset_of!(UserContext, rip) as u64, &(registers.rip + 2));
            Leaving::Waiting
        } else if self.stands_at_restart() {
            Leaving::Restarting
        } else {
            Leaving::Returning
        };
        Way { stub, frame, leaving, interrupting }
    }

    /// A program whose handlers all run on an alternate stack may have no room on its own.
    fn top_of_handlers_stack(&self, rsp: u64) -> Option<u64> {
        let ([start, _, size], actions) = (self.alternate_stack, &self.process.actions);
        let mut handled = actions.iter().filter(|action| action.handler > IGNORE);
        let is_used = handled.all(|action| action.flags & u64::from(k::SA_ONSTACK) != 0);
        let is_free = size >= 4 * PAGE && rsp.wrapping_sub(start) > size;
        (is_used && is_free).then(|| start + size)
    }

    /// Returns the address of the context.
    fn write_frame(&mut self, top: u64) -> sys::Result {
        let vectors = self.saved_vectors();
        let vectors_at = top.wrapping_sub(vectors.len() as u64) & !63;
        let frame = vectors_at.wrapping_sub(CONTEXT_SIZE) & !15;
        let context = self.context(vectors_at);
        let bytes: Vec<u8> = [&[0; CALL_SIZE as usize], bytes_of(&context)].concat();
        self.recorder.write(vectors_at, &vectors)?;
        self.recorder.write(frame.wrapping_sub(CALL_SIZE), &bytes).map(|()| frame)
    }

    /// Returns whether there is a call for the stub to make.
    fn write_call(&mut self, frame: u64) -> bool {
        let Some(Suspended { deadline: Some(deadline), .. }) = self.suspended else { return false };
        let (recorder, time_at) =
            (&mut *self.recorder, frame + offset_of!(UserContext, reserved) as u64);
        let (number, mut arguments) = (
            recorder.machine.cpu.registers.general[RAX],
            recorder.machine.cpu.registers.syscall_arguments(),
        );
        let time = deadline.shorten(&mut arguments, time_at);
        let [a, b, c, d, e, f] = arguments;
        recorder
            .put(time_at, &time)
            .and(recorder.put(frame - CALL_SIZE, &[number, a, b, c, d, e, f]))
            .is_ok()
    }

    fn restore_process(&mut self) {
        self.recorder.give_back_memory();
        self.process.descriptors.all_hidden().into_iter().for_each(sys::close);
        self.process.limits.make_real();
        // SAFETY: these are the guest's own actions, and every thread has its signals blocked.
        // Ignoring our signal first drops any that is still on its way.
        unsafe {
            let _ = Action { handler: IGNORE, ..Action::default() }.install(recall::SIGNAL);
            for signal in signals::catchable() {
                let action = &self.process.actions[signal as usize];
                if signals::is_caught(signal, action) {
                    let _ = action.install(signal);
                }
            }
        }
    }

    fn leave_last(&self, way: &Way) -> ! {
        self.leave(way, Sysno::munmap, [self.recorder.layout.high, HIGH_SIZE, 0, 0, 0, 0])
    }

    /// Gives the kernel back what it kept for this thread, and has the stub make our last call.
    fn leave(&self, way: &Way, number: Sysno, arguments: [u64; 6]) -> ! {
        signals::set_real_mask(!0);
        self.held.iter().for_each(|info| signals::queue(self.tid, info));
        let [start, flags, size] = self.alternate_stack;
        let stack = [start, if size == 0 { k::SS_DISABLE.into() } else { flags }, size];
        // SAFETY: the log has ended, and all of this is the guest's own state. The frame was written
        // by `prepare_way`. The stub uses no memory of ours.
        unsafe {
            let _ = sys::call(Sysno::sigaltstack, [sys::input(&stack)]);
            let _ = sys::call(Sysno::set_robust_list, [self.robust_list, HEAD_SIZE]);
            let _ = sys::call(Sysno::set_tid_address, [self.clear_tid]);
            let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_FS, self.saved.0.fs_base]);
            let _ = sys::call(Sysno::arch_prctl, [ARCH_SET_GS, self.saved.0.gs_base]);
            self.rseq.into_iter().for_each(|rseq| rseq::give_to_kernel(rseq));
            let leaving = way.finish(&mut *(way.frame as *mut UserContext));
            asm!("mov rsp, r12", "mov rbx, r13", "jmp r14",
                in("r12") way.frame - if leaving == Leaving::Returning { 0 } else { CALL_SIZE },
                in("r13") leaving as u64, in("r14") way.stub, in("rax") number as u64,
                in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
                in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
                options(noreturn))
        }
    }
}
