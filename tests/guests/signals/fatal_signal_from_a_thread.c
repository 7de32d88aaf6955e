// build: gcc -O2 -pthread
// A thread that sends its own process a fatal signal gets no further, whichever thread the kernel
// picks to take the signal. Cleanup handlers end this way, so that the parent sees the cause.
#include "guest.h"

THREAD(resign) {
    kill(arg ? 0 : getpid(), SIGTERM);
    _exit(1);
}

int main(void) {
    for (int round = 0; round < 20; round++) {
        pid_t child = checked_fork();
        if (child == 0) {
            CHECK(setpgid(0, 0) == 0);
            join(spawn(resign, round % 2));
        }
        CHECK(wait_for(child) == 128 + SIGTERM);
    }
    SAY("all were killed");
}
