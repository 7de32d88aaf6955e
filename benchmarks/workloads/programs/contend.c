// Four threads that fight over memory: contend lock|false-sharing ROUNDS
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 4, PRIVATE_STEPS = 40 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile unsigned long sums[THREADS];
static long rounds;
static int uses_lock;

static void *work(void *argument) {
    unsigned long own = (unsigned long)argument, value = own + 1;
    for (long round = 0; round < rounds; round++) {
        for (int step = 0; step < PRIVATE_STEPS; step++)
            value = value * 6364136223846793005ul + (value >> 33);
        if (uses_lock)
            pthread_mutex_lock(&mutex), sums[0] += value, pthread_mutex_unlock(&mutex);
        else
            sums[own] += value;
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: contend lock|false-sharing ROUNDS");
    uses_lock = !strcmp(argv[1], "lock"), rounds = atol(argv[2]);
    pthread_t threads[THREADS];
    for (long number = 0; number < THREADS; number++)
        if (pthread_create(&threads[number], 0, work, (void *)number))
            errx(1, "thread %ld", number);
    for (int number = 0; number < THREADS; number++)
        pthread_join(threads[number], 0);
    printf("%lu\n", sums[0] + sums[1] + sums[2] + sums[3]);
}
