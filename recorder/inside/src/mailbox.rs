//! The part of a thread that its signal handler and other threads reach at any time, and the
//! system call that gives way to a signal.

use alloc::vec::Vec;
use core::arch::global_asm;
use core::cell::UnsafeCell;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use pinball_engine::fault::{SYNCHRONOUS, SignalInfo, UserContext};
use pinball_engine::handlers;
use pinball_engine::layout::PAGE;
use pinball_engine::sys::{self, Errno, Sysno};
use pinball_link::Control;
use pinball_link::places::{BLOCK, SIGNAL_STACK};

use crate::calls::Outcome;
use crate::visit::recall;

/// A bit of [`Mailbox::full`] that has no slot: the visit is to end.
const RECALLED: u32 = 1 << 31;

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

/// It tops a block, so the handler finds it by its own stack pointer.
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
    /// The id of a thread that must be told when a visit ends, or 0.
    pub tid: AtomicU32,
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
    /// # Safety
    /// That block of those from `first` on must be mapped, and stay so.
    pub unsafe fn of_block(first: u64, index: usize) -> &'static Self {
        // SAFETY: the caller's promise, and zeros are an empty mailbox.
        unsafe { &*((first + (index as u64 + 1) * BLOCK - PAGE) as *const Self) }
    }

    pub fn has_guest_signal(&self) -> bool {
        self.full.load(Relaxed) & !RECALLED != 0
    }

    pub fn is_recalled(&self) -> bool {
        self.full.load(Relaxed) & RECALLED != 0
    }

    /// From now on the thread starts no call, and runs no guest code after its next tick.
    pub fn recall(&self) {
        self.full.fetch_or(RECALLED, Release);
    }

    /// Puts a recall off, and returns whether there was one.
    pub fn take_recall(&self) -> bool {
        self.full.fetch_and(!RECALLED, Release) & RECALLED != 0
    }

    /// Recalls another thread, which may be blocked.
    pub fn summon(&self) {
        if let tid @ 1.. = self.tid.load(Relaxed) {
            self.recall();
            recall::send(tid);
        }
    }

    #[inline]
    pub fn has_signal(&self) -> bool {
        self.full.load(Relaxed) != 0
    }

    pub fn take_signal(&self) -> Option<SignalInfo> {
        let slot = (self.full.load(Acquire) & !RECALLED).checked_ilog2()?;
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
        self.set_exact_mask(mask & !ALWAYS_OPEN)
    }

    /// For a thread that is about to end, and so must not be the one that hears of a recall.
    pub fn shut(&self) -> bool {
        self.set_exact_mask(!ALWAYS_OPEN | bit(recall::SIGNAL))
    }

    /// As [`Self::set_mask`], with no signal left open for us.
    pub fn set_exact_mask(&self, mask: u64) -> bool {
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
    // SAFETY: these are the kernel's arguments.
    unsafe {
        if handlers::intercept_fault(info, interrupted) {
            return;
        }
        handlers::preempt(interrupted);
    }
    let slot = SYNCHRONOUS.iter().position(|&each| each == signal);
    if slot.is_some() && info.code > 0 && interrupted.rip != pinball_call_done as *const () as u64 {
        panic!("signal {signal} at {:#x}, for the address {:#x}", interrupted.rip, info.fields[0]);
    }
    let slot = slot.unwrap_or(SYNCHRONOUS.len());
    // SAFETY: we run on the signal stack of a block, which has a mailbox on top. An empty slot is
    // the handler's to write.
    let mailbox = unsafe { &*(((sys::input(info) | (BLOCK - 1)) + 1 - PAGE) as *const Mailbox) };
    let is_recall = recall::is_recall(info);
    if is_recall {
        mailbox.recall();
    } else if mailbox.full.load(Acquire) & 1 << slot == 0 {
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
    if is_recall {
        interrupted.mask |= bit(signal);
        // SAFETY: this is the kernel's frame, and the mask has just been made so.
        unsafe { recall::return_plainly(interrupted) }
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
    first: u64,
    unused: Range<u64>,
    /// Those of threads that have gone.
    retired: Vec<&'static Mailbox>,
}

impl Stacks {
    /// # Safety
    /// `room` must stay ours, and start at a multiple of the size of a block. Its first `count`
    /// blocks must be mapped, for threads that exist, and the rest be free.
    pub unsafe fn with_blocks(room: Range<u64>, count: usize) -> Self {
        let unused = room.start + count as u64 * BLOCK..room.end;
        let stacks = Self { first: room.start, unused, retired: Vec::new() };
        stacks.all().for_each(|mailbox| mailbox.occupied.store(1, Relaxed));
        stacks
    }

    fn all(&self) -> impl Iterator<Item = &'static Mailbox> + use<> {
        let (first, count) = (self.first, (self.unused.start - self.first) / BLOCK);
        // SAFETY: a block that has been handed out is never unmapped.
        (0..count as usize).map(move |index| unsafe { Mailbox::of_block(first, index) })
    }

    /// The mailboxes of the threads that have not left their blocks.
    pub fn occupied(&self) -> impl Iterator<Item = &'static Mailbox> + use<> {
        self.all().filter(|mailbox| mailbox.occupied.load(Acquire) != 0)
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
