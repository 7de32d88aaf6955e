// build: gcc -O2
// needs: user namespaces
// A file on a noexec mount cannot be mapped as code. JITs and loaders try it, to pick a directory.
#include "guest.h"
#include "namespaces.h"
#include <sys/mount.h>

int main(void) {
    enter_own_namespaces();
    CHECK(mkdir("data", 0700) == 0 && mount("none", "data", "tmpfs", MS_NOEXEC, NULL) == 0);
    int file = create_file("data/file", PAGE);
    CHECK(mmap(NULL, PAGE, RX, MAP_PRIVATE, file, 0) == MAP_FAILED && errno == EPERM);
    CHECK(mprotect(map(PAGE, PROT_READ, MAP_PRIVATE, file), PAGE, RX) < 0 && errno == EACCES);
    SAY("refused twice");
}
