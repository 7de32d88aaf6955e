// Loses 1,001 + 2,000 + 3,000 + 4,000 bytes, and keeps the rest. It calls any allocator that it is linked with.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

void *mallocx(size_t, int) __attribute__((weak)), sdallocx(void *, size_t, int) __attribute__((weak));
void *tc_malloc(size_t) __attribute__((weak)), tc_free_sized(void *, size_t) __attribute__((weak));
void *mi_zalloc(size_t) __attribute__((weak)), mi_free(void *) __attribute__((weak));

static void **volatile kept, *volatile arena;

static inline __attribute__((always_inline)) void *wrapper(size_t size) { return malloc(size); }

void keeps(void) {
    kept = malloc(64);
    kept[3] = (char *)wrapper(500) + 8;
    arena = sbrk(50 << 20);
}

void loses(void) {
    void **one = malloc(2000), **other = malloc(3000);
    *one = other, *other = one;
    void *volatile last = malloc(1001);
}

void *loses_in_thread(void *unused) {
    void *volatile lost = malloc(4000);
    return unused;
}

void churns(void) {
    for (int round = 0; round < 100; round++)
        if (mallocx)
            sdallocx(mallocx(700, 0), 700, 0);
        else if (tc_malloc)
            tc_free_sized(tc_malloc(700), 700);
        else if (mi_zalloc)
            mi_free(mi_zalloc(700));
        else
            free(malloc(700));
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, loses_in_thread, 0);
    pthread_join(thread, 0);
    keeps();
    churns();
    loses();
}
