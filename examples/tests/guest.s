# Reads 64 KiB line by line, twice, and then calls a function of one byte.
    .intel_syntax noprefix
    .globl _start
_start:
    lea rsp, [stack]
    mov ebx, 2
1:  mov ecx, 65536
2:  mov eax, [lines + rcx - 64]
    sub ecx, 64
    jnz 2b
    sub ebx, 1
    jnz 1b
    mov edi, 3
    mov esi, 4
    mov eax, 7
    call tiny
    mov edi, 0
    mov eax, 60
    syscall
    .type tiny, @function
tiny:
    ret
    .size tiny, . - tiny

    .bss
    .balign 64
lines:
    .zero 65536 + 64
stack:
