//! The part of a thread that its signal handler and other threads may reach at any time, and the
//! system call that gives way to a signal.
//!
//! A mailbox is all atomics, so it needs no turn. It is never freed.

use core::arch::{asm, global_asm};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use linux_raw_sys::general::{FUTEX_WAIT, SIG_SETMASK};
use pinball_engine::fault::{SYNCHRONOUS, SignalInfo, UserContext};
use pinball_engine::sys::{self, Errno, Sysno};

use pinball_guest::Registers;

use super::outcome::Outcome;
use super::signals::{ALWAYS_OPEN, bit};
use super::{detach_signal, futex};

/// The bit of [`Mailbox::full`] that asks the thread to detach. It has no slot.
const DETACH: u32 = 1 << 31;
/// The same for the [doorbell](super::doorbell).
const DOORBELL: u32 = 1 << 30;
const SIGNALS: u32 = DOORBELL - 1;

/// Zeros are an empty mailbox.
#[derive(Default)]
#[repr(C)]
pub struct Mailbox {
    /// A bit for each slot that is full.
    full: AtomicU32,
    /// One slot for each synchronous signal that someone sends, and one for all other signals,
    /// which stay blocked while it is full.
    slots: [[AtomicU64; 16]; SYNCHRONOUS.len() + 1],
    /// A futex that says that it is this thread's turn.
    pub(super) granted: AtomicU32,
    /// The next thread in the run queue.
    pub(super) next: AtomicPtr<Mailbox>,
    /// A futex that the kernel clears when the thread no longer uses its stack.
    pub occupied: AtomicU32,
    /// The thread's id, for as long as it must be told to detach; otherwise 0.
    pub tid: AtomicU32,
    /// It has let go of the turn to wait for the guest's sake. Any other sleep of its is ours.
    pub is_blocked: AtomicBool,
    /// The head of the robust list that the kernel knows: first node, offset and pending node.
    pub robust: [AtomicU64; 3],
    /// Where the thread keeps its general and `xmm` registers while it is not the current one.
    pub saved: AtomicPtr<(Registers, [u8; 256])>,
}

// No system call returns these: they are the kernel's own codes for a restart.
const NOT_STARTED: i64 = -513;
const RESTARTED: i64 = -512;

// Makes the call in `rax` unless the word at `r11` shows a waiting signal, and goes on at `r12`. A
// signal that arrives between the two is dealt with by `cancel_call`. It is no function, since the
// kernel spoils the prediction of returns.
global_asm!(
    ".globl pinball_call, pinball_call_instruction, pinball_call_done",
    ".hidden pinball_call, pinball_call_instruction, pinball_call_done",
    "pinball_call:",
    "    cmp dword ptr [r11], 0",
    "    jne 2f",
    "    xor ecx, ecx",
    "pinball_call_instruction:",
    "    syscall",
    "pinball_call_done:",
    "    jmp r12",
    "2:  mov rax, {not_started}",
    "    jmp r12",
    not_started = const NOT_STARTED,
);

unsafe extern "C" {
    fn pinball_call();
    fn pinball_call_instruction();
    fn pinball_call_done();
}

impl Mailbox {
    /// Sets [`Self::is_blocked`] for the time of `work`.
    #[inline]
    pub fn blocked_in<T>(&self, work: impl FnOnce() -> T) -> T {
        self.is_blocked.store(true, Relaxed);
        let result = work();
        self.is_blocked.store(false, Relaxed);
        result
    }

