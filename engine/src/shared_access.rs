//! The two routines by which translated code uses [shadowed](crate::memory::Shadows) memory.
//!
//! `open` finds the shadow of an operand, and compares it with the real memory. The instruction then
//! runs on the shadow, and `commit` passes on what a read-modify-write has left there. Whenever they
//! cannot go on, they leave translated code with the guest before the instruction.
//!
//! Both are called with `rsp` in the [`SharedAccess`], find everything from there, and keep the flags
//! and every register but `rcx`, which holds the argument and the result of `open`.

use core::arch::global_asm;
use core::mem::offset_of;

use crate::context::{Context, SHARED_MISSED, SHARED_UNDONE, SharedAccess};
use crate::memory::{Lookup, Span};

/// The bits of the second byte of a request. Its first byte is the operand's size.
pub(crate) const READS: u8 = 1;
pub(crate) const WRITES: u8 = 2;
pub(crate) const IS_LOCKED: u8 = 4;
/// The engine's caller must run the instruction.
pub(crate) const LEAVES: u8 = 8;

/// From the [`SharedAccess`] to another field of its context.
const fn distance(offset: usize) -> i64 {
    offset as i64 - offset_of!(Context, shared) as i64
}

global_asm!(
    ".globl pinball_shared_open, pinball_shared_missed, pinball_shared_commit",
    ".hidden pinball_shared_open, pinball_shared_missed, pinball_shared_commit",
    ".globl pinball_shared_undone",
    ".hidden pinball_shared_undone",
    ".macro pinball_save slots",
    "    mov [rsp + \\slots], rax",
    "    seto al",
    "    lahf",
    "    mov [rsp + \\slots + 8], eax",
    "    mov [rsp + \\slots + 16], rdx",
    "    mov [rsp + \\slots + 24], rsi",
    "    mov [rsp + \\slots + 32], rdi",
    ".endm",
    ".macro pinball_return slots",
    "    mov rdx, [rsp + \\slots + 16]",
    "    mov rsi, [rsp + \\slots + 24]",
    "    mov rdi, [rsp + \\slots + 32]",
    "    mov eax, [rsp + \\slots + 8]",
    "    add al, 0x7f",
    "    sahf",
    "    mov rax, [rsp + \\slots]",
    "    ret",
    ".endm",
    // Passes one register of the shadow on to the real memory.
    ".macro pinball_pass register",
    "    mov \\register, [rdi]",
    "    test byte ptr [rsp + {request} + 1], {is_locked}",
    "    jnz 8f",
    "    mov [rsi], \\register",
    "    jmp .Lcommitted",
    "8:  lock cmpxchg [rsi], \\register",
    "    jz .Lcommitted",
    "    jmp pinball_shared_undone",
    ".endm",

    // Returns 0 if the operand is not in a span that allows the access.
    ".p2align 4",
    "pinball_shared_open:",
    "    pinball_save {before}",
    "    mov [rsp + {request}], ecx",
    "    mov rsi, [rsp + {address}]",
    "    mov rdx, [rsp + {lookup}]",
    "    add rdx, [rsp + {last_span}]",
    "    add rdx, {spans}",
    "    cmp rsi, [rdx + {start}]",
    "    jb .Lsearch",
    "    cmp rsi, [rdx + {end}]",
    "    jae .Lsearch",
    ".Lfound:",
    "    movzx edi, cl",
    "    mov rax, [rdx + {end}]",
    "    sub rax, rsi",
    "    jb .Lprivate",
    "    cmp rax, rdi",
    "    jb .Lprivate",
    "    test ch, {writes} | {leaves}",
    "    jz 3f",
    "    test ch, {leaves}",
    "    jnz pinball_shared_missed",
    "    cmp byte ptr [rdx + {is_writable}], 0",
    "    je .Lprivate",
    "    cmp byte ptr [rsp + {ignores_guards}], 0",
    "    jne 3f",
    "    cmp byte ptr [rdx + {is_guarded}], 0",
    "    jne pinball_shared_missed",
    "    test ch, {is_locked}",
    "    jz 3f",
    "    mov rax, [rsp + {lock_guard}]",
    "    cmp qword ptr [rax], 0",
    "    jne pinball_shared_missed",
    "3:  mov rax, [rdx + {span_copy}]",
    "    add rax, rsi",
    "    add rsi, [rdx + {span_real}]",
    "    mov [rsp + {copy}], rax",
    "    mov [rsp + {real}], rsi",
    "    test ch, {reads}",
    "    jz .Lreturn",
    // What the CPU loads in one piece is loaded so here too.
    "    cmp edi, 8",
    "    je .Lword",
    "    ja .Lwide",
    "    cmp edi, 2",
    "    ja 5f",
    "    je 4f",
    "    movzx edx, byte ptr [rsi]",
    "    cmp dl, [rax]",
    "    jmp .Lcompared",
    "4:  movzx edx, word ptr [rsi]",
    "    cmp dx, [rax]",
    "    jmp .Lcompared",
    "5:  mov edx, [rsi]",
    "    cmp edx, [rax]",
    "    jmp .Lcompared",
    ".Lwide:",
    // The size that `memcpy` and its kin use has no loop.
    "    cmp edi, 32",
    "    jne 7f",
    "    mov rdx, [rsi]",
    "    xor rdx, [rax]",
    ".irp word_at, 8, 16, 24",
    "    mov rdi, [rsi + \\word_at]",
    "    xor rdi, [rax + \\word_at]",
    "    or rdx, rdi",
    ".endr",
    "    jnz pinball_shared_missed",
    "    pinball_return {before}",
    "7:  cmp edi, 16",
    "    jne 6f",
    "    movups [rsp + {spare}], xmm0",
    "    movups xmm0, [rsi]",
    "    movups [rsp + {old}], xmm0",
    "    movups xmm0, [rsp + {spare}]",
    "    lea rsi, [rsp + {old}]",
    "6:  mov rdx, [rsi + rdi - 8]",
    "    cmp rdx, [rax + rdi - 8]",
    "    jne pinball_shared_missed",
    "    sub edi, 8",
    "    cmp edi, 8",
    "    ja 6b",
    ".Lword:",
    "    mov rdx, [rsi]",
    "    cmp rdx, [rax]",
    ".Lcompared:",
    "    mov [rsp + {old}], rdx",
    "    jne pinball_shared_missed",
    ".Lreturn:",
    "    pinball_return {before}",
    ".Lprivate:",
    "    xor ecx, ecx",
    "    jmp .Lreturn",
    // A binary search leaves `rdx` at the last span that starts no later.
    ".Lsearch:",
    "    mov rdx, [rsp + {lookup}]",
    "    mov rax, [rdx + {count}]",
    "    add rdx, {spans}",
    "    inc eax",
    "2:  mov edi, eax",
    "    shr edi, 1",
    "    sub eax, edi",
    "    imul edi, edi, {span_size}",
    "    add rdi, rdx",
    "    cmp rsi, [rdi + {start}]",
    "    cmovae rdx, rdi",
    "    cmp eax, 1",
    "    ja 2b",
    "    lea rax, [rdx - {spans}]",
    "    sub rax, [rsp + {lookup}]",
    "    mov [rsp + {last_span}], rax",
    "    jmp .Lfound",
    "pinball_shared_missed:",
    "    mov rcx, [rsp + {spill}]",
    "    mov dword ptr [rsp + {exit}], {missed}",
    // The return goes to the routine that leaves translated code.
    ".Lleave:",
    "    mov rax, [rsp + {leave}]",
    "    mov rdx, [rsp]",
    "    mov [rsp], rax",
    "    mov [rsp + {fault_host}], rdx",
    "    jmp .Lreturn",

    ".p2align 4",
    "pinball_shared_commit:",
    "    pinball_save {after}",
    "    mov [rsp + {spare}], rbx",
    "    mov [rsp + {spare} + 8], rcx",
    "    mov rsi, [rsp + {real}]",
    "    mov rdi, [rsp + {copy}]",
    "    mov rax, [rsp + {old}]",
    "    movzx edx, byte ptr [rsp + {request}]",
    "    cmp edx, 4",
    "    jne 2f",
    "    pinball_pass edx",
    "2:  cmp edx, 8",
    "    jne 3f",
    "    pinball_pass rdx",
    "3:  cmp edx, 2",
    "    ja 5f",
    "    je 4f",
    "    pinball_pass dl",
    "4:  pinball_pass dx",
    "5:  mov rbx, [rdi]",
    "    mov rcx, [rdi + 8]",
    "    mov rdx, [rsp + {old} + 8]",
    "    lock cmpxchg16b [rsi]",
    "    jnz pinball_shared_undone",
    "    mov rbx, [rsp + {spare}]",
    "    mov rcx, [rsp + {spare} + 8]",
    ".Lcommitted:",
    "    pinball_return {after}",
    "pinball_shared_undone:",
    "    mov rbx, [rsp + {spare}]",
    "    mov rcx, [rsp + {spare} + 8]",
    "    mov dword ptr [rsp + {exit}], {undone}",
    "    jmp .Lleave",

    reads = const READS,
    writes = const WRITES,
    is_locked = const IS_LOCKED,
    leaves = const LEAVES,
    missed = const SHARED_MISSED as i32,
    undone = const SHARED_UNDONE as i32,
    before = const offset_of!(SharedAccess, before),
    after = const offset_of!(SharedAccess, after),
    request = const offset_of!(SharedAccess, request),
    address = const offset_of!(SharedAccess, address),
    real = const offset_of!(SharedAccess, real),
    copy = const offset_of!(SharedAccess, copy),
    old = const offset_of!(SharedAccess, old),
    spare = const offset_of!(SharedAccess, spare),
    lock_guard = const offset_of!(SharedAccess, lock_guard),
    ignores_guards = const offset_of!(SharedAccess, ignores_guards),
    spill = const distance(offset_of!(Context, spill)),
    exit = const distance(offset_of!(Context, exit)),
    fault_host = const distance(offset_of!(Context, fault_host)),
    leave = const offset_of!(SharedAccess, leave),
    lookup = const offset_of!(SharedAccess, lookup),
    last_span = const offset_of!(SharedAccess, last_span),
    count = const offset_of!(Lookup, count),
    spans = const offset_of!(Lookup, spans),
    span_size = const size_of::<Span>(),
    start = const offset_of!(Span, start),
    end = const offset_of!(Span, end),
    span_real = const offset_of!(Span, real),
    span_copy = const offset_of!(Span, copy),
    is_writable = const offset_of!(Span, is_writable),
    is_guarded = const offset_of!(Span, is_guarded),
);

unsafe extern "C" {
    fn pinball_shared_open();
    fn pinball_shared_missed();
    fn pinball_shared_commit();
    fn pinball_shared_undone();
}

fn address_of(label: unsafe extern "C" fn()) -> u64 {
    label as usize as u64
}

/// The addresses of `open` and `commit`.
pub(crate) fn routines() -> [u64; 2] {
    [pinball_shared_open, pinball_shared_commit].map(address_of)
}

/// Whether an address is in `open`, which leaves the counter's register alone.
pub(crate) fn is_in_open(rip: u64) -> bool {
    (address_of(pinball_shared_open)..address_of(pinball_shared_missed)).contains(&rip)
}

/// Where to go on after a fault at `rip`, if that is in one of the routines.
pub(crate) fn way_out(rip: u64) -> Option<u64> {
    let commit = address_of(pinball_shared_commit)..address_of(pinball_shared_undone);
    match is_in_open(rip) {
        true => Some(address_of(pinball_shared_missed)),
        false => commit.contains(&rip).then_some(commit.end),
    }
}
