// build: gcc -O2
// A segment can replace another mapping, and shmdt removes all that munmap has left of it.
#include "guest.h"
#include <sys/shm.h>

static int is_mapped(uint8_t *page) {
    return msync(page, PAGE, MS_ASYNC) == 0;
}

int main(void) {
    int id = shmget(IPC_PRIVATE, 3 * PAGE, 0600);
    uint8_t *first = shmat(id, NULL, 0), *place = map(3 * PAGE, RW, MAP_PRIVATE, -1);
    CHECK(first != MAP_FAILED && shmctl(id, IPC_RMID, NULL) == 0);
    fill_random(first, 3 * PAGE);
    CHECK(shmat(id, place, 0) == MAP_FAILED && errno == EINVAL);
    CHECK(shmat(id, place + 1, SHM_REMAP) == MAP_FAILED && errno == EINVAL);
    for (int hole = 0; hole < 3; hole++) {
        CHECK(shmat(id, place + 1, SHM_REMAP | SHM_RND) == place);
        CHECK(memcmp(place, first, 64) == 0);
        CHECK(munmap(place + hole * PAGE, PAGE) == 0 && shmdt(place) == 0);
        CHECK(!is_mapped(place) && !is_mapped(place + PAGE) && !is_mapped(place + 2 * PAGE));
    }
    CHECK(shmdt(place) == -1 && errno == EINVAL);
    SAY("%016lx", hash_bytes(first, 64));
}
