// Two threads keep rewriting a heap, a shared page and a file's mapping for ARGV[1] seconds of CPU time.
// They print what they read, so a replay from a wrong state prints something else.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { WORDS = 1 << 16 };
unsigned long *heap, *shared, rounds, written_once;
unsigned char *file;
double seconds;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void *churn(void *unused) {
    for (double scale = 1.5; clock() < seconds * CLOCKS_PER_SEC; scale += 0.25) {
        pthread_mutex_lock(&lock);
        unsigned long sum = *shared + file[rounds % 8192]++ + written_once;
        for (int step = 0; step < 1 << 20; step++) sum = heap[sum % WORDS] += sum * 31 + step;
        *shared = sum;
        printf("round %lu: %lx %f\n", rounds++, sum, scale);
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    seconds = atof(argv[1]);
    heap = calloc(WORDS, sizeof *heap);
    shared = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    file = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE, open(argv[0], O_RDONLY), 0);
    written_once = 42;
    if (fork() == 0) _exit(0);
    pthread_t other;
    pthread_create(&other, 0, churn, 0);
    churn(0);
    pthread_join(other, 0);
    if (argc > 2) abort();
}
