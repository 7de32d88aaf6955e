// build: gcc -O2
// A recorder may store what is read again only once, and fill small mappings before they are used.
// The program still sees each change to the file, and a fault past its end.
#include "guest.h"

enum { SIZE = 100000, MAPPINGS = 200 };
static uint8_t contents[SIZE], buffer[SIZE + 64];
static sigjmp_buf after_fault;

HANDLER(on_fault) { siglongjmp(after_fault, 1); }

static void change(int file, size_t at) {
    contents[at]++;
    CHECK(pwrite(file, contents + at, 1, at) == 1);
}

static void read_again(int file) {
    for (int round = 0; round < 12; round++) {
        if (round % 4 == 3)
            change(file, 1001 + round);
        memset(buffer, 0x55, sizeof buffer);
        CHECK(pread(file, buffer + round + 1, SIZE, 0) == SIZE);
        CHECK(buffer[round] == 0x55 && buffer[round + 1 + SIZE] == 0x55);
        SAY("%016lx", hash_bytes(buffer, sizeof buffer));
        CHECK(memcmp(buffer + round + 1, contents, SIZE) == 0);
    }
}

static void map_again(int file) {
    uint64_t hash = 0;
    for (int round = 0; round < MAPPINGS; round++) {
        volatile uint8_t *page = map(PAGE, PROT_READ, MAP_PRIVATE, file);
        if (round % 7 == 6)
            change(file, round);
        CHECK(memcmp((void *)page, contents, PAGE) == 0);
        hash = mix(hash, page[round]);
        CHECK(munmap((void *)page, PAGE) == 0);
    }
    SAY("%016lx", hash);
}

static void map_past_the_end(int file) {
    CHECK(ftruncate(file, 10) == 0);
    volatile uint8_t *pages = map(2 * PAGE, PROT_READ, MAP_PRIVATE, file);
    CHECK(pages[9] == contents[9] && pages[10] == 0);
    on_signal(SIGBUS, on_fault, 0);
    if (sigsetjmp(after_fault, 1) == 0)
        CHECK((pages[PAGE], 0));
    SAY("a fault past the end");
}

int main(void) {
    int file = create_file("data", SIZE);
    fill_random(contents, SIZE);
    CHECK(pwrite(file, contents, SIZE, 0) == SIZE);
    read_again(file);
    map_again(file);
    map_past_the_end(file);
}
