// build: gcc -O2
// With an old length of 0, mremap makes a second view of shared memory, as for a ring buffer.
// MREMAP_DONTUNMAP moves private pages and leaves zeros, as for a compacting collector.
#include "guest.h"

enum { MOVE_TO = MREMAP_MAYMOVE | MREMAP_FIXED };

int main(void) {
    uint8_t *ring = map(2 * PAGE, RW, MAP_SHARED, -1);
    CHECK(mremap(ring, 0, PAGE, MOVE_TO, ring + PAGE) == ring + PAGE);
    uint64_t value = random64();
    *(volatile uint64_t *)(ring + 8) = value;
    CHECK(*(volatile uint64_t *)(ring + PAGE + 8) == value);
    CHECK(munmap(ring, PAGE) == 0);
    SAY("%016lx", hash_bytes(ring + PAGE, 64));

    uint8_t *old = map(2 * PAGE, RW, MAP_PRIVATE, -1);
    CHECK(mremap(old, 0, PAGE, MREMAP_MAYMOVE) == MAP_FAILED && errno == EINVAL);
    fill_random(old, 2 * PAGE);
    uint64_t hash = hash_bytes(old, 2 * PAGE);
    uint8_t *new = (uint8_t *)syscall(SYS_mremap, old, 2 * PAGE, 2 * PAGE,
                                      MREMAP_MAYMOVE | MREMAP_DONTUNMAP, 0L);
    CHECK(new != MAP_FAILED && hash_bytes(new, 2 * PAGE) == hash);
    for (int i = 0; i < 2 * PAGE; i++)
        CHECK(old[i]++ == 0);
    SAY("%016lx", hash);
}
