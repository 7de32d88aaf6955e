# A hot loop with rare exits, a change of phase and faults in its likely path. A comment says how
# often its line runs, in 2^21 turns.
    .intel_syntax noprefix
    .globl _start
    .type _start, @function
_start:
    mov eax, 13
    mov edi, 11
    lea rsi, [rip + action]
    xor edx, edx
    mov r10d, 8
    syscall
    xor ebx, ebx
    xor ebp, ebp
turn:
    test ebx, 1023                  # 2097152
    jz rare                         # 2097152
back:
    mov rsi, rsp                    # 2097152
    test bx, bx                     # 2097152
    cmovz rsi, rbp                  # 2097152
    mov eax, [rsi]                  # 2097120
    cmp ebx, 1 << 19                # 2097152
    jae late                        # 2097152
    inc r11                         # 524288
join:
    test bl, 63                     # 2097152
    jnz over                        # 2097152
    mov ecx, 50                     # 32768
spin:
    add r10, rcx                    # 1638400
    dec ecx                         # 1638400
    jnz spin                        # 1638400
    call leaf                       # 32768
over:
    inc ebx                         # 2097152
    cmp ebx, 1 << 21                # 2097152
    jne turn                        # 2097152
    mov eax, 60                     # 1
    xor edi, edi
    syscall
rare:
    inc r8                          # 2048
    jmp back                        # 2048
late:
    inc r9                          # 1572864
    jmp join                        # 1572864
    .size _start, . - _start

    .type leaf, @function
leaf:
    ret                             # 32768
    .size leaf, . - leaf

skip_load:
    add qword ptr [rdx + 168], 2    # 32
    ret                             # 32
restore:
    mov eax, 15
    syscall

    .data
action:
    .quad skip_load, 0x04000004, restore, 0
