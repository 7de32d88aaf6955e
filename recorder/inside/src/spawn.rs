//! The birth and the end of threads and processes.

use alloc::boxed::Box;
use core::arch::naked_asm;
use core::sync::atomic::Ordering::{Relaxed, Release};

use linux_raw_sys::general as k;
use pinball_engine::fault::Action;
use pinball_engine::layout::PAGE;
use pinball_engine::registers::{RAX, RSP, Registers};
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_format::event::{self, Ending, Kind, Topic};

use crate::calls::{Call, Outcome, Reply};
use crate::kernel;
use crate::limits::Lifted;
use crate::log::Log;
use crate::mailbox::STAMPS;
use crate::recorder::{Process, Shared};
use crate::schedule::Schedule;
use crate::sharing::Sharing;
use crate::signals::{self, IGNORE};
use crate::task::Task;
use crate::turn::TURN;

/// The kernel would write the guest's memory for these at a moment of its own.
const EMULATED: u64 =
    (k::CLONE_SETTLS | k::CLONE_PARENT_SETTID | k::CLONE_CHILD_SETTID | k::CLONE_CHILD_CLEARTID)
        as u64;

pub const NATIVE_CHILD: &str =
    "a child of the process ran natively, and its output is not replayed";

/// The arguments of any of the four calls.
#[derive(Default)]
struct Request {
    /// With the signal for the parent in the low byte.
    flags: u64,
    stack: u64,
    parent_tid: u64,
    child_tid: u64,
    tls: u64,
    pidfd: u64,
}

impl Request {
    fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    fn read(task: &mut Task, call: &Call) -> sys::Result<Self> {
        let [flags, stack, parent_tid, child_tid, tls, _] = call.arguments;
        let with = |flags: u32| Self { flags: (flags | k::SIGCHLD).into(), ..Self::default() };
        Ok(match call.row.number {
            Sysno::fork => with(0),
            Sysno::vfork => with(k::CLONE_VM | k::CLONE_VFORK),
            Sysno::clone => Self {
                flags: flags & 0xffff_ffff,
                stack,
                parent_tid,
                child_tid,
                tls,
                pidfd: parent_tid,
            },
            _ if stack < k::CLONE_ARGS_SIZE_VER0.into() => return Err(Errno::EINVAL),
            _ if stack > PAGE => return Err(Errno::E2BIG),
            _ => {
                // A newer program's fields may be ignored only if they are not in use.
                let mut newer = alloc::vec![0; (stack as usize).saturating_sub(88)];
                task.recorder.read(flags.wrapping_add(88), &mut newer)?;
                if newer.iter().any(|&byte| byte != 0) {
                    return Err(Errno::E2BIG);
                }
                let fields: [u64; 11] = kernel::filled(|bytes| {
                    task.recorder.read(flags, &mut bytes[..stack.min(88) as usize])
                })?;
                let [
                    flags,
                    pidfd,
                    child_tid,
                    parent_tid,
                    signal,
                    stack,
                    size,
                    tls,
                    _,
                    chosen_ids,
                    _,
                ] = fields;
                if signal > 64 || (stack == 0) != (size == 0) {
                    return Err(Errno::EINVAL);
                } else if chosen_ids != 0
                    || flags & (k::CLONE_INTO_CGROUP | u64::from(k::CSIGNAL)) != 0
                {
                    return task.deny(
                        "clone3 with set_tid, a cgroup or a time namespace",
                        Errno::ENOSYS,
                        "only what clone can do is recorded",
                    );
                }
                Self {
                    flags: flags | signal,
                    stack: stack.wrapping_add(size),
                    parent_tid,
                    child_tid,
                    tls,
                    pidfd,
                }
            }
        })
    }

    fn real_flags(&self) -> u64 {
        self.flags & 0xffff_ffff & !EMULATED
    }

