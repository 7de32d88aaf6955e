// build: gcc -O2 -pthread
// Threads that never block are running in /proc, however many there are. Test suites wait for an S
// there to learn that a thread has blocked.
#include "guest.h"

enum { THREADS = 4 };
static _Atomic pid_t ids[THREADS];
static _Atomic int done;

static void *spin(void *id) {
    *(_Atomic pid_t *)id = gettid();
    while (!done) {
    }
    return 0;
}

static void *sleep_for_good(void *id) {
    *(_Atomic pid_t *)id = gettid();
    pause();
    return 0;
}

static char state_of(pid_t id) {
    char path[64], text[512] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", id);
    int fd = open(path, O_RDONLY);
    CHECK(read(fd, text, sizeof text - 1) > 0 && close(fd) == 0);
    return strrchr(text, ')')[2];
}

int main(void) {
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++) {
        CHECK(pthread_create(&threads[at], 0, spin, (void *)&ids[at]) == 0);
        while (!ids[at])
            sched_yield();
    }
    for (int look = 0; look < 5 * THREADS; look++)
        CHECK(state_of(ids[look % THREADS]) != 'S');
    pthread_t sleeper;
    static _Atomic pid_t sleeper_id;
    CHECK(pthread_create(&sleeper, 0, sleep_for_good, (void *)&sleeper_id) == 0);
    while (!sleeper_id || state_of(sleeper_id) != 'S')
        usleep(1000);
    done = 1;
    for (int at = 0; at < THREADS; at++)
        CHECK(pthread_join(threads[at], 0) == 0);
    SAY("only the sleeper slept");
}
