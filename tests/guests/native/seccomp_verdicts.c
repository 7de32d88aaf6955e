// build: gcc -O2 -pthread
// Filters stack, trap into a handler that answers for the kernel, bind other threads when asked,
// outlive execve, and kill one thread. The strict mode kills at the first other call.
#include "guest.h"
#include <linux/filter.h>
#include <linux/seccomp.h>

static long filter(int number, uint32_t verdict, int flags) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, verdict),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){LENGTH(rules), rules});
}

static int fails_with(int number, int error) {
    return syscall(number) == -1 && errno == error;
}

HANDLER(answer) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(info->si_syscall == SYS_getppid && info->si_errno == 7 && registers[REG_RAX] == SYS_getppid);
    CHECK((greg_t)info->si_call_addr == registers[REG_RIP]);
    registers[REG_RAX] = 4242;
}

static pthread_barrier_t step;

THREAD(other) {
    pthread_barrier_wait(&step);
    CHECK(fails_with(SYS_getgid, EDOM) && prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1);
    CHECK(filter(SYS_getegid, SECCOMP_RET_KILL_THREAD, 0) == 0);
    pthread_barrier_wait(&step);
    pthread_barrier_wait(&step);
    syscall(SYS_getegid);
    _exit(1);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        CHECK(fails_with(SYS_getgid, ERANGE));
        SAY("still bound");
        return 0;
    }
    pid_t child = checked_fork();
    if (child == 0) {
        // Under a container's filter there is no strict mode.
        if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) != 0)
            raise(SIGKILL);
        _exit(0);
    }
    CHECK(wait_for(child) == 128 + SIGKILL);

    pthread_barrier_init(&step, NULL, 2);
    pthread_t thread = spawn(other, 0);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(filter(SYS_getgid, SECCOMP_RET_ERRNO | EDOM, SECCOMP_FILTER_FLAG_TSYNC) == 0);
    pthread_barrier_wait(&step);
    pthread_barrier_wait(&step);
    CHECK(filter(SYS_getgid, SECCOMP_RET_ALLOW, SECCOMP_FILTER_FLAG_TSYNC) > 0 && syscall(SYS_getegid) >= 0);
    pthread_barrier_wait(&step);
    CHECK(pthread_join(thread, NULL) == 0);

    on_signal(SIGSYS, answer, 0);
    CHECK(filter(SYS_getppid, SECCOMP_RET_TRAP | 7, 0) == 0 && filter(SYS_getppid, SECCOMP_RET_ERRNO | 1, 0) == 0);
    CHECK(syscall(SYS_getppid) == 4242);
    CHECK(filter(SYS_getgid, SECCOMP_RET_ERRNO | ERANGE, 0) == 0);
    CHECK(execl("/proc/self/exe", argv[0], "again", NULL) == 0);
}
