//! One thread under `ptrace`.

use std::arch::x86_64::__cpuid_count;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use libc::user_regs_struct as Registers;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::socket::{SockType, getsockopt, sockopt};
use nix::unistd::Pid;
use pinball_engine::sys;
use pinball_engine::vector::{LEGACY_SIZE, part};
use pinball_guest::GuestAddr;
use pinball_link::transfer::Continuation;
use pinball_link::{ATTACHABLE_COMPONENTS, Restart, Rseq, Thread};

use super::obstacle::Obstacle;
use super::stubs::Vdso;

/// The kernel's own results for a call that it will start again: after a handler if that has
/// `SA_RESTART`, in any case, if no handler runs, and the last with its own deadline.
const RESTART_IF_ASKED: i64 = -512;
const RESTART_ALWAYS: i64 = -513;
const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_FROM_BLOCK: i64 = -516;
const NO_CALL: u64 = u64::MAX;
const CODE_SEGMENT: u64 = 0x33;
const NT_X86_XSTATE: usize = 0x202;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(PartialEq, Eq)]
enum Halt {
    /// We asked for it.
    Interrupted,
    /// The whole process is stopped by a signal.
    Stopped,
    /// At the start or the end of a system call.
    Call,
    Signal(i32),
}

pub struct Tracee {
    pub tid: Pid,
    /// As it was found.
    pub registers: Registers,
    pub is_in_stopped_process: bool,
}

impl Tracee {
    /// The thread runs on until [`Self::await_stop`].
    pub fn seize(tid: Pid) -> Result<Self, Obstacle> {
        ptrace::seize(tid, Options::PTRACE_O_TRACESYSGOOD)?;
        ptrace::interrupt(tid)?;
        // SAFETY: the structure is all integers.
        Ok(Self { tid, registers: unsafe { std::mem::zeroed() }, is_in_stopped_process: false })
    }

    /// For what nix lacks.
    ///
    /// # Safety
    /// The kernel must write no more than `data` points to.
    unsafe fn request(&self, request: u32, address: usize, data: usize) -> nix::Result<()> {
        // SAFETY: the caller's promise.
        Errno::result(unsafe { libc::ptrace(request, self.tid.as_raw(), address, data) }).map(drop)
    }

    fn resume(&self, request: u32, signal: i32) -> nix::Result<()> {
        // SAFETY: nothing is written. nix's own calls cannot pass a real-time signal on.
        unsafe { self.request(request, 0, signal as usize) }
    }

    /// It does not block, since a dead main thread is reported only after all others.
    fn wait(&self) -> Result<Halt, Obstacle> {
        let (start, mut status, flags) = (Instant::now(), 0, libc::WNOHANG | libc::__WALL);
        // SAFETY: the kernel writes one integer.
        while Errno::result(unsafe { libc::waitpid(self.tid.as_raw(), &raw mut status, flags) })
            .map_err(|_| Obstacle::Gone)?
            == 0
        {
            if start.elapsed() > PATIENCE {
                return Err(Obstacle::Unstoppable(self.tid.as_raw()));
            }
            thread::sleep(start.elapsed().min(Duration::from_millis(40)) / 8);
        }
        Ok(match (libc::WSTOPSIG(status), status >> 16) {
            _ if !libc::WIFSTOPPED(status) => return Err(Obstacle::Gone),
            (libc::SIGTRAP, libc::PTRACE_EVENT_STOP) => Halt::Interrupted,
            (_, libc::PTRACE_EVENT_STOP) => Halt::Stopped,
            (signal, _) if signal == libc::SIGTRAP | 0x80 => Halt::Call,
            (signal, _) => Halt::Signal(signal),
        })
    }

    /// Returns whether the whole process is stopped.
    fn await_interruption(&self) -> Result<bool, Obstacle> {
        loop {
            match self.wait()? {
                // Any stop uses the request up.
                Halt::Signal(signal) => {
                    ptrace::interrupt(self.tid)?;
                    self.resume(libc::PTRACE_CONT, signal)?;
                }
                halt => return Ok(halt == Halt::Stopped),
            }
        }
    }

    /// Some calls fail with `EINTR` when their thread is stopped. They are made to start again.
    pub fn await_stop(&mut self) -> Result<(), Obstacle> {
        self.is_in_stopped_process = self.await_interruption()?;
        self.registers = ptrace::getregs(self.tid)?;
        let Registers { cs, rax, orig_rax, .. } = self.registers;
        if cs != CODE_SEGMENT {
            return Err(Obstacle::Is32Bit);
        } else if rax as i64 == -i64::from(libc::EINTR)
            && ![NO_CALL, libc::SYS_close as u64].contains(&orig_rax)
            && !self.is_in_stopped_process
        {
            self.registers.rax = RESTART_UNLESS_HANDLED as u64;
            ptrace::setregs(self.tid, self.registers)?;
        }
        Ok(())
    }

