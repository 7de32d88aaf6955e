// build: gcc -O2 -static
// needs: a hard limit of 8 MB or more on locked memory
// A small program that is not root may lock all its memory. The engine's must not count against the limit.
#include "guest.h"

int main(void) {
    CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 << 20, 8 << 20}) == 0);
    CHECK(geteuid() != 0 || setuid(65534) == 0);
    CHECK(mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
    SAY("locked");
}