    /// Whether a signal, a request to detach or the doorbell is waiting.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.full.load(Relaxed) != 0
    }

    pub fn has_signal(&self) -> bool {
        self.full.load(Relaxed) & SIGNALS != 0
    }

    /// The number of the waiting signal that no instruction can raise, if there is one.
    pub fn ordinary_signal(&self) -> Option<u32> {
        let slot = SYNCHRONOUS.len();
        (self.full.load(Acquire) & 1 << slot != 0).then(|| self.slots[slot][0].load(Relaxed) as u32)
    }

    pub fn note_doorbell(&self) {
        self.full.fetch_or(DOORBELL, Release);
    }

    /// Returns whether the doorbell has rung since the last call.
    #[inline]
    pub fn take_doorbell(&self) -> bool {
        self.full.load(Relaxed) & DOORBELL != 0
            && self.full.fetch_and(!DOORBELL, Acquire) & DOORBELL != 0
    }

    /// Sleeps until the doorbell rings or a signal comes. Returns false if the time ran out.
    pub fn await_doorbell(&self, milliseconds: u64) -> bool {
        let without = self.full.load(Relaxed) & !DOORBELL;
        futex::wait(&self.full, without, Some(milliseconds)) != Err(Errno::ETIMEDOUT)
    }

    /// As [`futex::wait`], but it does not sleep if mail is waiting.
    pub fn wait_unless_mail(&self, word: &AtomicU32, value: u32, milliseconds: u64) -> Outcome {
        let timeout = [milliseconds / 1000, milliseconds % 1000 * 1_000_000];
        let arguments =
            [sys::input(word), FUTEX_WAIT.into(), value.into(), sys::input(&timeout), 0, 0];
        // SAFETY: the kernel only reads.
        unsafe { self.call(Sysno::futex, &arguments) }
    }

    /// Keeps a signal, unless its slot is full: the kernel merges such signals too.
    pub(super) fn put_signal(&self, info: &SignalInfo) {
        let slot = SYNCHRONOUS.iter().position(|&each| each == info.signal);
        let slot = slot.unwrap_or(SYNCHRONOUS.len());
        if self.full.load(Acquire) & 1 << slot == 0 {
            let words: [u64; 16] = zerocopy::transmute!(*info);
            self.slots[slot].iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
            self.full.fetch_or(1 << slot, Release);
        }
    }

    pub fn take_signal(&self) -> Option<SignalInfo> {
        let slot = (self.full.load(Acquire) & SIGNALS).checked_ilog2()?;
        let words = self.slots[slot as usize].each_ref().map(|word| word.load(Relaxed));
        self.full.fetch_and(!(1 << slot), Release);
        Some(zerocopy::transmute!(words))
    }

    pub fn must_detach(&self) -> bool {
        self.full.load(Relaxed) & DETACH != 0
    }

    /// From now on the thread starts no call, and runs no guest code after its next tick.
    pub fn request_detach(&self) {
        self.full.fetch_or(DETACH, Release);
    }

    /// The same for another thread, which may be blocked in a call.
    pub fn interrupt_to_detach(&self) {
        if let tid @ 1.. = self.tid.load(Relaxed) {
            self.request_detach();
            detach_signal::send(tid);
        }
    }

    /// Withdraws a request to detach, and returns whether there was one.
    pub fn take_detach_request(&self) -> bool {
        self.full.fetch_and(!DETACH, Release) & DETACH != 0
    }

    /// Makes a system call unless mail is waiting. A signal that arrives at the last moment still
    /// keeps the call from blocking.
    ///
    /// # Safety
    /// As for [`sys::raw`].
    #[inline(always)]
    pub unsafe fn call(&self, number: Sysno, &[a, b, c, d, e, f]: &[u64; 6]) -> Outcome {
        let result: i64;
        // SAFETY: the caller's promise. The routine comes back to the label.
        unsafe {
            asm!(
                "lea r12, [rip + 2f]",
                "jmp pinball_call",
                "2:",
                inout("rax") number as i64 => result,
                in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
                inout("r11") self.full.as_ptr() => _, out("rcx") _, out("r12") _,
                options(nostack),
            );
        }
        match result {
            NOT_STARTED => Outcome::NotStarted,
            RESTARTED => Outcome::Restarted,
            result => Outcome::Returned(result),
        }
    }

    /// Sets the real mask that serves a guest's, and returns true. If mail is waiting, signals are
    /// blocked and must stay so, and it returns false.
    pub fn set_mask(&self, mask: u64) -> bool {
        self.set_exact_mask(mask & !ALWAYS_OPEN)
    }

    /// The same for a thread that is about to exit or execute a program, and so must get no signal.
    pub fn close(&self) -> bool {
        self.set_exact_mask(!ALWAYS_OPEN | bit(detach_signal::SIGNAL))
    }

    /// As [`Self::set_mask`], with no signal left open for us.
    pub fn set_exact_mask(&self, mask: u64) -> bool {
        let arguments = [SIG_SETMASK.into(), sys::input(&mask), 0, 8, 0, 0];
        // SAFETY: the kernel only reads.
        unsafe { self.call(Sysno::rt_sigprocmask, &arguments) != Outcome::NotStarted }
    }
}

/// Whether the thread has just come back from the kernel in [`Mailbox::call`].
pub(super) fn has_finished_call(interrupted: &UserContext) -> bool {
    interrupted.rip == pinball_call_done as *const () as u64
}

/// Makes a thread return from [`Mailbox::call`] if it has not started the call, or if the kernel is
/// about to start it again.
pub(super) fn cancel_call(interrupted: &mut UserContext) {
    let (instruction, done) =
        (pinball_call_instruction as *const () as u64, pinball_call_done as *const () as u64);
    if (pinball_call as *const () as u64..done).contains(&interrupted.rip) {
        // `syscall` leaves its return address in `rcx`, which was 0 before.
        let has_run =
            interrupted.rip == instruction && interrupted.general[UserContext::RCX] == done;
        interrupted.general[UserContext::RAX] =
            if has_run { RESTARTED } else { NOT_STARTED } as u64;
        interrupted.rip = done;
    }
}
