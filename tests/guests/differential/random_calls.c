// Makes seeded random system calls, with bad flags and with buffers that are short, read-only, shared
// or run into memory that cannot be used. It prints each result and a hash of its memory, which must
// be the same natively and recorded.      usage: random_calls SEED ROUNDS THREADS
#include "guest.h"
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

// Buffers lie in these pages: two plain, a read-only, a forbidden, a plain, a hole, two that are
// shared, a private one of a file, and a hole. The calls on memory play in the pages after them.
static uint8_t *const ARENA = (uint8_t *)0x200000000;
static const int USABLE[] = {0, 1, 4, 6, 7, 8};
enum { BUFFER_PAGES = 10, PLAY_PAGES = 12, FIRST_FD = 100, FDS = 8 };

static uint64_t state;

static uint64_t draw(uint64_t below) {
    state = state * 6364136223846793005UL + 1442695040888963407UL;
    return (state >> 33) % below;
}

#define ONE_OF(...) ({ const long all[] = {__VA_ARGS__}; all[draw(LENGTH(all))]; })

static long buffer(void) {
    long edge = (long)ARENA + (1 + draw(BUFFER_PAGES - 1)) * PAGE;
    return draw(20) ? edge - ONE_OF(0, 8, 16, 24, 64, 512, 1024, PAGE) : ONE_OF(0, 8, -PAGE);
}

static long length(void) {
    return ONE_OF(0, 1, 8, 16, 100, 512, 3000, 2 * PAGE, 1 << 20);
}

// A few buffers, named by words that lie outside the arena.
static long vectors(void) {
    static long words[8];
    for (int at = 0; at < 8; at += 2)
        words[at] = buffer(), words[at + 1] = ONE_OF(0, 8, 100, 3000);
    return (long)words;
}

// A letter is a kind of argument; a digit is itself.
static long argument(char kind) {
    static long header[7], zero_time[2], word;
    static struct pollfd polled[3];
    switch (kind) {
    case 'd': return draw(12) ? FIRST_FD + draw(FDS) : -1;
    case 'b': return buffer();
    case 'n': return length();
    case 'v': return vectors();
    case 'c': return draw(12) ? draw(5) : 2000;
    case 'o': return ONE_OF(0, 5, PAGE, 1 << 20, -2);
    case 'm': return MSG_DONTWAIT | MSG_NOSIGNAL | ONE_OF(0, 0, MSG_PEEK, MSG_TRUNC, MSG_WAITALL);
    case 'h': header[2] = vectors(), header[3] = draw(5); return (long)header;
    case 'l': word = ONE_OF(0, 2, 4, 16, 200, -1); return draw(8) ? (long)&word : (long)ARENA + 3 * PAGE;
    case 'z': zero_time[0] = zero_time[1] = 0; return (long)zero_time;
    case 'p':
        for (int at = 0; at < 3; at++)
            polled[at] = (struct pollfd){argument('d'), POLLIN | POLLOUT, -1};
        return (long)memcpy(ARENA + 2 * PAGE - 8 * ONE_OF(3, 9), polled, sizeof polled);
    case 's': return ONE_OF(8, 8, 8, 4, 16);
    case 'g': return ONE_OF(SIGUSR1, SIGWINCH, SIGKILL, 40, 0, 65);
    case 'r': return ONE_OF(RLIMIT_NOFILE, RLIMIT_AS, RLIMIT_STACK, RLIMIT_DATA, 99);
    case 'k': return ONE_OF(SO_TYPE, SO_RCVLOWAT, SO_LINGER, 999);
    case 'f': return (long)(draw(4) ? "link" : "absent");
    case 'A': return (long)ARENA + (BUFFER_PAGES + draw(PLAY_PAGES - 4)) * PAGE + (draw(15) ? 0 : 1);
    case 'N': return ONE_OF(0, 1, PAGE, 2 * PAGE, 4 * PAGE);
    case 'P': return ONE_OF(PROT_NONE, PROT_READ, RW, RW);
    case 'F': return ONE_OF(MAP_FIXED, MAP_FIXED_NOREPLACE) | ONE_OF(0, MAP_ANONYMOUS) | ONE_OF(MAP_PRIVATE, MAP_SHARED);
    case 'V': return ONE_OF(MADV_NORMAL, MADV_DONTNEED, MADV_DONTFORK, MADV_DOFORK, MADV_WIPEONFORK, MADV_KEEPONFORK, 77);
    case 'D': return FIRST_FD;
    case 'I': return FIONREAD;
    case 'S': return SOL_SOCKET;
    case 'E': return FIRST_FD + FDS - 1;
    default: return kind - '0';
    }
}

