// build: gcc -O2
// System calls read buffers that run from one mapping into the next: the two views of a ring buffer,
// with private memory on both sides.
#include "guest.h"
#include <sys/socket.h>

int main(void) {
    uint8_t *all = map(4 * PAGE, RW, MAP_PRIVATE, -1), copy[4 * PAGE];
    int ring = memfd_create("ring", 0), pair[2];
    CHECK(ftruncate(ring, PAGE) == 0 && socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    for (int view = 1; view <= 2; view++) {
        CHECK(mmap(all + view * PAGE, PAGE, RW, MAP_SHARED | MAP_FIXED, ring, 0) != MAP_FAILED);
        fill_random(map_memory_file(PAGE, MAP_SHARED), PAGE);
    }
    fill_random(all, 4 * PAGE);

    for (int edge = 1; edge <= 3; edge++) {
        struct iovec across = {all + edge * PAGE - 100, 300};
        struct msghdr message = {.msg_iov = &across, .msg_iovlen = 1};
        CHECK(write(pair[0], across.iov_base, 300) == 300);
        CHECK(writev(pair[0], &across, 1) == 300 && sendmsg(pair[0], &message, 0) == 300);
        for (int sent = 0; sent < 3; sent++)
            CHECK(read(pair[1], copy, sizeof copy) == 300 && memcmp(copy, across.iov_base, 300) == 0);

        strcpy((char *)all + edge * PAGE - 5, "/dev/null");
        CHECK(access((char *)all + edge * PAGE - 5, F_OK) == 0);
        memcpy(all + edge * PAGE - 5, "some text\n", 10);
        CHECK(write(1, all + edge * PAGE - 5, 10) == 10);
    }
    CHECK(write(pair[0], all, sizeof copy) == sizeof copy && read(pair[1], copy, sizeof copy) == sizeof copy);
    SAY("%016lx", hash_bytes(copy, sizeof copy) ^ hash_bytes(all, PAGE));
}
