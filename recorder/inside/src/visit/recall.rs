//! The signal that ends a visit. The kernel sends it when the supervisor's end of a pipe, the
//! lifeline, is closed, so it comes even if the supervisor is killed.

use core::arch::naked_asm;
use core::mem::offset_of;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general as k;
use pinball_engine::fault::{SignalInfo, UserContext};
use pinball_engine::sys::{self, Sysno};
use pinball_link::VISITED_COMPONENTS;

use crate::{kernel, signals};

/// One that the guest cannot block, and that our own code never raises.
pub const SIGNAL: u32 = k::SIGFPE;

static IS_EXPECTED: AtomicBool = AtomicBool::new(false);

pub fn expect() {
    IS_EXPECTED.store(true, Relaxed);
}

pub fn is_expected() -> bool {
    IS_EXPECTED.load(Relaxed)
}

pub fn is_recall(info: &SignalInfo) -> bool {
    info.signal == SIGNAL && info.code == k::SI_SIGIO && is_expected()
}

fn control(fd: i32, command: u32, value: u32) -> sys::Result {
    kernel::plain(Sysno::fcntl, [fd as u64, command.into(), value.into()])
}

/// Asks for the signal. Returns whether the supervisor is still there.
pub fn arm(lifeline: i32) -> bool {
    let armed = control(lifeline, k::F_SETOWN, kernel::process_id())
        .and_then(|_| control(lifeline, k::F_SETSIG, SIGNAL))
        .and_then(|_| control(lifeline, k::F_SETFL, k::FASYNC));
    let mut watched = [lifeline as u32, k::POLLIN];
    // SAFETY: the kernel writes inside the one `pollfd`.
    armed.is_ok() && unsafe { sys::call(Sysno::poll, [sys::output(&mut watched), 1, 0]) } == Ok(0)
}

/// Closing it is not enough while a child still has a copy.
pub fn disarm(lifeline: i32) {
    let _ = control(lifeline, k::F_SETFL, 0);
}

/// Interrupts another thread's call.
pub fn send(tid: u32) {
    let info =
        SignalInfo { signal: SIGNAL, errno: 0, code: k::SI_SIGIO, padding: 0, fields: [0; 14] };
    signals::queue(tid, &info);
}

/// Does what `rt_sigreturn` does, except that the kernel keeps the deadline of a call that it may
/// still be asked to restart. The general registers are in the order of `GENERAL_ORDER`.
///
/// # Safety
/// `interrupted` must be the kernel's frame for the handler that is running, with all signals blocked
/// but those that our own code raises.
#[unsafe(naked)]
pub unsafe extern "C" fn return_plainly(interrupted: &UserContext) -> ! {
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
        components = const VISITED_COMPONENTS,
        set_mask = const Sysno::rt_sigprocmask as u32,
        how = const k::SIG_SETMASK,
    )
}
