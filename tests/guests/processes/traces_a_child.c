// build: gcc -O2
// What a debugger and strace do: stops at calls, signals, a breakpoint and single steps, changes to
// registers and code, and following a fork, a vfork and an execve.
#include "guest.h"
#include <sys/ptrace.h>
#include <sys/user.h>

static pid_t child;
static volatile int handled;
static struct user_regs_struct registers;

NOINLINE static long twice(long value) {
    return 2 * value;
}

HANDLER(count) {
    handled++;
}

static int resume(int request, int sig) {
    int status;
    CHECK(ptrace(request, child, 0, sig) == 0 && waitpid(child, &status, 0) == child);
    if (WIFSTOPPED(status))
        CHECK(ptrace(PTRACE_GETREGS, child, 0, &registers) == 0);
    return WIFSTOPPED(status) ? status >> 8 : -status;
}

static void run_child(void) {
    on_signal(SIGUSR1, count, 0);
    CHECK(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0 && raise(SIGSTOP) == 0);
    CHECK(syscall(SYS_getppid) == 4242 && twice(1) == 42);
    CHECK(raise(SIGUSR1) == 0 && raise(SIGTERM) == 0 && raise(SIGWINCH) == 0 && handled == 2);
    for (int shares = 0; shares < 2; shares++) {
        pid_t grandchild = shares ? vfork() : fork();
        if (grandchild == 0)
            _exit(7);
        CHECK(wait_for(grandchild) == 7);
    }
    execl("/bin/sh", "sh", "-c", "exit 5", NULL);
}

static void change_a_result(void) {
    do
        CHECK(resume(PTRACE_SYSCALL, 0) == (SIGTRAP | 0x80));
    while (registers.orig_rax != SYS_getppid);
    CHECK((long)registers.rax == -ENOSYS && resume(PTRACE_SYSCALL, 0) == (SIGTRAP | 0x80));
    CHECK((pid_t)registers.rax == getpid());
    CHECK(ptrace(PTRACE_POKEUSER, child, 80, 4242) == 0);
}

static void break_and_step(void) {
    long code = ptrace(PTRACE_PEEKTEXT, child, twice, 0);
    CHECK(code == *(long *)twice && ptrace(PTRACE_POKETEXT, child, twice, code & ~0xff | 0xcc) == 0);
    CHECK(resume(PTRACE_CONT, 0) == SIGTRAP && registers.rip == (uintptr_t)twice + 1);
    registers.rip--;
    registers.rdi = 21;
    CHECK(ptrace(PTRACE_SETREGS, child, 0, &registers) == 0);
    CHECK(ptrace(PTRACE_POKETEXT, child, twice, code) == 0);
    uintptr_t caller = ptrace(PTRACE_PEEKDATA, child, registers.rsp, 0);
    for (int steps = 0; registers.rip != caller; steps++)
        CHECK(steps < 5 && resume(PTRACE_SINGLESTEP, 0) == SIGTRAP);
}

static void follow(int event) {
    unsigned long grandchild;
    int status, stop;
    while ((stop = resume(PTRACE_CONT, 0)) == SIGCHLD) {}
    CHECK(stop == (SIGTRAP | event << 8) && ptrace(PTRACE_GETEVENTMSG, child, 0, &grandchild) == 0);
    CHECK(waitpid(grandchild, &status, __WALL) > 0 && WSTOPSIG(status) == SIGSTOP);
    CHECK(ptrace(PTRACE_CONT, grandchild, 0, 0) == 0);
    CHECK(waitpid(grandchild, &status, __WALL) > 0 && status == 7 << 8);
}

int main(void) {
    int status, stop;
    if ((child = checked_fork()) == 0)
        run_child();
    CHECK(waitpid(child, &status, 0) == child && WSTOPSIG(status) == SIGSTOP);
    int options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK;
    CHECK(ptrace(PTRACE_SETOPTIONS, child, 0, options | PTRACE_O_EXITKILL) == 0);
    change_a_result();
    break_and_step();
    CHECK(resume(PTRACE_CONT, 0) == SIGUSR1);
    CHECK(resume(PTRACE_SINGLESTEP, SIGUSR1) == SIGTRAP && registers.rip == (uintptr_t)count);
    CHECK(resume(PTRACE_CONT, 0) == SIGTERM && resume(PTRACE_CONT, SIGUSR1) == SIGWINCH);
    follow(PTRACE_EVENT_FORK);
    follow(PTRACE_EVENT_VFORK);
    while ((stop = resume(PTRACE_CONT, 0)) == SIGCHLD) {}
    CHECK(stop == SIGTRAP && registers.orig_rax == SYS_execve);
    CHECK(resume(PTRACE_CONT, 0) == -(5 << 8));
    SAY("traced");
}
