// For the guests that mount something.
#ifndef NAMESPACES_H
#define NAMESPACES_H

#include "guest.h"

static inline void put(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_CREAT, 0700);
    CHECK(file >= 0 && write(file, text, strlen(text)) > 0 && close(file) == 0);
}

// Mounts made from here on are seen by this process and its children only.
static inline void enter_own_namespaces(void) {
    char user[32], group[32];
    sprintf(user, "0 %d 1", geteuid());
    sprintf(group, "0 %d 1", getegid());
    CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0);
    put("/proc/self/setgroups", "deny");
    put("/proc/self/uid_map", user);
    put("/proc/self/gid_map", group);
}

#endif
