// build: gcc -O2
// needs: user namespaces and Linux 6.7
// binfmt_misc runs jars, Wine's programs and those of other CPUs through an interpreter.
// The rule is registered in a namespace of the guest's own.
#include "guest.h"
#include "namespaces.h"
#include <sys/mount.h>

int main(void) {
    enter_own_namespaces();
    CHECK(mkdir("rules", 0700) == 0 && mount("none", "rules", "binfmt_misc", 0, NULL) == 0);
    put("rules/register", ":note:M::NOTE::/bin/cat:");
    put("note", "NOTE that prints itself\n");
    CHECK(execl("./note", "note", NULL) == 0);
}
