// build: gcc -O2
// MADV_DONTNEED fails at the first locked page, but has by then dropped the pages before it.
#include "guest.h"

int main(void) {
    enum { PAGES = 7 };
    uint8_t *pages = map(PAGES * PAGE, RW, MAP_PRIVATE, -1);
    for (int locked = 0; locked < PAGES; locked++) {
        memset(pages, 1, PAGES * PAGE);
        CHECK(mlock(pages + locked * PAGE, PAGE) == 0);
        CHECK(madvise(pages, PAGES * PAGE, MADV_DONTNEED) == -1 && errno == EINVAL);
        for (int i = 0; i < PAGES; i++)
            CHECK(pages[i * PAGE] == (i >= locked));
        CHECK(munlock(pages + locked * PAGE, PAGE) == 0);
        SAY("%016lx", hash_bytes(pages, PAGES * PAGE));
    }
}
