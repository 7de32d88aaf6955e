// main and two coroutines each do known work between switches. One stack lies inside main's frame.
// With JUMPS a switch is an indirect jump, as in Boost; otherwise it is glibc's swapcontext.
#include <stdlib.h>
#include <ucontext.h>

enum { STACK = 64 << 10, ROUNDS = 50 };

// 2,002 instructions
asm(".type work, @function; work: mov $1000, %eax; 1: dec %eax; jnz 1b; ret; .size work, . - work");
void work(void);

#ifdef JUMPS
typedef void *context;
asm(".type transfer, @function; transfer: push %rbp; push %rbx; mov %rsp, (%rdi); mov (%rsi), %rsp;"
    "pop %rbx; pop %rbp; pop %rcx; jmp *%rcx; .size transfer, . - transfer");
void transfer(context *from, context *to);

static void make(context *made, char *stack, void (*body)(void)) {
    void **top = (void **)(stack + STACK) - 4;
    top[2] = body;
    *made = top;
}
#else
typedef ucontext_t context;
#define transfer swapcontext

static void make(context *made, char *stack, void (*body)(void)) {
    getcontext(made);
    made->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK};
    makecontext(made, body, 0);
}
#endif

static context scheduler, first, second;

void yield(context *own) { transfer(own, &scheduler); }
void resume(context *other) { transfer(&scheduler, other); }

void once(void) {
    for (;; yield(&first))
        work();
}

void twice(void) {
    for (;; yield(&second))
        work(), work();
}

int main(void) {
    char inside[STACK] __attribute__((aligned(16)));
    make(&first, inside, once);
    make(&second, malloc(STACK), twice);
    for (int round = 0; round < ROUNDS; round++) {
        resume(&first);
        work(), work(), work();
        resume(&second);
    }
}
