// build: gcc -O2 -pthread
// needs: io_uring, as in Linux 6.0
// A server on a ring: accept, connect, messages, provided buffers, multishot, timeouts and cancellation.
#include "uring.h"
#include <sys/socket.h>
#include <sys/un.h>

#define AT(pointer) ((uintptr_t)(pointer))

static int client, server;
static uint64_t hash;

static void connect_both(void) {
    struct sockaddr_un address = {AF_UNIX, "socket"}, peer = {0};
    socklen_t length = sizeof peer;
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    client = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    CHECK(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 1) == 0);
    QUEUE(ACCEPT, .fd = listener, .addr = AT(&peer), .addr2 = AT(&length), .user_data = 1);
    QUEUE(CONNECT, .fd = client, .addr = AT(&address), .off = sizeof address);
    for (int i = 0; i < 2; i++) {
        struct io_uring_cqe done = next_completion();
        server = done.user_data ? done.res : server;
    }
    CHECK(server > 0 && peer.sun_family == AF_UNIX && length == sizeof peer.sun_family);
}

static void pass_a_message(void) {
    uint64_t sent[2] = {random64(), 1}, got = 0;
    struct msghdr out = {.msg_iov = &(struct iovec){sent, 16}, .msg_iovlen = 1};
    struct msghdr in = {.msg_iov = &(struct iovec){&got, 8}, .msg_iovlen = 1};
    QUEUE(SENDMSG, .fd = client, .addr = AT(&out), .flags = IOSQE_IO_LINK);
    QUEUE(RECVMSG, .fd = server, .addr = AT(&in));
    CHECK(next_result() == 16 && next_result() == 8 && got == sent[0] && in.msg_flags & MSG_TRUNC);
}

THREAD(send_words) {
    for (uint64_t i = 0; i < 40; i++)
        CHECK(write(client, (uint64_t[]){i, random64()}, 16) == 16);
    return NULL;
}

// Four buffers are used again and again, by a receive that goes on until it has none.
static void receive_many(int group, struct io_uring_buf_ring *supply) {
    static uint64_t buffers[4][2];
    pthread_t sender = spawn(send_words, 0);
    int is_armed = 0;
    for (int free = 15, next = 0; next < 40;) {
        for (int id = 0; id < 4; id++) {
            if (free >> id & 1 && supply) {
                struct io_uring_buf *slot = &supply->bufs[supply->tail % 4];
                slot->addr = AT(buffers[id]), slot->len = 16, slot->bid = id;
                __atomic_store_n(&supply->tail, supply->tail + 1, __ATOMIC_RELEASE);
            } else if (free >> id & 1) {
                QUEUE(PROVIDE_BUFFERS, .fd = 1, .addr = AT(buffers[id]), .len = 16, .off = id,
                      .buf_group = group, .flags = IOSQE_CQE_SKIP_SUCCESS);
            }
        }
        if (!is_armed)
            QUEUE(RECV, .fd = server, .ioprio = IORING_RECV_MULTISHOT, .buf_group = group,
                  .flags = IOSQE_BUFFER_SELECT, .user_data = 5);
        struct io_uring_cqe done = next_completion();
        int id = done.flags >> IORING_CQE_BUFFER_SHIFT;
        is_armed = done.flags & IORING_CQE_F_MORE, free = done.res == 16 ? 1 << id : 0;
        CHECK(done.user_data == 5 && (done.res == -ENOBUFS || buffers[id][0] == (uint64_t)next++));
        hash = mix(hash, buffers[id][1]);
    }
    join(sender);
    QUEUE(ASYNC_CANCEL, .addr = 5, .user_data = 6);
    for (int left = is_armed ? 2 : 1; left > 0; left--)
        next_completion();
}

static void wait_and_give_up(void) {
    char unused[2];
    struct __kernel_timespec moment = {0, 1000000};
    QUEUE(RECV, .fd = server, .addr = AT(unused), .len = 1, .flags = IOSQE_IO_LINK);
    QUEUE(LINK_TIMEOUT, .addr = AT(&moment), .len = 1);
    CHECK(next_result() + next_result() == -ECANCELED - ETIME);
    QUEUE(RECV, .fd = server, .addr = AT(unused), .len = 1, .user_data = 9);
    QUEUE(RECV, .fd = server, .addr = AT(unused + 1), .len = 1, .user_data = 9);
    submit();
    QUEUE(ASYNC_CANCEL, .addr = 9, .cancel_flags = IORING_ASYNC_CANCEL_ALL);
    CHECK(next_result() + next_result() + next_result() == 2 - 2 * ECANCELED);
    QUEUE(POLL_ADD, .fd = client, .poll32_events = POLLOUT);
    QUEUE(TIMEOUT, .addr = AT(&moment), .len = 1);
    CHECK(next_result() == POLLOUT && next_result() == -ETIME);
}

int main(void) {
    open_ring(8);
    connect_both();
    pass_a_message();
    receive_many(1, NULL);
    struct io_uring_buf_ring *supply = (void *)map(PAGE, RW, MAP_PRIVATE, -1);
    struct io_uring_buf_reg registration = {.ring_addr = AT(supply), .ring_entries = 4, .bgid = 2};
    CHECK(tell_ring(IORING_REGISTER_PBUF_RING, &registration, 1) == 0);
    receive_many(2, supply);
    wait_and_give_up();
    SAY("%016lx", hash);
}
