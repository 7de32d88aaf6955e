// build: gcc -O2
// Process 1 of a namespace survives the signals that it has no handler for, but not a real fault.
// /proc knows it by its outer number, and must still show its own mappings.
#include "guest.h"

static void be_first(int fault) {
    static char maps[1 << 16];
    CHECK(getpid() == 1 && kill(1, SIGTERM) == 0 && raise(SIGSEGV) == 0);
    CHECK(read(open("/proc/self/maps", O_RDONLY), maps, sizeof maps - 1) > 0);
    CHECK(!strstr(maps, "memfd:"));
    SAY("still here");
    if (fault == SIGILL)
        __builtin_trap();
    if (fault == SIGFPE)
        __asm__ volatile("div %0" : : "r"(0L) : "rax", "rdx");
    *(volatile char *)map(PAGE, PROT_NONE, MAP_PRIVATE, -1) = 1;
}

int main(void) {
    const int faults[] = {SIGSEGV, SIGILL, SIGFPE};
    for (int i = 0; i < LENGTH(faults); i++) {
        long child = syscall(SYS_clone, CLONE_NEWUSER | CLONE_NEWPID | SIGCHLD, 0L, 0L, 0L, 0L);
        if (child == 0)
            be_first(faults[i]);
        if (child < 0)
            SAY("no namespaces here");
        else
            CHECK(wait_for(child) == 128 + faults[i]);
    }
}
