//! The part of a thread that its signal handler and other threads reach at any time, and the
//! system call that gives way to a signal.

use alloc::vec::Vec;
use core::arch::global_asm;
use core::cell::UnsafeCell;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use pinball_engine::fault::{self, SYNCHRONOUS, SignalInfo, UserContext};
use pinball_engine::layout::PAGE;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::Control;

use crate::calls::Outcome;

/// Each host thread has a block of this size and alignment: a stack for our code, above it one for
/// the handler, and the mailbox on top. The handler finds the mailbox by its own stack pointer.
const BLOCK: u64 = 256 << 10;
const SIGNAL_STACK: u64 = 60 << 10;

pub const fn bit(signal: u32) -> u64 {
    1 << (signal - 1)
}

/// The signals that stay unblocked for real.
pub const ALWAYS_OPEN: u64 = {
    let [a, b, c, d, e] = SYNCHRONOUS;
    bit(a) | bit(b) | bit(c) | bit(d) | bit(e)
};

/// In the first process, the page in which arriving signals are stamped for the supervisor.
pub static STAMPS: AtomicPtr<Control> = AtomicPtr::new(core::ptr::null_mut());

#[repr(C)]
pub struct Mailbox {
    /// A bit for each slot that is full.
    full: AtomicU32,
    /// One slot for each synchronous signal that someone sends, and one for all other signals,
    /// which stay blocked while it is full.
    slots: [UnsafeCell<SignalInfo>; SYNCHRONOUS.len() + 1],
    /// It is this thread's turn. A futex.
    pub granted: AtomicU32,
    /// The next thread that waits for a turn.
    pub next: AtomicPtr<Mailbox>,
    /// The kernel clears it when the thread has left the block.
    pub occupied: AtomicU32,
    /// The robust list that the kernel knows: its first node, the offset, and a pending node.
    pub robust: [AtomicU64; 3],
}

// No system call returns these: they are the kernel's own codes for a restart.
const NOT_STARTED: i64 = -513;
const RESTARTED: i64 = -512;

// The handler moves a thread that is between the test and the end of `syscall` to the way out.
global_asm!(
    ".globl pinball_call, pinball_call_instruction, pinball_call_done",
    ".hidden pinball_call, pinball_call_instruction, pinball_call_done",
    "pinball_call:",
    "    mov rax, {not_started}",
    "    cmp dword ptr [rdx], 0",
    "    jne pinball_call_done",
    "    mov rax, rdi",
    "    mov rdi, [rsi]",
    "    mov rdx, [rsi + 16]",
    "    mov r10, [rsi + 24]",
    "    mov r8, [rsi + 32]",
    "    mov r9, [rsi + 40]",
    "    mov rsi, [rsi + 8]",
    "    xor ecx, ecx",
    "pinball_call_instruction:",
    "    syscall",
    "pinball_call_done:",
    "    ret",
    not_started = const NOT_STARTED,
);

unsafe extern "C" {
    fn pinball_call(number: u64, arguments: &[u64; 6], full: &AtomicU32) -> i64;
    fn pinball_call_instruction();
    fn pinball_call_done();
}

impl Mailbox {
    #[inline]
    pub fn has_signal(&self) -> bool {
        self.full.load(Relaxed) != 0
    }

    pub fn take_signal(&self) -> Option<SignalInfo> {
        let slot = self.full.load(Acquire).checked_ilog2()?;
        // SAFETY: the handler leaves a full slot alone.
        let info = unsafe { *self.slots[slot as usize].get() };
        self.full.fetch_and(!(1 << slot), Release);
        Some(info)
    }

    /// Makes a system call unless a signal is waiting. One that arrives at the last moment still
    /// keeps it from blocking.
    ///
    /// # Safety
    /// As for [`sys::raw`].
    #[inline]
    pub unsafe fn call(&self, number: u64, arguments: &[u64; 6]) -> Outcome {
        // SAFETY: the caller's promise.
        match unsafe { pinball_call(number, arguments, &self.full) } {
            NOT_STARTED => Outcome::NotStarted,
            RESTARTED => Outcome::Restarted,
            result => Outcome::Returned(result),
        }
    }

