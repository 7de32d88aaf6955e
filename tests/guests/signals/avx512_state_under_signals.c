// build: gcc -O2 -pthread
// Threads count in all 32 zmm registers and 7 masks, while a handler wrecks them all.
#include "guest.h"

// Adds 1 to every element until *stop, and returns how often. Each register starts at its number.
uint64_t count_in_all(uint64_t vectors[32][8], uint16_t masks[8], volatile int *stop);
void wreck_all(void);
ASM(R"(
count_in_all:
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    mov $\n, %eax; vpbroadcastq %rax, %zmm\n
    .endr
    .irp n, 1,2,3,4,5,6,7
    mov $\n, %eax; kmovw %eax, %k\n
    .endr
    xor %eax, %eax
1:  inc %rax
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    vpaddq one(%rip){1to8}, %zmm\n, %zmm\n
    .endr
    .irp n, 1,2,3,4,5,6,7
    kmovw %k\n, %ecx; inc %ecx; kmovw %ecx, %k\n
    .endr
    cmpl $0, (%rdx); je 1b
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    vmovdqu64 %zmm\n, 64 * \n(%rdi)
    .endr
    .irp n, 1,2,3,4,5,6,7
    kmovw %k\n, 2 * \n(%rsi)
    .endr
    vzeroupper; ret
wreck_all:
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    vpternlogq $0xff, %zmm\n, %zmm\n, %zmm\n
    .endr
    .irp n, 1,2,3,4,5,6,7
    kxnorw %k\n, %k\n, %k\n
    .endr
    ret
one: .quad 1
)");

static volatile int stop;
static __thread volatile int hits;
static int finished;

HANDLER(wreck) {
    wreck_all();
    if (++hits == 20 && __atomic_add_fetch(&finished, 1, __ATOMIC_RELAXED) == 3)
        stop = 1;
}

THREAD(counts) {
    uint64_t vectors[32][8];
    uint16_t masks[8];
    uint64_t turns = count_in_all(vectors, masks, &stop);
    for (int n = 0; n < 32 * 8; n++)
        CHECK(vectors[n / 8][n % 8] == n / 8 + turns);
    for (int n = 1; n < 8; n++)
        CHECK(masks[n] == (uint16_t)(n + turns));
    return (void *)turns;
}

int main(void) {
    if (!__builtin_cpu_supports("avx512f"))
        return 0;
    on_signal(SIGUSR1, wreck, 0);
    pthread_t threads[] = {spawn(counts, 0), spawn(counts, 0), spawn(counts, 0)};
    while (!stop) {
        for (int n = 0; n < 3; n++)
            pthread_kill(threads[n], SIGUSR1);
        usleep(200);
    }
    for (int n = 0; n < 3; n++)
        SAY("%ld turns", join(threads[n]));
}
