// build: gcc -O2
// A child asks to be traced while its parent already waits, and is killed. One wait reports it.
#include "guest.h"

#include <sys/ptrace.h>

int main(void) {
    // On one CPU and with this policy, the parent seldom runs before the child is dead.
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    CHECK(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}) == 0);
    for (int round = 0; round < 20; round++) {
        pid_t child = checked_fork();
        if (child == 0) {
            usleep(2000);
            CHECK(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
            kill(getpid(), SIGKILL);
        }
        CHECK(wait_for(child) == 128 + SIGKILL);
        CHECK(waitpid(-1, 0, WNOHANG) == -1 && errno == ECHILD);
    }
    SAY("reported once");
}
