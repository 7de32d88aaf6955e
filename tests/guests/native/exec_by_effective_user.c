// build: gcc -O2
// needs: root
// The effective user decides whether a program may be executed, not the real one.
#include "guest.h"
#include <sys/sendfile.h>

enum { NOBODY = 65534, REFUSED = 13 };

static void copy_self(const char *name, mode_t mode) {
    int from = open("/proc/self/exe", O_RDONLY), to = create_file(name, 0);
    CHECK(from >= 0 && fchmod(to, mode) == 0);
    while (sendfile(to, from, NULL, 1 << 20) > 0) {
    }
    CHECK(close(from) == 0 && close(to) == 0);
}

static int run_as(uid_t real, uid_t effective) {
    pid_t child = checked_fork();
    if (child == 0) {
        CHECK(setresuid(real, effective, 0) == 0);
        execl("./private", "private", "child", NULL);
        CHECK(errno == EACCES);
        _exit(REFUSED);
    }
    return wait_for(child);
}

int main(int argc, char **argv UNUSED) {
    if (argc > 1)
        return 0;
    CHECK(mkdir("open", 0755) == 0 && chmod("open", 0755) == 0 && chdir("open") == 0);
    copy_self("private", 0700);
    int as_root = run_as(NOBODY, 0), as_nobody = run_as(0, NOBODY);
    dprintf(2, "effective root: %d, effective nobody: %d\n", as_root, as_nobody);
    CHECK(as_root == 0 && as_nobody == REFUSED);
}
