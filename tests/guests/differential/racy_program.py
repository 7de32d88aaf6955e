#!/usr/bin/env python3
"""Print a C program whose threads race, by every kind of access. It needs `-no-pie -pthread`.

    racy_program.py SEED [KIND...]

It has a phase for each kind, and then some that mix them. In each, one thread uses a few cells of
memory with plain loads and stores, while two others use them by that kind alone. All that a thread
reads goes into a hash, which is printed. So a replay diverges if the recorder has missed the order
of two accesses.
"""

from __future__ import annotations

import random
import sys

ROUNDS = 400
MIXED_PHASES = 4

# In a template, %r12 is the hash, and what was read is left in %rax. {p} and {q} are free
# registers, {cell} is a word that the plain thread uses, and {near} and {far} are distances.
KINDS = {
    "load": "lea {cell}-{near}, {p}; mov {near}({p}), %rax",
    "store": "lea {cell}+{far}, {p}; mov %r12, -{far}({p})",
    "update": "lea {cell}, {p}; add %r12, ({p})",
    "locked": "lea {cell}, {p}; mov %r12, %rax; lock xadd %rax, ({p}); xchg %rax, ({p})",
    "exchange": "lea {cell}, {p}; mov %r12, %rax; lock cmpxchg %r12, ({p})",
    "indexed": "lea {cell}-8*{far}, {p}; mov ${far}, {q}; mov ({p},{q},8), %rax",
    "short_address": "lea {cell}, %rsi; bts $40, %rsi; mov (%esi), %rax",
    "absolute": "mov {cell}, %rax",
    "relative": "mov %r12, {cell}(%rip)",
    "fs": "lea {cell}, {p}; sub %fs:0, {p}; mov %fs:({p}), %rax",
    "gs": "lea {cell}, {p}; mov %gs:({p}), %rax",
    "live_flags": "lea {cell}, {p}; cmp %r13, %r12; mov ({p}), %rax; adc $0, %rax",
    "vector": "lea {cell}, {p}; movups ({p}), %xmm3; movq %xmm3, %rax",
    "masked": "lea {cell}, %rdi; movq %r12, %xmm3; pcmpeqb %xmm4, %xmm4;"
    " maskmovdqu %xmm4, %xmm3; sfence",
    "x87": "lea {cell}, {p}; fildq ({p}); fistpq -8(%rsp); mov -8(%rsp), %rax",
    "over_an_edge": "lea {cell}-4, {p}; mov ({p}), %rax",
    "near_pair": "lea {cell}-{near}, {p}; mov ({p}), %rcx; mov {near}({p}), %rax",
    "far_pair": "lea {cell}-{far}, {p}; mov ({p}), %rcx; mov {far}({p}), %rax",
    "read_then_write": "lea {cell}, {p}; mov 16({p}), %rcx; jrcxz 2f; 2: mov %r12, ({p})",
    "moved_pointer": "lea {cell}-{far}, {p}; mov ({p}), %rcx; mov {p}, {q}; add ${far}, {q};"
    " mov ({q}), %rax",
    "changed_pointer": "lea {cell}-{far}, {p}; mov ({p}), %rcx; mov ${far}, {q}; add {q}, {p};"
    " mov ({p}), %rax",
    "loop": "lea {cell}-4096, {p}; mov ({p}), %rax; mov $2, %ecx;"
    " 2: mov ({p}), %rax; add $4096, {p}; dec %ecx; jnz 2b",
    "push": "mov %rsp, {p}; lea {cell}+8, %rsp; push %r12; mov {p}, %rsp",
    "pop": "mov %rsp, {p}; lea {cell}, %rsp; pop %rax; mov {p}, %rsp",
    "pop_to_memory": "lea {cell}, {p}; push %r12; popq ({p})",
    "leave": "mov %rsp, %rsi; lea {cell}, %rbp; leave; mov %rbp, %rax; mov %rsi, %rsp",
    "call": "mov %rsp, {p}; lea {cell}+8, %rsp; call 2f; 2: mov {p}, %rsp",
    "return": "mov %rsp, {p}; lea target, %rsp; lea 2f, %rdx; ret; 2: mov {p}, %rsp",
    "indirect_jump": "lea target, {p}; lea 2f, %rdx; jmp *({p}); 2:",
    "string": "lea {cell}, %rsi; lea -8(%rsp), %rdi; movsq; mov -8(%rsp), %rax",
    "repeated": "lea {cell}-{far}, %rdi; mov ${far}+8, %ecx; mov %r12, %rax; rep stosb",
    "table": "lea {cell}-200, %rbx; mov $200, %eax; xlat",
    "far_bit": "lea {cell}-{far}, {p}; mov $8*{far}+3, {q}; btc {q}, ({p}); setc %al",
    "gather": "cmpl $0, has_avx2; je 2f; lea {cell}-8*{far}, {p}; mov ${far}, %eax;"
    " vmovd %eax, %xmm4; vpcmpeqb %xmm5, %xmm5, %xmm5;"
    " vpgatherdq %xmm5, ({p},%xmm4,8), %xmm3; vmovq %xmm3, %rax; 2:",
    "saved_state": "lea {cell}-160, {p}; movq %r12, %xmm0; fxsave ({p})",
    "kernel_write": "lea {cell}, %rdi; mov $8, %esi; xor %edx, %edx; mov $318, %eax; syscall",
    "output": "mov $2, %edi; lea {cell}, %rsi; mov $8, %edx; mov $1, %eax; syscall",
    "discard": "lea {cell}, %rdi; mov $4096, %esi; mov $4, %edx; mov $28, %eax; syscall",
    "new_mapping": "lea {cell}, %rdi; mov $4096, %esi; mov $3, %edx; mov $0x32, %r10d;"
    " mov $-1, %r8; xor %r9d, %r9d; mov $9, %eax; syscall",
    "patched_code": "call *code",
}
FREE = ["%rbx", "%rbp", "%rsi", "%rdi", "%r8", "%r9", "%r10", "%r11", "%r14", "%r15"]
CELLS = [f"memory+{8192 + 300 * 4096 * number}" for number in range(2)]
MIX = "add %rax, %r12; imul $0x2545f491, %r12, %r12; ror $29, %r12"

