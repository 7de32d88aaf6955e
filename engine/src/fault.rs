//! Host faults: those of translated code, which are the guest's, and those of our own copies.

use core::arch::{global_asm, naked_asm};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use linux_raw_sys::general as kernel;

use crate::layout::{PAGE, low};
use crate::memory::Denied;
use crate::switch::{Context, FAULTED};
use crate::sys::{self, Sysno};

/// The signals that an instruction can raise. They must never be blocked or ignored for real.
pub const SYNCHRONOUS: [u32; 5] =
    [kernel::SIGILL, kernel::SIGTRAP, kernel::SIGBUS, kernel::SIGFPE, kernel::SIGSEGV];

/// A signal that the guest's own instruction raised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Fault {
    /// The signal's number.
    pub signal: u32,
    /// `si_code`.
    pub code: i32,
    /// `si_addr`.
    pub address: u64,
    /// The CPU's exception number.
    pub trap: u64,
    /// The CPU's error code.
    pub error: u64,
}

impl Fault {
    /// The number of that exception.
    pub const PAGE_FAULT: u64 = 14;
    /// Error codes of a page fault in user mode.
    pub const READING: u64 = 0x4;
    /// See [`Self::READING`].
    pub const WRITING: u64 = 0x6;
    pub(crate) const FETCHING: u64 = 0x14;

    /// A general protection fault.
    pub const GENERAL: Self = Self {
        signal: kernel::SIGSEGV,
        code: kernel::SI_KERNEL as i32,
        address: 0,
        trap: 13,
        error: 0,
    };

    pub(crate) fn new(signal: u32, code: u32, address: u64, trap: u64) -> Self {
        Self { signal, code: code as i32, address, trap, error: 0 }
    }

    pub(crate) fn illegal(address: u64) -> Self {
        Self::new(kernel::SIGILL, kernel::ILL_ILLOPN, address, 6)
    }

    /// What the kernel would make of a denied access.
    pub fn from_denied(denied: Denied, error: u64) -> Self {
        let (signal, code, address) = match denied {
            Denied::Unmapped(at) if (at as i64) << 16 >> 16 != at as i64 => return Self::GENERAL,
            Denied::Unmapped(at) => (kernel::SIGSEGV, kernel::SEGV_MAPERR, at),
            Denied::Forbidden(at) | Denied::Hidden(at) => {
                (kernel::SIGSEGV, kernel::SEGV_ACCERR, at)
            }
            Denied::PastEnd(at) => (kernel::SIGBUS, kernel::BUS_ADRERR, at),
        };
        Self { error, ..Self::new(signal, code, address, Self::PAGE_FAULT) }
    }
}

/// The kernel's `siginfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SignalInfo {
    /// `si_signo`.
    pub signal: u32,
    /// `si_errno`.
    pub errno: i32,
    /// `si_code`: positive if the kernel sent the signal.
    pub code: i32,
    /// Unused.
    pub padding: u32,
    /// The union; for a fault, the address comes first.
    pub fields: [u64; 14],
}

/// The kernel's `struct ucontext`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct UserContext {
    pub flags: u64,
    pub link: u64,
    /// Start, flags and size.
    pub stack: [u64; 3],
    /// In the order of [`Self::GENERAL_ORDER`].
    pub general: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    pub segments: u64,
    pub error: u64,
    pub trap: u64,
    pub old_mask: u64,
    pub fault_address: u64,
    pub vectors: u64,
    pub reserved: [u64; 8],
    pub mask: u64,
}

impl UserContext {
    /// The number of the register in each slot of `general`.
    pub const GENERAL_ORDER: [usize; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 3, 2, 0, 1, 4];
    /// The slot of `rax`.
    pub const RAX: usize = 13;
    /// The slot of `rcx`.
    pub const RCX: usize = 14;
}

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

/// A handler of host signals.
pub type Handler = extern "C" fn(u32, &SignalInfo, &mut UserContext);

impl Action {
    /// Runs `handler` on the alternate stack, with all other signals blocked.
    pub fn ours(handler: Handler) -> Self {
        Self {
            handler: handler as usize as u64,
            flags: (kernel::SA_SIGINFO | kernel::SA_ONSTACK | kernel::SA_RESTORER).into(),
            restorer: return_from_handler as *const () as u64,
            mask: !0,
        }
    }

