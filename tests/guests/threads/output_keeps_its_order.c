// build: gcc -O2 -pthread
// A thread's write can be done long before the thread has its turn back. Another's write must not
// overtake it in the log.
#include "guest.h"

THREAD(talker) {
    for (int line = 0; line < 500; line++) {
        dprintf(1, "%d %d\n", gettid(), line);
        for (volatile int work = 0; work < 2000; work++) {}
    }
    return NULL;
}

int main(void) {
    pthread_t threads[4];
    for (int index = 0; index < 4; index++) threads[index] = spawn(talker, 0);
    for (int index = 0; index < 4; index++) join(threads[index]);
}
