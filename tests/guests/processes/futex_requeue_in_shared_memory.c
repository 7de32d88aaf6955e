// build: gcc -O2
// `futex_requeue` names its two words inside an array. Here it moves a child from one word of shared
// memory to another. A kernel before 6.7 lacks the call.
#include "guest.h"
#include <linux/futex.h>

enum { FUTEX_REQUEUE_CALL = 456, WORD_OF_32_BITS = 2 };

int main(void) {
    uint32_t *words = (void *)map(PAGE, RW, MAP_SHARED, -1);
    words[0] = 7;
    pid_t child = checked_fork();
    if (child == 0) {
        die_with_parent();
        _exit(syscall(SYS_futex, words, FUTEX_WAIT, 7, NULL));
    }
    uint64_t both[2][3] = {{7, (uintptr_t)words, WORD_OF_32_BITS}, {0, (uintptr_t)(words + 1), WORD_OF_32_BITS}};
    long moved;
    while ((moved = syscall(FUTEX_REQUEUE_CALL, both, 0, 0, 1)) == 0)
        usleep(1000);
    if (moved < 0 && errno == ENOSYS)
        return 0;
    CHECK(moved == 1 && syscall(SYS_futex, words + 1, FUTEX_WAKE, 1) == 1 && wait_for(child) == 0);
    SAY("child %d was moved", child);
}
