// Each function allocates, frees and leaks known amounts.
#include <cstdlib>
#include <sys/mman.h>

void churns() {
    for (int run = 0; run < 100; run++)
        free(malloc(1000));
}

void leaks() {
    for (int run = 0; run < 3; run++)
        new char[111];
}

void grows() { free(realloc(calloc(10, 10), 8 << 20)); }

void aligns() {
    void *freed;
    if (posix_memalign(&freed, 64, 640) == 0)
        free(freed);
}

void maps() {
    char *pages = (char *)mmap(0, 5 * 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(pages + 4096, 2 * 4096);
}

int main() {
    churns();
    leaks();
    grows();
    aligns();
    maps();
}
