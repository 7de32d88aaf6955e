// build: gcc -O1
// A traced child stops for each signal that it sends itself, and one that was stopped already can be
// asked at once after an attach.
#include "guest.h"
#include <sys/ptrace.h>

int main(void) {
    int status;
    for (int sig = 1; sig < 32; sig++) {
        pid_t child = checked_fork();
        if (!child)
            _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) || kill(getpid(), sig));
        CHECK(waitpid(child, &status, 0) == child);
        if (sig == SIGKILL)
            continue;
        CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == sig && ptrace(PTRACE_CONT, child, 0, 0) == 0);
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    pid_t child = checked_fork();
    if (!child)
        _exit(raise(SIGSTOP));
    CHECK(waitpid(child, &status, WUNTRACED) == child && ptrace(PTRACE_ATTACH, child, 0, 0) == 0);
    CHECK(ptrace(PTRACE_GETREGS, child, 0, (long[27]){0}) == 0);
    CHECK(kill(child, SIGKILL) == 0);
    SAY("stopped for each");
}
