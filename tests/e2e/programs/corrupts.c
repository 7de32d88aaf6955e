// A second thread clears a pointer, and the first follows it much later.
#include <pthread.h>
#include <stdlib.h>

static int answer = 42;
int *volatile pointer = &answer;

static void spin(long rounds) {
    for (volatile long round = 0; round < rounds; round++) {
    }
}

static double halve(double value) {
    return value / 2;
}

static void *corrupt(void *unused) {
    halve(5.0);
    pointer = 0;
    return unused;
}

int main(int count, char **arguments) {
    long rounds = count > 1 ? atol(arguments[1]) : 1000000;
    pthread_t thread;
    spin(rounds);
    pthread_create(&thread, 0, corrupt, 0);
    pthread_join(thread, 0);
    spin(rounds);
    return *pointer;
}
