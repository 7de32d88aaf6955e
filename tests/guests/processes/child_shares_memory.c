// build: gcc -O2
// A child made with CLONE_VM alone runs beside its parent in the same memory. It may exit, execute a
// program, or be killed in the middle of its work.
#include "guest.h"
#include <linux/futex.h>

static volatile uint64_t counter, turn;
static char stack[1 << 16] __attribute__((aligned(16)));

static int take_turns(void *arg UNUSED) {
    for (int round = 0; round < 20; round++, turn = 0) {
        while (turn == 0)
            counter++;
    }
    return 3;
}

static int execute(void *arg UNUSED) {
    return execl("/bin/sh", "sh", "-c", "exit 4", NULL);
}

static int spin(void *arg UNUSED) {
    for (;;)
        counter = counter * 3 + 1, turn = 1;
    return 0;
}

static pid_t start(int (*body)(void *), pid_t *cleared) {
    int flags = CLONE_VM | CLONE_CHILD_CLEARTID | SIGCHLD;
    pid_t child = clone(body, stack + sizeof stack, flags, NULL, NULL, NULL, cleared);
    CHECK(child > 0);
    return child;
}

int main(void) {
    static pid_t alive = 1;
    pid_t child = start(take_turns, &alive);
    for (int round = 0; round < 20; round++) {
        for (turn = 1; turn == 1;)
            sched_yield();
    }
    while (__atomic_load_n(&alive, __ATOMIC_ACQUIRE))
        syscall(SYS_futex, &alive, FUTEX_WAIT, 1, NULL, NULL, 0);
    CHECK(wait_for(child) == 3 && wait_for(start(execute, NULL)) == 4);

    // A third process sends the signal, so that it can come during the child's own turn.
    for (child = start(spin, NULL); turn == 0;)
        sched_yield();
    pid_t killer = checked_fork();
    if (killer == 0)
        _exit(usleep(20000) || kill(child, SIGKILL));
    CHECK(wait_for(child) == 128 + SIGKILL && wait_for(killer) == 0);
    SAY("%016lx", counter);
}
