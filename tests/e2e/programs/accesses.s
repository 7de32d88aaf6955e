# Accesses of each kind at known counts, and a loop of three rounds.
    .intel_syntax noprefix
    .globl _start
_start:
    lea rsp, [data + 64]
    push rax
    add dword ptr [data], 1
    lea rsi, [data]
    lea rdi, [data + 16]
    mov ecx, 2
    rep movsw
    call leaf
    mov ecx, 3
1:  dec ecx
    jnz 1b
    mov eax, 60
    xor edi, edi
    syscall
    .type leaf, @function
leaf:
    ret
    .size leaf, . - leaf

    .data
data:
    .zero 64
