// build: gcc -O2
// A program maps many small files and reads each once. It still sees a later write to any of them,
// at once.
#include "guest.h"

enum { FILES = 200 };

static int open_number(int number, int flags) {
    char name[16];
    snprintf(name, sizeof name, "file%d", number);
    int fd = open(name, flags, 0600);
    CHECK(fd >= 0);
    return fd;
}

static void put(int number, uint64_t value) {
    int fd = open_number(number, O_WRONLY | O_CREAT);
    CHECK(write(fd, &value, sizeof value) == sizeof value && close(fd) == 0);
}

int main(void) {
    volatile uint64_t *mapped[FILES], base = random64();
    for (int at = 0; at < FILES; at++)
        put(at, base + at);
    usleep(50000); // A file that has just changed is watched in another way.
    for (int at = 0; at < FILES; at++) {
        int fd = open_number(at, O_RDONLY);
        mapped[at] = (uint64_t *)map(PAGE, PROT_READ, MAP_PRIVATE, fd);
        CHECK(close(fd) == 0 && *mapped[at] == base + at);
    }
    for (int at = FILES - 1; at >= 0; at--) {
        put(at, ~base + at);
        CHECK(*mapped[at] == ~base + at);
    }
    SAY("saw %d changes", FILES);
}