    /// A single step would raise `SIGTRAP`, which resets the handler of a thread that blocks it.
    pub fn run_briefly(&mut self) -> Result<(), Obstacle> {
        self.resume(libc::PTRACE_CONT, 0)?;
        thread::sleep(Duration::from_micros(20));
        ptrace::interrupt(self.tid)?;
        self.await_stop()
    }

    pub fn set_mask(&self, mask: u64) -> nix::Result<()> {
        // SAFETY: nothing is written.
        unsafe { self.request(libc::PTRACE_SETSIGMASK, 8, sys::input(&mask) as usize) }
    }

    fn rseq(&self) -> Result<Option<Rseq>, Obstacle> {
        let mut found = [0u64; 3];
        let place = sys::output(&mut found) as usize;
        // SAFETY: the kernel writes at most that size.
        unsafe { self.request(libc::PTRACE_GET_RSEQ_CONFIGURATION, size_of_val(&found), place) }
            .map_err(|_| Obstacle::Lacks("Linux 5.13 or later"))?;
        let [area, rest, _] = found;
        Ok((area != 0).then_some(Rseq { area, size: rest as u32, signature: (rest >> 32) as u32 }))
    }

    fn xmm(&self) -> Result<[u128; 16], Obstacle> {
        let mut image = vec![0u8; __cpuid_count(0xd, 0).ecx.next_multiple_of(8) as usize];
        let mut vector = [sys::output(&mut *image), image.len() as u64];
        // SAFETY: the kernel writes inside `image`, and its length to `vector`.
        unsafe {
            self.request(libc::PTRACE_GETREGSET, NT_X86_XSTATE, sys::output(&mut vector) as usize)
        }
        .map_err(|_| Obstacle::Lacks("the xsave instruction"))?;
        let held = u64::from_le_bytes(image[LEGACY_SIZE..].as_chunks().0[0]);
        let what = match (held & !ATTACHABLE_COMPONENTS).trailing_zeros() {
            64 => {
                return Ok(std::array::from_fn(|at| {
                    u128::from_le_bytes(image[part::XMM].as_chunks().0[at])
                }));
            }
            17 | 18 => "AMX".into(),
            19 => "APX".into(),
            bit => format!("the CPU's state component {bit}"),
        };
        Err(Obstacle::Uses(what))
    }

    /// The thread's state. A restartable sequence that it was in is aborted, as the kernel would.
    pub fn describe(&mut self, memory: &File) -> Result<Thread, Obstacle> {
        let (rseq, xmm, mut mask) = (self.rseq()?, self.xmm()?, 0u64);
        // SAFETY: the kernel writes one word.
        unsafe { self.request(libc::PTRACE_GETSIGMASK, 8, sys::output(&mut mask) as usize) }?;
        let read = |address| read_word(memory, GuestAddr(address));
        let rip = self.registers.rip;
        self.registers.rip = rseq.map_or(rip, |rseq| rseq.after_preemption(rip, read));
        let (before, interrupted) = before_call(self.registers);
        let registers = guest_registers(&before).to_words();
        Ok(Thread { tid: self.tid.as_raw() as u32, registers, xmm, mask, rseq, interrupted })
    }

    /// If the stop has cut a blocking transfer short, has the thread do the rest when it goes on.
    pub fn continue_transfer(
        &mut self,
        process: Pid,
        vdso: &Vdso,
        memory: &File,
    ) -> Result<(), Obstacle> {
        let is_stream = |fd| {
            let kind = copy_descriptor(process, fd)
                .and_then(|socket| getsockopt(&socket, sockopt::SockType));
            kind == Ok(SockType::Stream)
        };
        let (after, number) = (guest_registers(&self.registers), self.registers.orig_rax);
        let rest = Continuation::of(
            number,
            &after,
            vdso.stubs.transfer,
            |at| read_word(memory, at),
            is_stream,
        );
        // A stop by a signal has cut it short already, as it does without us.
        let Some(rest) = rest.filter(|_| !self.is_in_stopped_process) else { return Ok(()) };
        vdso.add_stubs(memory)?;
        memory.write_all_at(&rest.stack, rest.registers.sp().0)?;
        let ([rdi, rsi, rdx, r10, ..], rsp) =
            (rest.registers.syscall_arguments(), rest.registers.sp().0);
        let (rip, rax, orig_rax) = (rest.registers.rip, number, NO_CALL);
        self.registers =
            Registers { rip, rsp, rax, orig_rax, rdi, rsi, rdx, r10, ..self.registers };
        Ok(ptrace::setregs(self.tid, self.registers)?)
    }

    /// Has it make a call at the `syscall` instruction at `rip`. Its signals must be blocked, and
    /// [`Self::settle`] must follow.
    pub fn call(&self, rip: u64, number: i64, arguments: [u64; 6]) -> Result<i64, Obstacle> {
        let ([rdi, rsi, rdx, r10, r8, r9], rax) = (arguments, number as u64);
        let registers =
            Registers { rip, rax, rdi, rsi, rdx, r10, r8, r9, ..self.plain_registers() };
        ptrace::setregs(self.tid, registers)?;
        let (mut signal, mut call_stops) = (0, 0);
        while call_stops < 2 {
            self.resume(libc::PTRACE_SYSCALL, std::mem::take(&mut signal))?;
            match self.wait()? {
                Halt::Call => call_stops += 1,
                Halt::Signal(unblockable) => signal = unblockable,
                Halt::Interrupted | Halt::Stopped => {}
            }
        }
        Ok(ptrace::getregs(self.tid)?.rax as i64)
    }

    /// Brings it back to the kind of stop that it was found in, where the kernel restarts calls.
    pub fn settle(&self) -> Result<(), Obstacle> {
        ptrace::setregs(self.tid, self.plain_registers())?;
        ptrace::interrupt(self.tid)?;
        self.resume(libc::PTRACE_CONT, 0)?;
        self.await_interruption()?;
        Ok(ptrace::setregs(self.tid, self.registers)?)
    }

    fn plain_registers(&self) -> Registers {
        Registers { orig_rax: NO_CALL, eflags: guest_flags(0), ..self.registers }
    }

    /// Makes it call a function when it goes on.
    pub fn send_to(&self, rip: u64, stack_top: u64, [rdi, rsi, rdx]: [u64; 3]) -> nix::Result<()> {
        let rsp = stack_top - 8;
        ptrace::setregs(self.tid, Registers { rip, rsp, rdi, rsi, rdx, ..self.plain_registers() })
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // One that is not stopped is let go when we exit.
        let _ = ptrace::detach(self.tid, None);
    }
}

/// Our own descriptor for one of another process's.
pub fn copy_descriptor(process: Pid, fd: i32) -> nix::Result<OwnedFd> {
    // SAFETY: neither call writes to memory, and each returns a new descriptor.
    unsafe {
        let own = |result| Errno::result(result).map(|fd| OwnedFd::from_raw_fd(fd as i32));
        let process = own(libc::syscall(libc::SYS_pidfd_open, process.as_raw(), 0))?;
        own(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0))
    }
}

fn read_word(memory: &File, address: GuestAddr) -> Option<u64> {
    let mut word = [0; 8];
    memory.read_exact_at(&mut word, address.0).ok().map(|()| u64::from_le_bytes(word))
}

#[rustfmt::skip]
fn guest_registers(it: &Registers) -> pinball_guest::Registers {
    pinball_guest::Registers::from_words([
        it.rax, it.rcx, it.rdx, it.rbx, it.rsp, it.rbp, it.rsi, it.rdi,
        it.r8, it.r9, it.r10, it.r11, it.r12, it.r13, it.r14, it.r15,
        it.rip, guest_flags(it.eflags), it.fs_base, it.gs_base,
    ])
}

fn guest_flags(real: u64) -> u64 {
    use pinball_guest::registers::flags::{ALWAYS, WRITABLE};
    real & WRITABLE | ALWAYS
}

/// Takes a thread back to the start of the call that it was blocked in.
fn before_call(registers: Registers) -> (Registers, Option<Restart>) {
    let Registers { orig_rax, rax, rsi, rdx, rip, .. } = registers;
    let counts_down = match orig_rax as i64 {
        libc::SYS_futex => rsi as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT,
        libc::SYS_poll => rdx as i32 >= 0,
        _ => true,
    };
    let (rax, restart) = match rax as i64 {
        _ if orig_rax == NO_CALL => return (registers, None),
        RESTART_IF_ASKED => (orig_rax, Some(Restart::IfAsked)),
        RESTART_ALWAYS => (orig_rax, None),
        RESTART_FROM_BLOCK if counts_down => {
            (libc::SYS_restart_syscall as u64, Some(Restart::Never))
        }
        RESTART_UNLESS_HANDLED | RESTART_FROM_BLOCK => (orig_rax, Some(Restart::Never)),
        _ => return (registers, None),
    };
    (Registers { rax, rip: rip - 2, ..registers }, restart)
}
