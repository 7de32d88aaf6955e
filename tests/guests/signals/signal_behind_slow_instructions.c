// build: gcc -O2
// A signal must not wait for a number of instructions: each turn of this loop has few, and takes
// milliseconds. The fast loop before it makes a recorder expect otherwise.
#include "guest.h"

enum { SIZE = 32 << 20, PATIENCE = 500 };
static volatile int has_rung;

HANDLER(ring) { has_rung = 1; }

int main(void) {
    char *memory = mmap(NULL, SIZE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct sigaction action = {.sa_sigaction = ring, .sa_flags = SA_SIGINFO};
    CHECK(memory != MAP_FAILED && sigaction(SIGALRM, &action, NULL) == 0);
    for (int round = 0; round < 4; round++) {
        for (volatile int spins = 0; spins < 20000000; spins++) {}
        int turns = has_rung = 0;
        ualarm(10000, 0);
        while (!has_rung) {
            char *to = memory;
            size_t length = SIZE;
            __asm__ volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(turns) : "memory");
            CHECK(++turns < PATIENCE);
        }
        SAY("rang after %d turns", turns);
    }
}
