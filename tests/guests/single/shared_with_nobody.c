// build: gcc -O2
// Anonymous shared memory that no other process has yet. It must run at the speed of private memory,
// or this takes many minutes, and still behave as shared memory does.
#include "guest.h"

static uint8_t *filled(int pages) {
    return memset(map(pages * PAGE, RW, MAP_SHARED, -1), 7, pages * PAGE);
}

static void is_fast(void) {
    volatile uint64_t *words = (void *)map(16 * PAGE, RW, MAP_SHARED, -1);
    fill_random((void *)words, PAGE);
    for (long turn = 0; turn < 300000000; turn++)
        words[turn % 8192] += turn;
    SAY("%016lx", hash_bytes((void *)words, 16 * PAGE));
}

// What is left of a mapping can grow, and then shows what was cut off.
static void keeps_what_is_cut_off(void) {
    uint8_t *shrunk = filled(2), *covered = filled(2), *parted = filled(2), *whole = filled(2);
    CHECK(mremap(shrunk, 2 * PAGE, PAGE, 0) == shrunk);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    CHECK(mmap(covered + PAGE, PAGE, RW, flags, -1, 0) == covered + PAGE);
    uint8_t *away = map(PAGE, PROT_NONE, MAP_PRIVATE, -1);
    CHECK(mremap(parted + PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, away) == away);
    uint8_t *firsts[] = {shrunk, covered, parted, whole};
    for (int at = 0; at < LENGTH(firsts); at++) {
        uint8_t *pages = mremap(firsts[at], PAGE, 2 * PAGE, MREMAP_MAYMOVE);
        CHECK(pages != MAP_FAILED && pages[0] == 7 && pages[PAGE] == 7);
    }
}

static void grows(void) {
    uint8_t *pages = mremap(filled(1), PAGE, 2 * PAGE, MREMAP_MAYMOVE);
    CHECK(pages != MAP_FAILED && pages[0] == 7);
    uint8_t *view = mremap(pages, 0, PAGE, MREMAP_MAYMOVE);
    CHECK(view != MAP_FAILED && view[0] == 7);
}

static void survives_a_failed_replacement(void) {
    uint8_t *pages = filled(1024);
    // x86-64 has no pages of 2^22 bytes.
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_HUGETLB | 22 << MAP_HUGE_SHIFT;
    CHECK(mmap(pages, 512 * PAGE, RW, flags, -1, 0) == MAP_FAILED);
    memset(pages, 0, PAGE);
    uint8_t *view = mremap(pages, 0, 2 * PAGE, MREMAP_MAYMOVE);
    CHECK(view != MAP_FAILED && view[0] == 0 && view[PAGE] == 7);
}

static void moves_and_stays(void) {
    uint8_t *old = filled(1), *new = map(PAGE, PROT_NONE, MAP_PRIVATE, -1);
    CHECK(mremap(old, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, new) == new && new[0]++ == 7);
    volatile uint8_t *view = mremap(new, 0, PAGE, MREMAP_MAYMOVE);
    CHECK(view != MAP_FAILED && view[0]++ == 8 && *(volatile uint8_t *)new == 9);
}

static void is_removed_but_not_discarded(void) {
    uint8_t *pages = filled(3);
    CHECK(madvise(pages, 3 * PAGE, MADV_DONTNEED) == 0 && pages[PAGE] == 7);
    CHECK(madvise(pages, PAGE, MADV_FREE) == -1 && errno == EINVAL);
    CHECK(madvise(pages + PAGE, PAGE, MADV_REMOVE) == 0);
    CHECK(pages[PAGE - 1] == 7 && pages[PAGE] == 0 && pages[2 * PAGE] == 7);
}

static void is_resident_when_written_or_locked(void) {
    uint8_t *pages = map(2 * PAGE, RW, MAP_SHARED, -1), resident[2];
    pages[0] = 1;
    CHECK(mlock(pages + PAGE, PAGE) == 0 && mincore(pages, 2 * PAGE, resident) == 0);
    CHECK(resident[0] & resident[1] & 1);
}

// Only a private mapping can be written against its protection.
static void cannot_be_forced(void) {
    uint8_t *page = filled(1);
    CHECK(mprotect(page, PAGE, PROT_READ) == 0);
    CHECK(pwrite(open("/proc/self/mem", O_RDWR), "x", 1, (long)page) == -1 && errno == EIO);
    CHECK(page[0] == 7);
}

static void is_listed_as_shared(void) {
    char line[256], wanted[32];
    uint8_t *page = filled(1);
    snprintf(wanted, sizeof wanted, "%lx-%lx rw-s", (long)page, (long)page + PAGE);
    FILE *maps = fopen("/proc/self/maps", "r");
    do CHECK(fgets(line, sizeof line, maps));
    while (!strstr(line, wanted));
}

int main(void) {
    is_fast();
    keeps_what_is_cut_off();
    grows();
    survives_a_failed_replacement();
    moves_and_stays();
    is_removed_but_not_discarded();
    is_resident_when_written_or_locked();
    cannot_be_forced();
    is_listed_as_shared();
}
