// Two threads take two locks in opposite orders, and the main thread waits for both.
#include <pthread.h>
#include <stdio.h>

static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_barrier_t both_hold_one;

static void *take_both(void *first) {
    pthread_mutex_lock(&locks[(long)first]);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(&locks[1 - (long)first]);
    return NULL;
}

int main(void) {
    pthread_t threads[2];
    puts("started");
    fflush(stdout);
    pthread_barrier_init(&both_hold_one, NULL, 2);
    for (long i = 0; i < 2; i++) pthread_create(&threads[i], NULL, take_both, (void *)i);
    for (long i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}
