//! The signal that asks an attached process to detach.
//!
//! The kernel sends it when the supervisor's end of the detach pipe closes, so it comes even if the
//! supervisor is killed.

use core::arch::naked_asm;
use core::mem::offset_of;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::{SignalInfo, UserContext};
use pinball_engine::sys::Sysno;
use pinball_link::ATTACHABLE_COMPONENTS;

use super::files::{self, Fcntl, fcntl};
use super::ids::Id;
use super::signals;

/// The guest cannot block this signal for real, and our own code never raises it. It is also the
/// [doorbell](super::doorbell).
pub const SIGNAL: u32 = k::SIGFPE;

static IS_EXPECTED: AtomicBool = AtomicBool::new(false);

/// Must come before the handlers are installed.
pub fn expect() {
    IS_EXPECTED.store(true, Relaxed);
}

pub fn is_expected() -> bool {
    IS_EXPECTED.load(Relaxed)
}

pub fn matches(info: &SignalInfo) -> bool {
    info.signal == SIGNAL && info.code == k::SI_SIGIO && is_expected()
}

/// Asks the kernel for the signal. Returns whether the supervisor is still there.
pub fn arm(pipe: i32) -> bool {
    let armed = fcntl(pipe, Fcntl::SetOwn, Id::Process.get())
        .and_then(|_| fcntl(pipe, Fcntl::SetSig, SIGNAL))
        .and_then(|_| fcntl(pipe, Fcntl::SetFl, k::FASYNC));
    armed.is_ok() && !files::is_ready(pipe, k::POLLIN)
}

/// Closing the pipe would not be enough while a child still has a copy of it.
pub fn disarm(pipe: i32) {
    let _ = fcntl(pipe, Fcntl::SetFl, 0);
}

/// Interrupts another thread's call.
pub fn send(tid: u32) {
    signals::queue(tid, &signals::bare_info(SIGNAL, k::SI_SIGIO));
}

/// Does what `rt_sigreturn` does, except that the kernel keeps the deadline of a call that it may
/// still be asked to restart. The general registers are in the order of `GENERAL_ORDER`.
///
/// # Safety
/// `interrupted` must be the kernel's frame for the handler that is running, with all signals blocked
/// but those that our own code raises.
#[unsafe(naked)]
pub unsafe extern "C" fn return_without_sigreturn(interrupted: &UserContext) -> ! {
    naked_asm!(
        "mov rbx, rdi",
        "mov rcx, [rbx + {vectors}]",
        "mov eax, {components}",
        "xor edx, edx",
        "xrstor64 [rcx]",
        "mov eax, {set_mask}",
        "mov edi, {how}",
        "lea rsi, [rbx + {mask}]",
        "mov r10d, 8",
        "syscall",
        "mov eax, ss",
        "push rax",
        "push qword ptr [rbx + {general} + 120]",
        "push qword ptr [rbx + {rflags}]",
        "mov eax, cs",
        "push rax",
        "push qword ptr [rbx + {rip}]",
        "mov ecx, 15",
        "2: push qword ptr [rbx + 8 * rcx + {general} - 8]",
        "loop 2b",
        "pop r8; pop r9; pop r10; pop r11; pop r12; pop r13; pop r14; pop r15",
        "pop rdi; pop rsi; pop rbp; pop rbx; pop rdx; pop rax; pop rcx",
        "iretq",
        vectors = const offset_of!(UserContext, vectors),
        mask = const offset_of!(UserContext, mask),
        general = const offset_of!(UserContext, general),
        rflags = const offset_of!(UserContext, rflags),
        rip = const offset_of!(UserContext, rip),
        components = const ATTACHABLE_COMPONENTS,
        set_mask = const Sysno::rt_sigprocmask as u32,
        how = const k::SIG_SETMASK,
    )
}
