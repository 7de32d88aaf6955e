// build: gcc -O2 -pthread
// A task with its own table of descriptors points descriptor 1 elsewhere, and one that shares the
// table of another process does so for both. Only what reaches the first stdout is output.
#include "guest.h"

enum { CLOSE_RANGE_UNSHARE_FLAG = 2 };

static void write_to_a_file(void) {
    CHECK(dup2(create_file("private", 0), 1) == 1);
    SAY("this is no output");
}

THREAD(unshares) {
    CHECK(arg ? syscall(SYS_close_range, 900, 901, CLOSE_RANGE_UNSHARE_FLAG) == 0 : unshare(CLONE_FILES) == 0);
    write_to_a_file();
    return NULL;
}

int main(void) {
    for (intptr_t way = 0; way < 2; way++) {
        join(spawn(unshares, way));
        SAY("still stdout %lx", random64());
    }
    int stdout_again = dup(1);
    pid_t child = syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
    if (child == 0)
        write_to_a_file(), _exit(0);
    CHECK(wait_for(child) == 0);
    SAY("nor is this");
    CHECK(dup2(stdout_again, 1) == 1);
    SAY("stdout again %lx", random64());
}
