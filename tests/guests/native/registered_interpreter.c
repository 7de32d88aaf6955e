// build: gcc -O2
// needs: user namespaces and Linux 6.7
// binfmt_misc runs jars, Wine's programs and those of other CPUs through an interpreter.
// The rule is registered in a namespace of the guest's own.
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
    CHECK(mkdir("rules", 0700) == 0 && mount("none", "rules", "binfmt_misc", 0, NULL) == 0);
    put("rules/register", ":note:M::NOTE::/bin/cat:");
    put("note", "NOTE that prints itself\n");
    CHECK(execl("./note", "note", NULL) == 0);
}
