// build: gcc -O2 -pthread
// A child dies of SIGKILL while one thread holds several robust mutexes in shared memory, and its
// other threads wait for some of them. The parent must get them all.
#include "guest.h"

static struct { pthread_mutex_t locks[5]; volatile int is_holding; } *shared;

THREAD(contend) {
    pthread_mutex_lock(&shared->locks[(intptr_t)arg]);
    return NULL;
}

int main(void) {
    shared = (void *)map(PAGE, RW, MAP_SHARED, -1);
    for (int i = 0; i < LENGTH(shared->locks); i++)
        init_shared_mutex(&shared->locks[i], PTHREAD_PRIO_NONE);

    pid_t child = checked_fork();
    if (child == 0) {
        for (int i = 0; i < LENGTH(shared->locks); i++)
            CHECK(pthread_mutex_lock(&shared->locks[i]) == 0);
        shared->is_holding = 1;
        spawn(contend, 1);
        spawn(contend, 3);
        usleep(50000);
        raise(SIGKILL);
    }
    CHECK(wait_for(child) == 128 + SIGKILL && shared->is_holding);
    for (int i = 0; i < LENGTH(shared->locks); i++)
        CHECK(pthread_mutex_trylock(&shared->locks[i]) == EOWNERDEAD);
    SAY("child %d left all its locks", child);
}