PROGRAM = r"""
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

char memory[2 << 20] __attribute__((aligned(4096)));
extern char one[], other[];
void *target = one;
char *code;
int has_avx2;
static pthread_barrier_t barrier;
static volatile size_t begun __attribute__((aligned(4096))), finished;

__asm__(".text; one: mov $1, %eax; jmp *%rdx; other: mov $2, %eax; jmp *%rdx");
BODIES
struct { char *name; unsigned long (*bodies[3])(unsigned long); } phases[] = {
ROWS};

static void *run(void *thread) {
    unsigned long hash = (long)thread + 1;
    for (size_t phase = 0; phase < sizeof phases / sizeof *phases; phase++) {
        pthread_barrier_wait(&barrier);
        // The plain thread begins after another, and the others go on until it has finished.
        while (!thread && begun <= phase) __builtin_ia32_pause();
        if (thread) begun = phase + 1;
        int repeats = 0;
        do hash = phases[phase].bodies[(long)thread](hash);
        while (thread && finished <= phase && ++repeats < 20);
        if (!thread) finished = phase + 1;
        printf("%s %lx\n", phases[phase].name, hash), fflush(stdout);
    }
    return 0;
}

int main(void) {
    pthread_t threads[2];
    has_avx2 = __builtin_cpu_supports("avx2");
    code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\x90\x90\x90\xb8\0\0\0\0\xc3", 9);
    pthread_barrier_init(&barrier, 0, 3);
    for (long at = 0; at < 2; at++) pthread_create(&threads[at], 0, run, (void *)(at + 1));
    run(0);
    for (long at = 0; at < 2; at++) pthread_join(threads[at], 0);
}
"""


def fill(template: str, rng: random.Random) -> str:
    p, q = rng.sample(FREE, 2)
    near, far = rng.randrange(8, 500), rng.randrange(1100, 2000)
    return template.format(p=p, q=q, cell=rng.choice(CELLS), near=near, far=far)


def plain_steps(kinds: list[str]) -> list[str]:
    steps = [f"mov {cell}, %rax; {MIX}; mov %r12, {cell}" for cell in CELLS]
    if {"return", "indirect_jump"} & set(kinds):
        steps.append("lea one, %rcx; lea other, %rdx; test $1, %r12; cmovz %rdx, %rcx")
        steps[-1] += "; mov %rcx, target"
    if "patched_code" in kinds:
        steps.append("mov code, %rcx; mov %r12d, 4(%rcx)")
    return steps


def function(name: str, steps: list[str], rng: random.Random) -> str:
    saved = ["%rbx", "%rbp", "%r12", "%r13", "%r14", "%r15"]
    lines = [f".text; {name}:", *(f"push {it}" for it in saved)]
    lines += [f"mov %rdi, %r12; mov ${ROUNDS}, %r13d", "1:"]
    for step in steps:
        turns = rng.randrange(100, 900)
        private_work = f"mov ${turns}, %ecx; 3: imul $3, %rdx, %rdx; dec %ecx; jnz 3b"
        lines += [private_work, "xor %eax, %eax", step, MIX]
    lines += ["dec %r13d; jnz 1b; mov %r12, %rax", *(f"pop {it}" for it in reversed(saved)), "ret"]
    text = "\n".join(f'    "{line}\\n"' for line in lines)
    return f"unsigned long {name}(unsigned long);\n__asm__(\n{text});\n"


def program(seed: int, chosen: list[str]) -> str:
    rng = random.Random(seed)
    phases = {kind: [kind] * 2 for kind in chosen or KINDS}
    if not chosen:
        phases |= {f"mixed_{at}": rng.sample(list(KINDS), 8) for at in range(MIXED_PHASES)}
    functions, rows = "", ""
    for name, kinds in phases.items():
        racing = [[fill(KINDS[kind], rng) for kind in kinds] for _ in range(2)]
        for thread, steps in enumerate([plain_steps(kinds), *racing]):
            functions += function(f"{name}_{thread}", steps, rng)
        rows += f'    {{"{name}", {{{name}_0, {name}_1, {name}_2}}}},\n'
    return PROGRAM.replace("BODIES", functions).replace("ROWS", rows)


if __name__ == "__main__":
    print(program(int(sys.argv[1]), sys.argv[2:]))
