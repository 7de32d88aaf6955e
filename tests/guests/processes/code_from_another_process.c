// build: gcc -O2
// Another process rewrites code that this one has already run, and says so through a pipe, a word
// of shared memory, a signal, or the page of code itself. Each version then runs a long loop, which
// would never end if shared code ran one instruction at a time.
#include "guest.h"

enum { ROUNDS = 24, WAYS = 4, ANNOUNCED_AT = 64 };
static volatile int signals;

HANDLER(count_signal) { signals++; }

int main(void) {
    int fd = memfd_create("jit", 0), ready[2], done[2];
    CHECK(fd >= 0 && ftruncate(fd, PAGE) == 0 && pipe(ready) == 0 && pipe(done) == 0);
    volatile uint8_t *code = map(PAGE, RX, MAP_SHARED, fd);
    volatile uint8_t *word = map(PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1);
    uint32_t first = random64();
    char byte = 0;
    on_signal(SIGUSR1, count_signal, SA_RESTART);

    pid_t writer = checked_fork();
    if (writer == 0) {
        die_with_parent();
        volatile uint8_t *writable = map(PAGE, RW, MAP_SHARED, fd);
        // mov ecx, 20000000; 1: dec ecx; jnz 1b
        const uint8_t loop[] = {0xb9, 0x00, 0x2d, 0x31, 0x01, 0xff, 0xc9, 0x75, 0xfc};
        CHECK(pwrite(fd, loop, sizeof loop, 0) == sizeof loop);
        for (int round = 1; round <= ROUNDS; round++) {
            emit_return(writable + sizeof loop, first + round);
            if (round % WAYS == 0) CHECK(write(ready[1], &byte, 1) == 1);
            if (round % WAYS == 1) *word = round;
            if (round % WAYS == 2) CHECK(kill(getppid(), SIGUSR1) == 0);
            if (round % WAYS == 3) writable[ANNOUNCED_AT] = round;
            CHECK(read(done[0], &byte, 1) == 1);
        }
        return 0;
    }
    for (int round = 1; round <= ROUNDS; round++) {
        if (round % WAYS == 0) CHECK(read(ready[0], &byte, 1) == 1);
        while (round % WAYS == 1 && *word != round) {}
        while (round % WAYS == 2 && signals <= round / WAYS) {}
        while (round % WAYS == 3 && code[ANNOUNCED_AT] != round) {}
        unsigned leaf = 0;
        __asm__ volatile("cpuid" : "+a"(leaf) : : "rbx", "rcx", "rdx", "memory");  // serialise
        CHECK(call_code((void *)code) == first + round);
        CHECK(write(done[1], &byte, 1) == 1);
    }
    CHECK(wait_for(writer) == 0);

    // Once this view is writable, its stores must reach the file again.
    CHECK(mprotect((void *)code, PAGE, RWX) == 0);
    emit_return(code, first);
    CHECK(pread(fd, &byte, 1, 1) == 1 && byte == (char)first && call_code((void *)code) == first);
    SAY("%x", first);
}