#define CALL(name, kinds) {SYS_##name, #name, kinds}
static const struct { long number; const char *name, *kinds; } CALLS[] = {
    CALL(read, "dbn"), CALL(pread64, "dbno"), CALL(readv, "dvc"), CALL(preadv, "dvco0"),
    CALL(write, "dbn"), CALL(write, "dbn"), CALL(pwrite64, "dbno"), CALL(writev, "dvc"), CALL(lseek, "d00"),
    CALL(sendto, "dbnm00"), CALL(sendmsg, "dhm"), CALL(recvfrom, "dbnm00"), CALL(recvfrom, "dbnmbl"),
    CALL(recvmsg, "dhm"), CALL(getsockname, "dbl"), CALL(getsockopt, "dSkbl"), CALL(ioctl, "dIb"),
    CALL(poll, "p30"), CALL(ppoll, "p3z0s"), CALL(epoll_wait, "Ebc0"), CALL(nanosleep, "zb"),
    CALL(getcwd, "bn"), CALL(readlink, "fbn"), CALL(uname, "b"), CALL(getresuid, "bbb"), CALL(getgroups, "cb"),
    CALL(rt_sigaction, "g0bs"), CALL(rt_sigprocmask, "c0bs"), CALL(rt_sigpending, "bs"), CALL(sigaltstack, "0b"),
    CALL(getrlimit, "rb"), CALL(prlimit64, "0r0b"), CALL(getitimer, "cb"), CALL(clock_getres, "cb"),
    CALL(mmap, "ANPFD0"), CALL(mmap, "ANPFD0"), CALL(munmap, "AN"), CALL(mprotect, "ANP"), CALL(madvise, "ANV"),
    CALL(msync, "AN4"), CALL(pread64, "DAN0"), CALL(pwrite64, "DAN0"),
};

static sigjmp_buf recover;

HANDLER(unreadable) {
    siglongjmp(recover, sig);
}

static uint64_t hash_memory(void) {
    volatile uint64_t hash = 0;
    for (int at = 0; at < LENGTH(USABLE); at++)
        hash = mix(hash, hash_bytes(ARENA + USABLE[at] * PAGE, USABLE[at] < 6 ? PAGE : 64) ^
                             hash_bytes(ARENA + (USABLE[at] + 1) * PAGE - 64, 64));
    for (volatile int page = BUFFER_PAGES; page < BUFFER_PAGES + PLAY_PAGES; page++) {
        int sig = sigsetjmp(recover, 1);
        hash = mix(hash, sig ? sig : *(volatile uint64_t *)(ARENA + page * PAGE));
    }
    return hash;
}

static void place(int page, int pages, int protection, int flags, int fd) {
    CHECK(mmap(ARENA + page * PAGE, pages * PAGE, protection, flags | MAP_FIXED, fd, 0) != MAP_FAILED);
}

// A file, both ends of a pipe and of two kinds of socket, and an epoll set of them.
static void set_up(void) {
    int fds[FDS] = {create_file("data", 3 * PAGE), [FDS - 1] = epoll_create1(0)};
    CHECK(pipe2(fds + 1, O_NONBLOCK) == 0 && socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, fds + 3) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds + 5) == 0);
    for (int at = 0; at < FDS; at++) {
        CHECK(dup2(fds[at], FIRST_FD + at) >= 0);
        epoll_ctl(fds[FDS - 1], EPOLL_CTL_ADD, fds[at], &(struct epoll_event){EPOLLIN | EPOLLOUT, {.u64 = at}});
    }
    place(0, 5, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    place(6, 2, RW, MAP_SHARED, create_file("shared", 2 * PAGE));
    place(8, 1, RW, MAP_PRIVATE, create_file("private", PAGE));
    for (long at = 0; at < 5 * PAGE; at++)
        ARENA[at] = draw(256);
    CHECK(mprotect(ARENA + 2 * PAGE, PAGE, PROT_READ) == 0 && mprotect(ARENA + 3 * PAGE, PAGE, PROT_NONE) == 0);
    CHECK(symlink("a target that is longer than some buffers", "link") == 0 || errno == EEXIST);
    on_signal(SIGSEGV, unreadable, 0);
    on_signal(SIGBUS, unreadable, 0);
}

THREAD(idles) {
    pause();
    return NULL;
}

int main(int count, char **words) {
    CHECK(count == 4);
    state = atol(words[1]);
    set_up();
    for (int thread = 1; thread < atoi(words[3]); thread++)
        spawn(idles, 0);
    for (int round = 0; round < atoi(words[2]); round++) {
        const __typeof__(*CALLS) *call = CALLS + draw(LENGTH(CALLS));
        long given[6] = {0};
        for (int at = 0; call->kinds[at]; at++)
            given[at] = argument(call->kinds[at]);
        long result = syscall(call->number, given[0], given[1], given[2], given[3], given[4], given[5]);
        int error = result == -1 ? errno : 0;
        // Other addresses depend on where the program was loaded.
        for (int at = 0; call->kinds[at]; at++)
            given[at] = strchr("vhlzf", call->kinds[at]) ? 0 : given[at];
        SAY("%s(%lx, %lx, %lx, %lx, %lx) = %lx, errno %d, memory %lx", call->name, given[0], given[1], given[2],
            given[3], given[4], result, error, hash_memory());
    }
}
