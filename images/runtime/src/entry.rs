//! From the kernel's jump to the image's `main`: relocation, a stack of our own, and the heap.

use core::arch::global_asm;
use core::ffi::CStr;

use pinball_engine::layout::{Layout, high};
use pinball_engine::sys;

use crate::start::{Start, no_address_space};

unsafe extern "Rust" {
    /// Each image defines it.
    safe fn image_main(start: Start) -> !;
}

// Relocation is in assembly, since compiled code may use the very tables that need it. A static PIE
// has only relative relocations. The stack is mapped here for the same reason that it is left: the
// kernel's may be tiny, or lie where a guest had its own.
global_asm!(
    ".globl _start",
    "_start:",
    "    lea rbx, [rip + __ehdr_start]",
    "    lea rcx, [rip + _DYNAMIC]",
    "    xor esi, esi",
    "    xor edi, edi",
    "2:  mov rax, [rcx]",
    "    cmp rax, 7", // DT_RELA
    "    cmove rsi, [rcx + 8]",
    "    cmp rax, 8", // DT_RELASZ
    "    cmove rdi, [rcx + 8]",
    "    add rcx, 16",
    "    test rax, rax",
    "    jnz 2b",
    "    add rsi, rbx",
    "    add rdi, rsi",
    "3:  cmp rsi, rdi",
    "    jae 4f",
    "    mov rax, [rsi + 16]",
    "    add rax, rbx",
    "    mov rcx, [rsi]",
    "    mov [rbx + rcx], rax",
    "    add rsi, 24",
    "    jmp 3b",
    "4:  movabs rdi, {stack}",
    "    add rdi, rbx",
    "    mov esi, {stack_size}",
    "    mov edx, {protection}",
    "    mov r10d, {flags}",
    "    mov r8, -1",
    "    xor r9d, r9d",
    "    mov eax, 9", // mmap
    "    syscall",
    "    cmp rax, rdi",
    "    mov rdi, rsp",
    "    jne 5f",
    "    lea rsp, [rax + {stack_size}]",
    "5:  mov rsi, rbx",
    "    call {begin}",
    stack = const high::STACK.start,
    stack_size = const high::STACK.end - high::STACK.start,
    protection = const sys::READ_WRITE,
    flags = const sys::FRESH | linux_raw_sys::general::MAP_FIXED,
    begin = sym begin,
);

/// # Safety
/// `base` must be the start of the image, with the high area free beyond it. Call it once.
pub unsafe fn create_heap(base: u64) {
    // SAFETY: the caller's promise.
    unsafe { crate::heap::create(Layout { low: 0, high: base }.in_high(high::HEAP)) }
        .unwrap_or_else(|_| no_address_space());
}

/// # Safety
/// `stack` must be the kernel's, and `base` the start of the image.
unsafe extern "C" fn begin(stack: *const u64, base: u64) -> ! {
    // SAFETY: the high area is free beyond the image, and the stack is laid out as the ABI says.
    unsafe {
        create_heap(base);
        let mut words = (1..).map(|index| *stack.add(index));
        let mut strings = || {
            let pointers = words.by_ref().take_while(|&word| word != 0);
            pointers.map(|pointer| CStr::from_ptr(pointer as *const _)).collect()
        };
        let (arguments, environment) = (strings(), strings());
        let pairs = core::iter::from_fn(|| Some((words.next()? as u32, words.next()?)));
        let auxiliary = pairs.take_while(|(key, _)| *key != 0).collect();
        image_main(Start { base, arguments, environment, auxiliary, kernel_stack: stack as u64 })
    }
}
