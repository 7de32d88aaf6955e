// Nearly all the time is the kernel's, in the page faults that touch takes.
#include <sys/mman.h>

enum { PAGE = 4096, SIZE = 256 * PAGE };

__attribute__((noipa)) void touch(char *pages) {
    for (int at = 0; at < SIZE; at += PAGE)
        pages[at] = 1;
}

int main(void) {
    for (int round = 0; round < 1000; round++) {
        char *pages = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        touch(pages);
        munmap(pages, SIZE);
    }
}
