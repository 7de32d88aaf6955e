// build: gcc -O2
// A process whose memory another uses, or that a tracer stops for a moment, goes on with the call
// that it is in: a sleep keeps its deadline, a write stays whole, and a real signal still ends a wait.
#include "guest.h"
#include <sys/ptrace.h>

enum { SIZE = 1 << 20 };
static volatile long word;
static int channel[2], ready[2], resumed[2];

HANDLER(nothing) {}

static void disturb(pid_t child) {
    int status;
    long value = 1;
    struct iovec here = {&value, sizeof value}, there = {(void *)&word, sizeof word};
    process_vm_writev(child, &here, 1, &there, 1, 0);
    if (ptrace(PTRACE_SEIZE, child, 0, 0) == 0 && ptrace(PTRACE_INTERRUPT, child, 0, 0) == 0) {
        CHECK(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
        int sig = status >> 16 ? 0 : WSTOPSIG(status);
        CHECK(ptrace(PTRACE_DETACH, child, 0, sig) == 0);
    }
}

int main(void) {
    static char bytes[SIZE];
    CHECK(pipe(channel) == 0 && pipe(ready) == 0 && pipe(resumed) == 0);
    pid_t child = checked_fork();
    if (child == 0) {
        die_with_parent();
        uint64_t start = now_ns();
        CHECK(poll(NULL, 0, 100) == 0 && usleep(100000) == 0 && now_ns() - start >= 200000000);
        on_signal(SIGALRM, nothing, 0);
        set_alarm(50000, 50000);
        CHECK(read(channel[0], bytes, 1) == -1 && errno == EINTR);
        set_alarm(0, 0);
        CHECK(write(ready[1], "x", 1) == 1 && read(resumed[0], bytes, 1) == 1);
        CHECK(write(channel[1], bytes, SIZE) == SIZE && word == 1);
        _exit(0);
    }
    // If each disturbance began the sleep anew, it would never end.
    for (char go; poll(&(struct pollfd){ready[0], POLLIN, 0}, 1, 3) == 0 || read(ready[0], &go, 1) < 0;)
        disturb(child);
    CHECK(write(resumed[1], "x", 1) == 1);
    for (long got = 0, value = 1; got < SIZE; got += read(channel[0], bytes, SIZE)) {
        struct iovec here = {&value, sizeof value}, there = {(void *)&word, sizeof word};
        process_vm_writev(child, &here, 1, &there, 1, 0);
    }
    CHECK(wait_for(child) == 0);
    SAY("undisturbed");
}
