//! A `memcpy` that returns an error where a plain one would crash.
//!
//! It relies on the fault handler, which moves a faulting `rip` to the end of [`copy_routine`].

use core::arch::global_asm;
use core::ops::Range;

// Short copies, which are most, avoid the start-up cost of `rep`, and move up to 16 bytes of shared
// memory in one piece. Returns the bytes not copied.
global_asm!(
    ".globl pinball_copy, pinball_copy_failed",
    ".hidden pinball_copy, pinball_copy_failed",
    "pinball_copy:",
    "    mov rcx, rdx",
    "    cmp rcx, 256",
    "    ja 4f",
    "2:  cmp rcx, 16",
    "    jb 8f",
    "    movups xmm0, [rsi]",
    "    movups [rdi], xmm0",
    "    add rsi, 16",
    "    add rdi, 16",
    "    sub rcx, 16",
    "    jmp 2b",
    "8:  test cl, 8",
    "    jz 3f",
    "    mov rax, [rsi]",
    "    mov [rdi], rax",
    "    add rsi, 8",
    "    add rdi, 8",
    "    sub ecx, 8",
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

/// The addresses of the routine's instructions that can fault.
pub(crate) fn copy_routine() -> Range<u64> {
    pinball_copy as *const () as u64..pinball_copy_failed as *const () as u64
}

/// Copies bytes between two host addresses, and survives a fault on either side. The error is the
/// number of bytes that were copied.
///
/// # Safety
/// Whatever is mapped and writable in the destination must be the caller's to write.
#[inline]
pub unsafe fn copy_or_fault(to: u64, from: u64, length: usize) -> Result<(), usize> {
    // SAFETY: the caller's promise; `handlers::intercept_fault` turns a fault into a return.
    match unsafe { pinball_copy(to, from, length) } {
        0 => Ok(()),
        left => Err(length - left),
    }
}
