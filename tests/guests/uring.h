// A small io_uring for guests, on the system calls alone.
#ifndef URING_H
#define URING_H

#include "guest.h"
#include <linux/io_uring.h>

static struct io_uring_params setup;
static int ring;
static uint8_t *rings;
static struct io_uring_sqe *entries;
static unsigned queued;

#define RING_WORD(offset) ((unsigned *)(rings + setup.offset))

static inline void open_ring(unsigned size) {
    CHECK((ring = syscall(SYS_io_uring_setup, size, &setup)) >= 0);
    rings = map(setup.sq_off.array + 4 * size, RW, MAP_SHARED, ring);
    entries = mmap(NULL, size * sizeof *entries, RW, MAP_SHARED, ring, IORING_OFF_SQES);
    CHECK(entries != MAP_FAILED);
}

static inline void queue(struct io_uring_sqe entry) {
    unsigned tail = *RING_WORD(sq_off.tail), slot = tail % setup.sq_entries;
    entries[slot] = entry;
    RING_WORD(sq_off.array)[slot] = slot;
    __atomic_store_n(RING_WORD(sq_off.tail), tail + 1, __ATOMIC_RELEASE);
    queued++;
}

#define QUEUE(operation, ...) queue((struct io_uring_sqe){.opcode = IORING_OP_##operation, __VA_ARGS__})

static inline void submit(void) {
    CHECK(syscall(SYS_io_uring_enter, ring, queued, 0, 0, NULL, 0) == queued);
    queued = 0;
}

static inline struct io_uring_cqe next_completion(void) {
    unsigned head = *RING_WORD(cq_off.head);
    submit();
    while (__atomic_load_n(RING_WORD(cq_off.tail), __ATOMIC_ACQUIRE) == head)
        syscall(SYS_io_uring_enter, ring, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0);
    struct io_uring_cqe found = ((struct io_uring_cqe *)RING_WORD(cq_off.cqes))[head % setup.cq_entries];
    __atomic_store_n(RING_WORD(cq_off.head), head + 1, __ATOMIC_RELEASE);
    return found;
}

static inline int next_result(void) {
    return next_completion().res;
}

static inline int tell_ring(unsigned command, const void *argument, unsigned count) {
    return syscall(SYS_io_uring_register, ring, command, argument, count);
}

#endif
