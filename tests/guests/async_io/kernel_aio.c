// build: gcc -O2
// needs: kernel AIO
// Reads, a write and output through io_submit. The events name the program's own control blocks.
#include "guest.h"
#include <linux/aio_abi.h>

#define AT(pointer) ((uintptr_t)(pointer))

static aio_context_t context;

static void run(struct iocb *first, struct iocb *second) {
    struct iocb *both[] = {first, second};
    struct io_event events[2];
    CHECK(syscall(SYS_io_submit, context, 2, both) == 2);
    SAY("submitted");
    CHECK(syscall(SYS_io_getevents, context, 2, 2, events, NULL) == 2);
    for (int i = 0; i < 2; i++) {
        struct iocb *block = both[events[i].data];
        CHECK(events[i].obj == AT(block) && events[i].res == 8);
    }
}

int main(void) {
    uint64_t value = random64(), plain = 0;
    uint32_t high = 0, low = 0;
    struct iovec halves[] = {{&low, 4}, {&high, 4}};
    unsigned fd = create_file("data", 0);
    // Each operation names an offset, which must not matter if stdout is a file.
    CHECK(fcntl(1, F_SETFL, O_APPEND) == 0 && syscall(SYS_io_setup, 8, &context) == 0);
    run(&(struct iocb){.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = fd, .aio_buf = AT(&value), .aio_nbytes = 8},
        &(struct iocb){1, .aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = 1, .aio_buf = AT("by AIO.\n"), .aio_nbytes = 8});
    run(&(struct iocb){.aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = fd, .aio_buf = AT(&plain), .aio_nbytes = 8},
        &(struct iocb){1, .aio_lio_opcode = IOCB_CMD_PREADV, .aio_fildes = fd, .aio_buf = AT(halves), .aio_nbytes = 2});
    CHECK(plain == value && ((uint64_t)high << 32 | low) == value);
    CHECK(syscall(SYS_io_destroy, context) == 0 && syscall(SYS_io_destroy, context) == -1);
    SAY("%016lx", plain);
}
