// build: gcc -O2
// A reader maps a database shared and read-only, long after its last change. Another process
// changes one page and ends. The reader must see that at once, as LMDB's readers rely on.
#include "guest.h"

enum { PAGES = 256, WORDS = PAGE / 8 };

static void commit(int fd, uint64_t version) {
    for (long page = 0; page < PAGES; page++)
        CHECK(pwrite(fd, &version, sizeof version, page * PAGE) == sizeof version);
}

static int pages_at(volatile uint64_t *table, uint64_t version) {
    int count = 0;
    for (long page = 0; page < PAGES; page++)
        count += table[page * WORDS] == version;
    return count;
}

int main(void) {
    int writable = create_file("table", PAGES * PAGE), readable = open("table", O_RDONLY);
    commit(writable, 1);
    CHECK(fsync(writable) == 0);  // it now looks as if it will stay as it is
    usleep(50000);

    volatile uint64_t *table = (uint64_t *)map(PAGES * PAGE, PROT_READ, MAP_SHARED, readable);
    CHECK(pages_at(table, 1) == PAGES);
    pid_t writer = checked_fork();
    if (writer == 0) {
        CHECK(munmap((void *)table, PAGES * PAGE) == 0);
        uint64_t version = 2;
        CHECK(pwrite(writable, &version, sizeof version, PAGES / 2 * PAGE) == sizeof version);
        _exit(0);
    }
    CHECK(wait_for(writer) == 0);
    CHECK(pages_at(table, 2) == 1);
    SAY("the commit is seen");
}
