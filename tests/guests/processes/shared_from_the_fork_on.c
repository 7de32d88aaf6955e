// build: gcc -O2
// Anonymous shared memory has been in use for a while when the first child comes, in each way that
// a child can come. All of it must be there for the child, and its changes for the parent.
#include "guest.h"
#include <linux/sched.h>

static pid_t by_clone(void) {
    return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
}

static pid_t by_clone3(void) {
    struct clone_args arguments = {.exit_signal = SIGCHLD};
    pid_t child = syscall(SYS_clone3, &arguments, sizeof arguments);
    return child < 0 && errno == ENOSYS ? fork() : child;
}

static void share(pid_t (*make_child)(void)) {
    enum { PLAIN, ZEROED, READ_ONLY, CLOSED, CODE, UNTOUCHED, PAGES };
    uint8_t (*pages)[PAGE] = (void *)map(PAGES * PAGE, RWX, MAP_SHARED, -1);
    uint8_t value = random64() % 200 + 1;
    for (int page = 0; page < PAGES; page++)
        if (page != UNTOUCHED) pages[page][100] = value;
    CHECK(madvise(pages, PAGES * PAGE, MADV_DONTNEED) == 0);
    pages[ZEROED][100] = 0;
    CHECK(mprotect(pages[READ_ONLY], PAGE, PROT_READ) == 0 && mprotect(pages[CLOSED], PAGE, 0) == 0);
    emit_return(pages[CODE], value);
    for (int turn = 0; turn < 1000; turn++)
        CHECK(call_code(pages[CODE]) == value);

    pid_t child = make_child();
    if (child == 0) {
        uint8_t (*all)[PAGE] = mremap(pages, 0, PAGES * PAGE, MREMAP_MAYMOVE);
        CHECK(all != MAP_FAILED);
        for (int page = 0; page < PAGES; page++) {
            CHECK(all[page][100] == (page == ZEROED || page == UNTOUCHED ? 0 : value));
            all[page][100] = value + 1;
        }
        emit_return(all[CODE], value + 1);
        _exit(0);
    }
    CHECK(wait_for(child) == 0 && call_code(pages[CODE]) == value + 1u);
    CHECK(mprotect(pages[CLOSED], PAGE, PROT_READ) == 0);
    for (int page = 0; page < PAGES; page++)
        CHECK(pages[page][100] == value + 1);
    SAY("%d", value);
}

// The child does not inherit the second page, but can get at it from the first.
static void share_half(void) {
    uint8_t *pages = memset(map(2 * PAGE, RW, MAP_SHARED, -1), 7, 2 * PAGE);
    CHECK(madvise(pages + PAGE, PAGE, MADV_DONTFORK) == 0);
    pid_t child = checked_fork();
    if (child == 0) {
        CHECK(msync(pages + PAGE, PAGE, MS_ASYNC) == -1 && errno == ENOMEM);
        CHECK(mremap(pages, PAGE, 2 * PAGE, 0) == pages);
        _exit(pages[PAGE]++);
    }
    CHECK(wait_for(child) == 7 && pages[PAGE] == 8);
}

static void share_with_a_vfork_child_and_its_child(void) {
    volatile uint8_t *count = map(PAGE, RW, MAP_SHARED, -1);
    *count = 1;
    pid_t child = vfork();
    if (child == 0) {
        ++*count;
        pid_t grandchild = by_clone();
        ++count[grandchild != 0];
        _exit(grandchild == 0 ? 0 : wait_for(grandchild));
    }
    CHECK(wait_for(child) == 0 && count[0] == 3 && count[1] == 1);
}

static void share_a_sparse_mapping(long size) {
    volatile uint8_t *bytes = map(size, RW, MAP_SHARED | MAP_NORESERVE, -1);
    bytes[size - 1] = 1;
    pid_t child = checked_fork();
    if (child == 0) _exit(bytes[size - 1]++);
    CHECK(wait_for(child) == 1 && bytes[size - 1] == 2);
    uint8_t resident;
    CHECK(mincore((void *)bytes, PAGE, &resident) == 0 && !(resident & 1));
}

int main(void) {
    share(fork);
    share(by_clone);
    share(by_clone3);
    share_half();
    share_with_a_vfork_child_and_its_child();
    share_a_sparse_mapping(16L << 30);

    // Such a process may not ask the kernel which of its pages it has written.
    CHECK((getuid() != 0 || setuid(65534) == 0) && prctl(PR_SET_DUMPABLE, 0) == 0);
    share(fork);
    share_a_sparse_mapping(64 << 20);
}
