//! New tasks in this address space: threads, and `vfork` children that borrow it.

use alloc::boxed::Box;
use core::arch::naked_asm;
use core::sync::atomic::Ordering::{Relaxed, Release};

use linux_raw_sys::general as k;
use pinball_engine::sys::{self, Sysno};
use pinball_format::event::{self, Kind, Topic};

use super::request::Request;
use crate::kernel;
use crate::recorder::{Process, Shared};
use crate::task::Task;
use crate::turn::TURN;

/// `clone`, where the child calls [`child_main`] with `task` on a stack of its own.
#[unsafe(naked)]
unsafe extern "C" fn clone_onto(
    flags: u64,
    stack: u64,
    pidfd: *mut u32,
    occupied: u64,
    task: *mut Birth,
) -> i64 {
    naked_asm!("mov r10, rcx", "mov r9, r8", "mov eax, {}", "syscall", "test rax, rax", "jz 2f", "ret",
        "2: mov rdi, r9", "call {}", const Sysno::clone as u32, sym child_main);
}

/// What a new task starts from.
struct Birth {
    task: Task,
    request: Request,
}

extern "C" fn child_main(birth: *mut Birth) -> ! {
    // SAFETY: the parent made it for us, and reads only the mailbox until we have gone.
    let mailbox = unsafe { (*birth).task.mailbox };
    mailbox.adopt();
    TURN.wait(mailbox);
    // SAFETY: as above.
    let Birth { task, request } = unsafe { &mut *birth };
    task.begin_turn();
    task.tid = kernel::thread_id();
    task.welcome(request);
    task.run()
}

impl Task {
    fn prepare_birth(
        &mut self,
        request: Request,
        process: Shared<Process>,
        id: event::Task,
    ) -> sys::Result<*mut Birth> {
        let mailbox = self.recorder.stacks.allocate()?;
        let mut task = Task::new(self.recorder.clone(), process, mailbox, id);
        task.saved = (request.child_registers(*self.registers()), *self.recorder.machine.cpu.xmm());
        task.mask = self.mask;
        if !request.has(k::CLONE_THREAD) {
            task.alternate_stack = self.alternate_stack;
        }
        let birth = Box::into_raw(Box::new(Birth { task, request }));
        self.recorder.births.push((mailbox, birth as u64));
        Ok(birth)
    }

    /// Frees what was kept for tasks that have gone.
    pub(super) fn bury(&mut self) {
        let gone: alloc::vec::Vec<_> = self
            .recorder
            .births
            .extract_if(.., |(mailbox, _)| mailbox.occupied.load(Relaxed) == 0)
            .collect();
        for (mailbox, birth) in gone {
            // SAFETY: it came from `prepare_birth`, and its thread has left.
            drop(unsafe { Box::from_raw(birth as *mut Birth) });
            self.recorder.stacks.retire(mailbox);
        }
    }

    fn log_birth(&mut self, child: &Task, tid: u32) {
        let registers = event::Registers(child.saved.0.to_words());
        self.recorder.log(Kind::Birth { task: child.id, tid, count: 0, registers });
        self.recorder.tasks += 1;
        self.recorder.remember(child.id, tid, 0, &child.saved.0);
    }

    pub(super) fn spawn_thread(&mut self, request: Request, pidfd: &mut u32) -> sys::Result {
        let (id, flags) =
            (event::Task { thread: self.process.next_thread, ..self.id }, request.real_flags());
        let birth = self.prepare_birth(request, self.process.clone(), id)?;
        // SAFETY: the child has a stack of its own, and touches only its mailbox until it has a turn.
        let (child, made) = unsafe {
            let child = &(*birth).task;
            let (stack, occupied) =
                (child.mailbox.stack_top(), sys::input(&child.mailbox.occupied));
            (
                child,
                clone_onto(
                    flags | u64::from(k::CLONE_CHILD_CLEARTID),
                    stack,
                    pidfd,
                    occupied,
                    birth,
                ),
            )
        };
        let tid = sys::split(made).inspect_err(|_| child.mailbox.occupied.store(0, Release))?;
        child.mailbox.tid.store(tid as u32, Relaxed);
        self.process.next_thread += 1;
        self.process.live_threads += 1;
        self.log_birth(child, tid as u32);
        TURN.request(child.mailbox);
        let recorder = &mut *self.recorder;
        recorder.schedule.start_slice_after_birth(recorder.machine.cpu.count.0);
        Ok(tid)
    }

    /// The child lives in our stream until it executes a program or ends. Its id is not known
    /// before it runs, so it is logged as 0.
    pub(super) fn spawn_borrower(&mut self, request: Request, pidfd: &mut u32) -> sys::Result {
        let (number, flags) = (self.new_process_number(), request.real_flags());
        let process = Process {
            count: 0,
            next_thread: 1,
            live_threads: 1,
            borrows_memory: true,
            ..(*self.process).clone()
        };
        // SAFETY: it is used only during turns.
        let (process, id) =
            (unsafe { Shared::new(process) }, event::Task { process: number, thread: 0 });
        let birth = self.prepare_birth(request, process.clone(), id)?;
        // SAFETY: the child does not exist yet.
        let mailbox = unsafe {
            self.log_birth(&(*birth).task, 0);
            (*birth).task.mailbox
        };
        TURN.request(mailbox);
        self.end_turn();
        // SAFETY: as for a thread. The call returns when the child has left our memory.
        let made = unsafe { clone_onto(flags, mailbox.stack_top(), pidfd, 0, birth) };
        TURN.withdraw(mailbox);
        let was_cut_short = made > 0 && TURN.is_held_by(mailbox);
        if TURN.is_held_by(mailbox) {
            TURN.pass(0);
        }
        TURN.take_urgently(self.mailbox);
        if was_cut_short && self.recorder.current.0 == id {
            self.recorder.note(
                Topic::Lost,
                alloc::format!("process {number} was killed while it ran in its parent's memory"),
            );
        }
        self.begin_turn();
        self.recorder.log_death(id);
        mailbox.occupied.store(0, Release);
        // SAFETY: the child has gone, and we are current again.
        unsafe { process.free() };
        sys::split(made)
    }
}
