// build: gcc -O2 -pthread
// Shared memory lies under 4 GB, as PHP's does. A number that equals an address in it stays a number,
// and a pointer into it stays a pointer.
#include "guest.h"
#include <linux/futex.h>

static uint32_t *word;

THREAD(waits) {
    return (void *)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, (long)word, NULL);
}

int main(void) {
    char *low = (char *)map_memory_file(PAGE, MAP_SHARED | MAP_32BIT);
    int fd = create_file("sparse", (long)low);
    CHECK(lseek(fd, 0, SEEK_END) == (long)low && lseek(fd, (long)low, SEEK_SET) == (long)low);
    CHECK(access(strcpy(low, "sparse"), R_OK) == 0);

    word = (uint32_t *)(low + 64);
    *word = (long)word;
    pthread_t waiter = spawn(waits, 0);
    for (int tries = 0; syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1) != 1; usleep(1000))
        CHECK(++tries < 30000);
    SAY("woken with %ld", join(waiter));
}
