// build: gcc -O2
// needs: io_uring
// Files through a ring: every form of read and write, links, and output.
#include "uring.h"

#define AT(pointer) ((uintptr_t)(pointer))

int main(void) {
    static uint64_t written[1024], back[1024];
    fill_random(written, sizeof written);
    open_ring(8);
    QUEUE(OPENAT, .fd = AT_FDCWD, .addr = AT("data"), .open_flags = O_RDWR | O_CREAT, .len = 0600);
    int fd = next_result();

    struct iovec halves[] = {{written, 4096}, {written + 512, 4096}};
    struct statx status;
    QUEUE(WRITEV, .fd = fd, .addr = AT(halves), .len = 2, .flags = IOSQE_IO_LINK);
    QUEUE(FSYNC, .fd = fd, .flags = IOSQE_IO_LINK);
    QUEUE(STATX, .fd = AT_FDCWD, .addr = AT("data"), .len = STATX_SIZE, .addr2 = AT(&status));
    CHECK(next_result() == 8192 && next_result() == 0 && next_result() == 0 && status.stx_size == 8192);

    struct iovec swapped[] = {{back + 512, 4096}, {back, 4096}}, whole = {back, sizeof back};
    QUEUE(READV, .fd = fd, .addr = AT(swapped), .len = 2, .user_data = 77);
    struct io_uring_cqe done = next_completion();
    CHECK(done.user_data == 77 && done.res == 8192 && back[512] == written[0] && back[0] == written[512]);

    CHECK(tell_ring(IORING_REGISTER_BUFFERS, &whole, 1) == 0);
    QUEUE(READ_FIXED, .fd = fd, .addr = AT(back), .len = sizeof back);
    CHECK(next_result() == 8192 && memcmp(back, written, sizeof back) == 0);
    QUEUE(READ_FIXED, .fd = fd, .addr = AT(written), .len = 8);
    CHECK(next_result() == -EFAULT);

    // A copy to stdout, as `cat` would make it: the write takes bytes that the program has not seen.
    int files[] = {create_file("text", 0), 1};
    char line[17];
    CHECK(dprintf(files[0], "%016lx\n", written[3]) == 17 && tell_ring(IORING_REGISTER_FILES, files, 2) == 0);
    QUEUE(READ, .fd = 0, .addr = AT(line), .len = 17, .flags = IOSQE_FIXED_FILE | IOSQE_IO_LINK);
    QUEUE(WRITE, .fd = 1, .addr = AT(line), .len = 17, .off = -1, .flags = IOSQE_FIXED_FILE);
    CHECK(next_result() == 17 && next_result() == 17 && strtoul(line, NULL, 16) == written[3]);
    SAY("between");
    QUEUE(WRITE, .fd = 2, .addr = AT("to stderr\n"), .len = 10, .off = -1);
    QUEUE(CLOSE, .fd = fd, .flags = IOSQE_IO_DRAIN);
    CHECK(next_result() == 10 && next_result() == 0 && close(fd) < 0);

    // The probe shows an operation just if it works.
    struct io_uring_probe *probe = calloc(1, sizeof *probe + 256 * sizeof *probe->ops);
    CHECK(tell_ring(IORING_REGISTER_PROBE, probe, 256) == 0 && probe->ops[IORING_OP_READ].flags);
    QUEUE(MADVISE, .addr = AT(map(PAGE, RW, MAP_PRIVATE, -1)), .len = PAGE, .fadvise_advice = MADV_DONTNEED);
    CHECK(next_result() == (probe->ops[IORING_OP_MADVISE].flags ? 0 : -EINVAL));
}
