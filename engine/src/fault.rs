//! The kernel's view of a fault: signal numbers, `siginfo_t`, `ucontext` and `sigaction`.
//!
//! These are plain data with the kernel's layouts. What our handlers do is in [`crate::handlers`].

use core::arch::naked_asm;

use linux_raw_sys::general as kernel;
use pinball_guest::GuestAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::memory::Denied;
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
    pub address: GuestAddr,
    /// The CPU's exception number.
    pub trap: u64,
    /// The CPU's error code.
    pub error: u64,
}

impl Fault {
    /// The CPU's exception number for a page fault.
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
        address: GuestAddr::NULL,
        trap: 13,
        error: 0,
    };

    pub(crate) fn new(signal: u32, code: u32, address: GuestAddr, trap: u64) -> Self {
        Self { signal, code: code as i32, address, trap, error: 0 }
    }

    pub(crate) fn illegal(address: GuestAddr) -> Self {
        Self::new(kernel::SIGILL, kernel::ILL_ILLOPN, address, 6)
    }

    /// What the kernel would make of a denied access.
    pub fn from_denied(denied: Denied, error: u64) -> Self {
        let (signal, code, address) = match denied {
            Denied::Unmapped(at) if !at.is_canonical() => return Self::GENERAL,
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
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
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
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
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
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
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
