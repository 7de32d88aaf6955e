// build: gcc -O2
// Unlike write, vmsplice returns when the pipe is full, so one thread can serve both ends.
#include "guest.h"

int main(void) {
    static uint8_t sent[1 << 20], received[1 << 20];
    int ends[2];
    CHECK(pipe(ends) == 0);
    fill_random(sent, sizeof sent);
    for (size_t done = 0; done < sizeof sent;) {
        ssize_t put = vmsplice(ends[1], &(struct iovec){sent + done, sizeof sent - done}, 1, 0);
        CHECK(put > 0 && vmsplice(ends[0], &(struct iovec){received + done, put}, 1, 0) == put);
        done += put;
    }
    CHECK(memcmp(sent, received, sizeof sent) == 0);

    struct iovec all = {sent, sizeof sent};
    CHECK(vmsplice(ends[0], &all, 1, SPLICE_F_NONBLOCK) == -1 && errno == EAGAIN);
    while (vmsplice(ends[1], &all, 1, SPLICE_F_NONBLOCK) > 0) {}
    CHECK(errno == EAGAIN);
    CHECK(vmsplice(create_file("plain", 0), &all, 1, 0) == -1 && errno == EBADF);
    SAY("%016lx", hash_bytes(received, sizeof received));
}
