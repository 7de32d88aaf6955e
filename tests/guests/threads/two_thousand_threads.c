// build: gcc -O2
// All are alive at once, and the order in which they take the lock is the schedule's to decide.
#include "guest.h"

enum { THREADS = 2000 };
static pthread_barrier_t all_born;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t order, sum;

THREAD(sign) {
    pthread_barrier_wait(&all_born);
    pthread_mutex_lock(&lock);
    order = order * 31 + (uintptr_t)arg;
    sum += (uintptr_t)arg;
    pthread_mutex_unlock(&lock);
    return NULL;
}

int main(void) {
    static pthread_t threads[THREADS];
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 64 << 10) == 0);
    CHECK(pthread_barrier_init(&all_born, NULL, THREADS) == 0);
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], &small, sign, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(sum == THREADS * (THREADS - 1) / 2);
    SAY("order %lx", order);
}