    fn child_registers(&self, mut registers: Registers) -> Registers {
        registers.pass_syscall(registers.rflags);
        registers.general[RAX] = 0;
        if self.stack != 0 {
            registers.general[RSP] = self.stack;
        }
        if self.has(k::CLONE_SETTLS) {
            registers.fs_base = self.tls;
        }
        registers
    }
}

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
    /// The first things that a new task does.
    fn welcome(&mut self, request: &Request) {
        self.settle_in(request);
        self.mailbox.set_mask(self.mask);
    }

    fn settle_in(&mut self, request: &Request) {
        self.clear_tid = if request.has(k::CLONE_CHILD_CLEARTID) { request.child_tid } else { 0 };
        if request.has(k::CLONE_CHILD_SETTID) {
            let _ = self.recorder.put(request.child_tid, &self.tid);
        }
        if request.flags & k::CLONE_CLEAR_SIGHAND != 0 {
            for signal in signals::catchable() {
                if self.process.actions[signal as usize].handler > IGNORE {
                    self.set_action(signal, Action::default());
                }
            }
        }
    }

    fn new_process_number(&self) -> u32 {
        self.recorder.log.control.last_process.fetch_add(1, Relaxed) + 1
    }

    fn prepare_birth(
        &mut self,
        request: Request,
        process: Shared<Process>,
        id: event::Task,
    ) -> sys::Result<*mut Birth> {
        let mailbox = self.recorder.stacks.allocate()?;
        let mut task = Task::new(self.recorder.clone(), process, mailbox, id);
        task.saved = (request.child_registers(*self.registers()), *self.recorder.machine.xmm());
        task.mask = self.mask;
        if !request.has(k::CLONE_THREAD) {
            task.alternate_stack = self.alternate_stack;
        }
        let birth = Box::into_raw(Box::new(Birth { task, request }));
        self.recorder.births.push((mailbox, birth as u64));
        Ok(birth)
    }

    /// Frees what was kept for tasks that have gone.
    fn bury(&mut self) {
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

    fn spawn_thread(&mut self, request: Request, pidfd: &mut u32) -> sys::Result {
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
        recorder.schedule.start_slice_after_birth(recorder.machine.count);
        Ok(tid)
    }

    /// The child lives in our stream until it executes a program or ends. Its id is not known
    /// before it runs, so it is logged as 0.
    fn spawn_borrower(&mut self, request: Request, pidfd: &mut u32) -> sys::Result {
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

    /// In the child, returns 0 with everything logged.
    fn fork(&mut self, request: &Request, pidfd: &mut u32) -> sys::Result {
        if self.recorder.is_visiting() {
            return self.fork_natively(request, pidfd);
        }
        let process = self.new_process_number();
        self.recorder.log(Kind::Fork { process });
        // SAFETY: the child has a copy of all our memory, and it is our turn.
        let made =
            unsafe { sys::call(Sysno::clone, [request.real_flags(), 0, sys::output(pidfd)]) };
        match made {
            Ok(0) => self.become_child(request, process),
            Ok(_) => {}
            Err(_) => self.recorder.log(Kind::Unborn { process }),
        }
        made
    }

    /// A visit does not follow children, so this one leaves at once.
    fn fork_natively(&mut self, request: &Request, pidfd: &mut u32) -> sys::Result {
        self.recorder.note(Topic::Native, NATIVE_CHILD.into());
        // SAFETY: as in `fork`.
        let made =
            unsafe { sys::call(Sysno::clone, [request.real_flags(), 0, sys::output(pidfd)]) };
        if made != Ok(0) {
            return made;
        }
        (self.tid, self.robust_list, self.suspended) = (kernel::thread_id(), 0, None);
        self.held.clear();
        let recorder = &mut *self.recorder;
        recorder.log = Log::new(recorder.log.control, 0);
        recorder.machine.registers = request.child_registers(recorder.machine.registers);
        recorder.settle_after_fork();
        self.settle_in(request);
        self.depart_alone()
    }

    fn become_child(&mut self, request: &Request, number: u32) {
        TURN.reset(self.mailbox);
        STAMPS.store(core::ptr::null_mut(), Relaxed);
        self.mailbox.robust[0].store(0, Relaxed);
        (self.id, self.tid, self.robust_list) =
            (event::Task { process: number, thread: 0 }, kernel::thread_id(), 0);
        self.held.clear();
        let process = &mut *self.process;
        (process.next_thread, process.live_threads, process.borrows_memory) = (1, 1, false);
        let recorder = &mut *self.recorder;
        (recorder.current.0, recorder.tasks, recorder.sharing) = (self.id, 1, Sharing::default());
        recorder.schedule = Schedule::new(recorder.settings.chaos, number);
        recorder.machine.count = 0;
        let lifted = Lifted::new();
        recorder.log.open(number);
        drop(lifted);
        recorder.choose_window(number);
        recorder.log_start(self.id, self.tid, true);
        recorder.machine.registers = request.child_registers(recorder.machine.registers);
        recorder.log_registers();
        recorder.settle_after_fork();
        self.welcome(request);
        self.recorder.log(Kind::Ready);
    }

    /// Logs the end of the process. The caller must then really end it.
    pub fn end_process(&mut self, ending: Ending) {
        self.log_early_end();
        self.recorder.log(Kind::End(ending));
        if !self.process.borrows_memory {
            self.recorder.log.close();
            self.recorder.save_translations(self.process.descriptors.hidden.control);
        }
    }

    /// A process that borrows its memory must leave the turn to those that stay there.
    pub fn leave_memory(&mut self) {
        if self.process.borrows_memory {
            self.end_turn();
        }
    }
}

/// `fork`, `vfork`, `clone` and `clone3`.
pub fn clone(task: &mut Task, call: &Call) -> Reply {
    let (request, mut pidfd) = (Request::read(task, call)?, 0);
    let (is_thread, shares_memory) = (request.has(k::CLONE_THREAD), request.has(k::CLONE_VM));
    if shares_memory && !is_thread && !request.has(k::CLONE_VFORK) {
        return task.deny(
            "clone with CLONE_VM alone",
            Errno::EINVAL,
            "only threads and vfork children can share all memory",
        );
    } else if is_thread && (!shares_memory || task.process.borrows_memory) {
        return Err(Errno::EINVAL);
    } else if !is_thread
        && request.has(k::CLONE_FILES)
        && task.decline("a child with the same descriptors")
        || !task.mailbox.set_mask(!0)
    {
        return Ok(Outcome::NotStarted);
    }
    task.bury();
    let told = [(k::CLONE_PARENT_SETTID, request.parent_tid), (k::CLONE_PIDFD, request.pidfd)]
        .map(|(flag, at)| request.has(flag).then_some(at));
    let made = match (is_thread, shares_memory) {
        (true, _) => task.spawn_thread(request, &mut pidfd),
        (false, true) => task.spawn_borrower(request, &mut pidfd),
        (false, false) => task.fork(&request, &mut pidfd),
    };
    if made == Ok(0) {
        return Ok(Outcome::Logged);
    }
    task.mailbox.set_mask(task.mask);
    let id = made?;
    for (address, value) in told.into_iter().zip([id as u32, pidfd]) {
        address.inspect(|&address| _ = task.recorder.put(address, &value));
    }
    Ok(Outcome::Returned(id as i64))
}

/// `exit` and `exit_group`.
pub fn exit(task: &mut Task, call: &Call) -> Reply {
    let status = call.arguments[0] as u8;
    if !task.mailbox.shut() {
        return Ok(Outcome::NotStarted);
    } else if call.row.number == Sysno::exit_group || task.process.live_threads == 1 {
        task.log_call(call, event::Outcome::Exited);
        task.end_process(Ending::Code(status));
        task.leave_memory();
        sys::exit(status);
    }
    task.abandon_robust_mutexes();
    if task.clear_tid != 0 && task.recorder.put(task.clear_tid, &0u32).is_ok() {
        kernel::wake(task.recorder.for_kernel(task.clear_tid..task.clear_tid + 4));
    }
    task.log_call(call, event::Outcome::Exited);
    task.recorder.log_death(task.id);
    task.process.live_threads -= 1;
    task.mailbox.tid.store(0, Relaxed);
    TURN.pass(task.recorder.schedule.pick());
    loop {
        let _ = kernel::plain(Sysno::exit, [status.into()]);
    }
}

pub fn set_tid_address(task: &mut Task, call: &Call) -> Reply {
    task.clear_tid = call.arguments[0];
    Ok(Outcome::Returned(task.tid.into()))
}
