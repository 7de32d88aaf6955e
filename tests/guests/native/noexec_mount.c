// build: gcc -O2
// needs: user namespaces
// A file on a noexec mount cannot be mapped as code. JITs and loaders try it, to pick a directory.
#include "guest.h"
#include <sys/mount.h>

static void put(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_CREAT, 0700);
    CHECK(file >= 0 && write(file, text, strlen(text)) > 0 && close(file) == 0);
}

// Mounts made from here on are seen by this process and its children only.
static void enter_own_namespaces(void) {
    char user[32], group[32];
    sprintf(user, "0 %d 1", geteuid());
    sprintf(group, "0 %d 1", getegid());
    CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0);
    put("/proc/self/setgroups", "deny");
    put("/proc/self/uid_map", user);
    put("/proc/self/gid_map", group);
}

int main(void) {
    enter_own_namespaces();
    CHECK(mkdir("data", 0700) == 0 && mount("none", "data", "tmpfs", MS_NOEXEC, NULL) == 0);
    int file = create_file("data/file", PAGE);
    CHECK(mmap(NULL, PAGE, RX, MAP_PRIVATE, file, 0) == MAP_FAILED && errno == EPERM);
    CHECK(mprotect(map(PAGE, PROT_READ, MAP_PRIVATE, file), PAGE, RX) < 0 && errno == EACCES);
    SAY("refused twice");
}