    /// Makes this the real action for `signal`.
    ///
    /// # Safety
    /// The handler must be `SIG_DFL`, `SIG_IGN`, or fit to run wherever the signal can arrive.
    pub unsafe fn install(&self, signal: u32) -> sys::Result {
        // SAFETY: the caller's promise.
        unsafe { sys::call(Sysno::rt_sigaction, [signal.into(), sys::input(self), 0, 8]) }
    }
}

#[unsafe(naked)]
extern "C" fn return_from_handler() {
    naked_asm!("mov eax, {}", "syscall", const Sysno::rt_sigreturn as u32);
}

/// Where the low area starts, once there is an engine.
pub(crate) static LOW_AREA: AtomicU64 = AtomicU64::new(0);

/// Deals with a signal if it is a fault of translated code or of one of our copies, and says so.
/// The handler of every [`SYNCHRONOUS`] signal must ask here first.
pub fn intercept(info: &SignalInfo, interrupted: &mut UserContext) -> bool {
    if info.code <= 0 || !SYNCHRONOUS.contains(&info.signal) {
        return false;
    }
    let copying = pinball_copy as *const () as u64..pinball_copy_failed as *const () as u64;
    if copying.contains(&interrupted.rip) {
        interrupted.rip = copying.end;
        return true;
    }
    let area = LOW_AREA.load(Relaxed);
    // A return through an empty slot of the mirror arrives at address 0.
    let translated = (area + low::CODE.start..area + low::CODE.end).contains(&interrupted.rip)
        || interrupted.rip < PAGE;
    if area == 0 || !translated {
        return false;
    }
    // SAFETY: only the thread that runs translated code gets here, and it has lent that code the
    // context.
    let context = unsafe { &mut *((area + low::CONTEXT) as *mut Context) };
    let SignalInfo { signal, code, fields: [address, ..], .. } = *info;
    let UserContext { trap, error, rip, .. } = *interrupted;
    context.fault = Fault { signal, code, address, trap, error };
    context.fault_host = rip;
    context.exit = FAULTED;
    interrupted.rip = area + low::CODE.start;
    true
}

// Short copies, which are most, avoid the start-up cost of `rep`, and move a word of shared memory
// in one piece. Returns the bytes not copied.
global_asm!(
    ".globl pinball_copy, pinball_copy_failed",
    ".hidden pinball_copy, pinball_copy_failed",
    "pinball_copy:",
    "    mov rcx, rdx",
    "    cmp rcx, 256",
    "    ja 4f",
    "2:  cmp rcx, 8",
    "    jb 3f",
    "    mov rax, [rsi]",
    "    mov [rdi], rax",
    "    add rsi, 8",
    "    add rdi, 8",
    "    sub rcx, 8",
    "    jmp 2b",
    "3:  test cl, 4",
    "    jz 6f",
    "    mov eax, [rsi]",
    "    mov [rdi], eax",
    "    add rsi, 4",
    "    add rdi, 4",
    "    sub ecx, 4",
    "6:  test cl, 2",
    "    jz 7f",
    "    mov ax, [rsi]",
    "    mov [rdi], ax",
    "    add rsi, 2",
    "    add rdi, 2",
    "    sub ecx, 2",
    "7:  jrcxz 5f",
    "    mov al, [rsi]",
    "    mov [rdi], al",
    "    xor ecx, ecx",
    "    jmp 5f",
    "4:  rep movsb",
    "5:",
    "pinball_copy_failed:",
    "    mov rax, rcx",
    "    ret",
);

unsafe extern "C" {
    fn pinball_copy(to: u64, from: u64, length: usize) -> usize;
    fn pinball_copy_failed();
}

/// Copies bytes, and survives a fault on either side. The error names a source address.
///
/// # Safety
/// Whatever is mapped and writable in the destination must be the caller's to write.
#[inline]
pub unsafe fn copy_or_fault(to: u64, from: u64, length: usize) -> Result<(), Denied> {
    // SAFETY: the caller's promise; `intercept` turns a fault into a return.
    match unsafe { pinball_copy(to, from, length) } {
        0 => Ok(()),
        left => Err(Denied::PastEnd(from + (length - left) as u64)),
    }
}
