# Every way to pass from one function to another without a call, 100,000 times each.
    .intel_syntax noprefix
    .macro function name
    .type \name, @function
\name:
    .endm
    .globl _start
function _start
    mov r11d, 100000
1:  call runs_on
    dec r11d
    jnz 1b
    mov eax, 60
    xor edi, edi
    syscall
function runs_on
    xor ecx, ecx
function branches
    jnz _start
    jz passes
    ud2
function passes
    jnz _start
function tests_rcx
    jrcxz loops
    ud2
function loops
    mov ecx, 2
    loop ends_loop
    ud2
function ends_loop
    loop ends_loop
function jumps
    lea r10, [rip + returns]
    jmp r10
function returns
    ret