    /// Sets the real mask, unless a signal is waiting; then all others are blocked and stay so.
    pub fn set_mask(&self, mask: u64) -> bool {
        let mask = mask & !ALWAYS_OPEN;
        let arguments = [linux_raw_sys::general::SIG_SETMASK.into(), sys::input(&mask), 0, 8, 0, 0];
        // SAFETY: the kernel only reads.
        unsafe { self.call(Sysno::rt_sigprocmask as u64, &arguments) != Outcome::NotStarted }
    }

    /// The top of the stack for our code.
    pub fn stack_top(&self) -> u64 {
        sys::input(self) - SIGNAL_STACK
    }

    /// Makes this the calling thread's mailbox.
    pub fn adopt(&self) {
        let stack = [self.stack_top(), 0, SIGNAL_STACK];
        let _ = crate::kernel::plain(Sysno::sigaltstack, [sys::input(&stack)]);
    }
}

/// The handler of every signal that we catch.
pub extern "C" fn on_signal(signal: u32, info: &SignalInfo, interrupted: &mut UserContext) {
    if fault::intercept(info, interrupted) {
        return;
    }
    let slot = SYNCHRONOUS.iter().position(|&each| each == signal);
    if slot.is_some() && info.code > 0 && interrupted.rip != pinball_call_done as *const () as u64 {
        panic!("signal {signal} at {:#x}, for the address {:#x}", interrupted.rip, info.fields[0]);
    }
    let slot = slot.unwrap_or(SYNCHRONOUS.len());
    // SAFETY: we run on the signal stack of a block, which has a mailbox on top. An empty slot is
    // the handler's to write.
    let mailbox = unsafe { &*(((sys::input(info) | (BLOCK - 1)) + 1 - PAGE) as *const Mailbox) };
    if mailbox.full.load(Acquire) & 1 << slot == 0 {
        // SAFETY: as above.
        unsafe { *mailbox.slots[slot].get() = *info };
        mailbox.full.fetch_or(1 << slot, Release);
    }
    interrupted.mask |= !ALWAYS_OPEN;
    stamp(signal);

    let (instruction, done) =
        (pinball_call_instruction as *const () as u64, pinball_call_done as *const () as u64);
    if (pinball_call as *const () as u64..done).contains(&interrupted.rip) {
        let has_run =
            interrupted.rip == instruction && interrupted.general[UserContext::RCX] == done;
        interrupted.general[UserContext::RAX] =
            if has_run { RESTARTED } else { NOT_STARTED } as u64;
        interrupted.rip = done;
    }
}

/// Lets the supervisor know that it need not pass this signal on.
pub fn stamp(signal: u32) {
    // SAFETY: the control page stays mapped, and `rdtsc` has no effect.
    unsafe {
        if let Some(slot) =
            STAMPS.load(Relaxed).as_ref().and_then(|it| it.signalled_at.get(signal as usize))
        {
            slot.store(core::arch::x86_64::_rdtsc(), Relaxed);
        }
    }
}

/// Hands out the blocks.
pub struct Stacks {
    unused: Range<u64>,
    /// Those of threads that have gone.
    retired: Vec<&'static Mailbox>,
}

impl Stacks {
    /// # Safety
    /// `room` must be free and stay ours, and start at a multiple of the size of a block.
    pub unsafe fn new(room: Range<u64>) -> Self {
        Self { unused: room, retired: Vec::new() }
    }

    pub fn allocate(&mut self) -> sys::Result<&'static Mailbox> {
        let place = match self.retired.pop() {
            Some(mailbox) => sys::input(mailbox),
            None if self.unused.is_empty() => return Err(Errno::EAGAIN),
            None => {
                let block = self.unused.start..self.unused.start + BLOCK;
                // SAFETY: the promise made to `new`.
                unsafe { sys::map_over(&block, sys::READ_WRITE, sys::FRESH, None) }?;
                self.unused.start = block.end;
                block.end - PAGE
            }
        };
        // SAFETY: no thread uses the block, and zeros are an empty mailbox.
        let mailbox = unsafe {
            (place as *mut Mailbox).write_bytes(0, 1);
            &*(place as *const Mailbox)
        };
        mailbox.occupied.store(1, Relaxed);
        Ok(mailbox)
    }

    pub fn retire(&mut self, mailbox: &'static Mailbox) {
        self.retired.push(mailbox);
    }
}
