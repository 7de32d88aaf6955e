// Thread 1 waits for a mutex that thread 0 holds; thread 0 then waits for thread 1 to end.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *contend(void *unused) {
    pthread_mutex_lock(&lock);
    usleep(200000);
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_mutex_lock(&lock);
    pthread_create(&thread, 0, contend, 0);
    while (*(volatile int *)&lock != 2)
        usleep(1000);
    usleep(200000);
    pthread_mutex_unlock(&lock);
    pthread_join(thread, 0);
    printf("%p", (void *)&lock);
}
