# The runtime of an exported executable. It carries out the operations that script.rs writes.
#
# It is position-independent, is assembled as data, and is copied into each executable. It makes no
# system call but mmap, arch_prctl, write and exit_group, and leaves the vector registers alone.
# rsp points at the next word of the script, so each operation pops its arguments. No signal is handled,
# so nothing else writes there.

.pushsection .rodata.pinball_export_runtime, "a"
.globl pinball_export_runtime
.hidden pinball_export_runtime
pinball_export_runtime:
.Lexport_start:

# The variables are on the page after the code. The first is set in the file.
.set .Lexport_script, .Lexport_start + {size}
.set .Lexport_guest_rip, .Lexport_script + 8
.set .Lexport_guest_rsp, .Lexport_script + 16
.set .Lexport_registers, .Lexport_script + 24

# The entry point.
    mov rsp, [rip + .Lexport_script]
.Lexport_next:
    pop rax
    lea rcx, [rip + .Lexport_table]
    movzx eax, word ptr [rcx + 2 * rax]
    add rax, rcx
    jmp rax

# A stub jumps here. The guest's registers must be the 16 words that come next in the script.
.org .Lexport_start + {stop}
    mov [rip + .Lexport_registers + 15 * 8], rsp
    lea rsp, [rip + .Lexport_registers + 15 * 8]
    .irp name, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rbx, rdx, rcx, rax
    push \name
    .endr
    mov rdi, rsp
    mov rsi, [rip + .Lexport_script]
    mov ecx, 16
    cld
    repe cmpsq
    mov rsp, rsi
    je .Lexport_next
    lea rsi, [rip + .Lexport_diverged]
    lea rdx, [rip + .Lexport_unmappable]
    mov ebx, 1
# Prints from rsi up to rdx, and exits with ebx.
.Lexport_fail:
    sub rdx, rsi
    mov edi, 2
    mov eax, 1                      # write
    syscall
    mov edi, ebx
    mov eax, 231                    # exit_group
    syscall

.Lexport_table:
    .irp name, map, copy, zero, base, upper, legacy, ymm, zmm, extra, masks, run, begin, gem5, exit
    .short .Lexport_\name - .Lexport_table
    .endr

# Map(address, size): zeros that may be read, written and run.
.Lexport_map:
    pop rdi
    pop rsi
    mov edx, 7
    mov r10d, 0x4032                # MAP_NORESERVE | MAP_ANONYMOUS | MAP_FIXED | MAP_PRIVATE
    mov r8, -1
    xor r9d, r9d
    mov eax, 9                      # mmap
    syscall
    cmp rax, rdi
    je .Lexport_next
    lea rsi, [rip + .Lexport_unmappable]
    lea rdx, [rip + .Lexport_end]
    mov ebx, 2
    jmp .Lexport_fail

# Copy(address, size, source)
.Lexport_copy:
    pop rdi
    pop rcx
    pop rsi
    rep movsb
    jmp .Lexport_next

# Zero(address, size)
.Lexport_zero:
    pop rdi
    pop rcx
    xor eax, eax
    rep stosb
    jmp .Lexport_next

# SetBase(ARCH_SET_FS or ARCH_SET_GS, address)
.Lexport_base:
    pop rdi
    pop rsi
    mov eax, 158                    # arch_prctl
    syscall
    jmp .Lexport_next

# ZeroUpper
.Lexport_upper:
    vzeroupper
    jmp .Lexport_next

# LoadLegacy(source), and likewise the next four.
.Lexport_legacy:
    pop rax
    fxrstor64 [rax]
    jmp .Lexport_next

.Lexport_ymm:
    pop rax
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    vinsertf128 ymm\n, ymm\n, [rax + 16 * \n], 1
    .endr
    jmp .Lexport_next

.Lexport_zmm:
    pop rax
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    vinsertf64x4 zmm\n, zmm\n, [rax + 32 * \n], 1
    .endr
    jmp .Lexport_next

.Lexport_extra:
    pop rax
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vmovdqu64 zmm\n, [rax + 64 * (\n - 16)]
    .endr
    jmp .Lexport_next

.Lexport_masks:
    pop rax
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    kmovq k\n, [rax + 8 * \n]
    .endr
    jmp .Lexport_next

# Run(rip, rsp, rflags, the other 15 registers, the 16 that the guest must stop with)
.Lexport_run:
    pop qword ptr [rip + .Lexport_guest_rip]
    pop qword ptr [rip + .Lexport_guest_rsp]
    popfq
    .irp name, rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    pop \name
    .endr
    mov [rip + .Lexport_script], rsp
    mov rsp, [rip + .Lexport_guest_rsp]
    jmp qword ptr [rip + .Lexport_guest_rip]

# MarkBegin: an SSC mark and Sniper's SimRoiStart. Both do nothing on a real machine.
.Lexport_begin:
    mov ebx, 0x111
    .byte 0x64, 0x67, 0x90
    mov eax, 1
    xchg bx, bx
    jmp .Lexport_next

# ResetGem5: m5_reset_stats(0, 0), which only gem5 can run.
.Lexport_gem5:
    xor edi, edi
    xor esi, esi
    .byte 0x0f, 0x04, 0x40, 0x00
    jmp .Lexport_next

# Exit: SimRoiEnd and an SSC mark come first.
.Lexport_exit:
    mov eax, 2
    xchg bx, bx
    mov ebx, 0x222
    .byte 0x64, 0x67, 0x90
    xor edi, edi
    mov eax, 231                    # exit_group
    syscall

.Lexport_diverged:
    .ascii "pinball: the registers differ from the recording's; run this on a CPU of the vendor that recorded it\n"
.Lexport_unmappable:
    .ascii "pinball: cannot map the program's memory; try again, with more memory and with address randomisation on\n"
.Lexport_end:

.org .Lexport_start + {size}
.popsection
