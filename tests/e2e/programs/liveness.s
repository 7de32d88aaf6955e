# In `dead` the flags are set before anything reads them; in `live` they are read and never set.
    .intel_syntax noprefix
    .globl _start
_start:
    call dead
    call live
    mov eax, 60
    xor edi, edi
    syscall
    .type dead, @function
dead:
    add rbx, 1
    mov rdx, [rsp]
    ret
    .type live, @function
live:
    cmovc rbx, rdx
    mov rdx, [rsp]
    ret
