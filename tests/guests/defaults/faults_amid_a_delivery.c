// build: gcc -O2 -pthread
// The kernel delivers data, and then meets an address that it cannot write: in a later vector, or
// in another argument. The data stays, alone or while another thread runs.
#include "guest.h"
#include <sys/socket.h>

THREAD(idles) {
    pause();
    return NULL;
}

int main(void) {
    int ends[2];
    uint8_t message[6000], *buffer = map(3 * PAGE, RW, MAP_PRIVATE, -1), *bad = buffer + 2 * PAGE;
    CHECK(mprotect(bad, PAGE, PROT_READ) == 0 && socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
    for (int round = 0; round < 6; round++) {
        struct iovec parts[] = {{buffer, 100}, {bad - 200, PAGE}};
        struct msghdr header = {.msg_iov = parts, .msg_iovlen = 2};
        struct sockaddr_storage sender;
        if (round == 3)
            spawn(idles, 0);
        fill_random(message, sizeof message);
        CHECK(write(ends[1], message, sizeof message) == sizeof message);
        long result = round % 3 == 0   ? readv(ends[0], parts, 2)
                      : round % 3 == 1 ? recvmsg(ends[0], &header, 0)
                                       : recvfrom(ends[0], buffer, 100, 0, (void *)&sender, (void *)bad);
        CHECK(result == -1 && errno == EFAULT && memcmp(buffer, message, 100) == 0);
        SAY("%016lx", hash_bytes(buffer, 2 * PAGE));
    }
}
