// Tries every system call number with seeded arguments, and searches for those that get further.
// On stdout goes what must be the same natively and recorded: each error, and the words that the call
// has written. On stderr goes what a replay must also get right: the results, and the bytes.
//
// The calls run with no capabilities, in namespaces of their own, and know only relative paths.
// Without user namespaces it exits with 77.      usage: every_call SEED TRIES THREADS [NUMBER]
#include "guest.h"
#include <linux/capability.h>
#include <linux/keyctl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

// A page for names, a writable one, a read-only one, and a hole.
static uint8_t *const NAMES = (uint8_t *)0x200000000, *const BUFFER = (uint8_t *)0x200001000;
enum { NUMBERS = 480, FIRST_FD = 200, FDS = 8 };
static const uint64_t UNWRITTEN = 0xa5a5a5a5a5a5a5a5;

// These end the caller, or start a task that shares its stack. Guests of their own check them.
static const int LEFT_OUT[] = {SYS_exit, SYS_exit_group, SYS_rt_sigreturn, SYS_vfork, SYS_clone, SYS_clone3};

// The recorder reads the arguments of these itself. Where several are wrong, it may name another than
// this kernel does, as other kernels do too. So all their errors count as one.
static const int CHECKED_BY_RECORDER[] = {
    SYS_mprotect, SYS_pkey_mprotect, SYS_mmap, SYS_mremap, SYS_msync, SYS_mincore, SYS_shmat, SYS_mlock, SYS_mlock2, SYS_munlock,
    SYS_sendmsg, SYS_recvmsg, SYS_sendmmsg, SYS_recvmmsg, SYS_execve, SYS_execveat, SYS_fcntl, SYS_ptrace, SYS_vmsplice,
    SYS_io_getevents, SYS_io_pgetevents, SYS_io_cancel, SYS_io_uring_enter, SYS_io_uring_register,
    SYS_name_to_handle_at, SYS_process_vm_readv, SYS_process_vm_writev, SYS_get_robust_list,
    SYS_keyctl, 449 /* futex_waitv */, 456 /* futex_requeue */,
};

static int is_among(int number, const int *list, int length) {
    return length && (*list == number || is_among(number, list + 1, length - 1));
}

static uint64_t state;

static uint64_t draw(uint64_t below) {
    state = state * 6364136223846793005UL + 1442695040888963407UL;
    return (state >> 33) % below;
}

#define ONE_OF(...) ({ const long all[] = {__VA_ARGS__}; all[draw(LENGTH(all))]; })

static long argument(void) {
    switch (draw(6)) {
    case 0: return ONE_OF(FIRST_FD + draw(FDS), FIRST_FD + draw(FDS), AT_FDCWD);
    case 1: return (long)BUFFER + ONE_OF(0, 1024, 2048, 2048, PAGE - 8, PAGE);
    case 2: return (long)NAMES + 16 * draw(6);
    case 3: return ONE_OF(1, 2, 3, 4, 8, 16, 24, 64, 128, PAGE, -1);
    default: return 0;
    }
}

static void set_up(void) {
    static const char names[][16] = {"data", "link", "folder", "new", "", "user.note"};
    CHECK(mmap(NAMES, 3 * PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == NAMES);
    memcpy(NAMES, names, sizeof names);
    CHECK(mprotect(NAMES, PAGE, PROT_READ) == 0 && mprotect(BUFFER + PAGE, PAGE, PROT_READ) == 0);
    CHECK(mkdir("folder", 0700) == 0 && symlink("data", "link") == 0);
    int fds[FDS] = {create_file("data", PAGE), open("folder", O_RDONLY), epoll_create1(0), timerfd_create(0, 0)};
    CHECK(pipe2(fds + 4, O_NONBLOCK) == 0 && socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, fds + 6) == 0);
    CHECK(write(fds[5], "piped", 5) == 5 && write(fds[7], "sent", 4) == 4);
    for (int at = 0; at < FDS; at++)
        CHECK(dup2(fds[at], FIRST_FD + at) >= 0);
    CHECK(open("/dev/null", O_RDWR) >= 0);
    for (int fd = 0; fd < 3; fd++)
        CHECK(dup2(FIRST_FD, fd) == fd);
}

HANDLER(wakes) {}

THREAD(idles) {
    for (;;)
        pause();
}

// A signal ends any call that waits. No fill of the buffer, taken as a mask, blocks this one.
static void start_timer(void) {
    timer_t timer;
    on_signal(SIGUSR2, wakes, 0);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR2, ._sigev_un._tid = getpid()};
    // Its id is one that no argument has.
    for (int id = 0; id <= 5; id++)
        CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){{0, 1000000}, {0, 1000000}}, NULL) == 0);
}

// The child's reports. It cannot print them, since its calls may close or change any descriptor.
static struct Try { long given[7], result, error, written, hash; } *tries;

static void try_call(int number, int count) {
    long best[7] = {0};
    count = number == SYS_sync || number == SYS_syncfs || number == SYS_fork ? 2 : count;
    uint8_t is_known[256] = {0};
    for (struct Try *try = tries, *end = tries + count; try < end; try++) {
        long given[7], pid = getpid();
        for (int at = 0; at < 7; at++)
            given[at] = draw(3) ? best[at] : at < 6 ? argument() : draw(4);
        // So is the moment at which a limit on CPU time kills.
        long *resource = number == SYS_setrlimit ? given : number == SYS_prlimit64 ? given + 1 : NULL;
        if (resource && (int)*resource == RLIMIT_CPU)
            *resource = RLIMIT_CORE;
        // And the try at which the timer stops a process that is traced.
        if (number == SYS_ptrace && !given[0])
            given[0] = 1;
        // Strict mode would kill this thread alone, and leave the others waiting.
        if (number == SYS_seccomp && !(int)given[0])
            given[0] = 2;
        uint64_t fill = ((uint64_t[]){UNWRITTEN, 0, 1, (uint64_t)BUFFER})[given[6]], *words = (uint64_t *)BUFFER;
        for (int at = 0; at < PAGE / 8; at++)
            words[at] = fill;
        long result = syscall(number, given[0], given[1], given[2], given[3], given[4], given[5]);
        // It is chance whether a short wait ends by itself or by the timer.
        long error = result == -1 && errno != EINTR ? errno : 0, written = 0;
        if (error && is_among(number, CHECKED_BY_RECORDER, LENGTH(CHECKED_BY_RECORDER)))
            error = EDOM;
        if (number == SYS_fork && getpid() != pid)
            _exit(0);
        for (int at = 0; at < PAGE / 8; at++)
            written += fill == UNWRITTEN && words[at] != fill;
        *try = (struct Try){.result = result, .error = error + 1, .written = written, .hash = hash_bytes(BUFFER, PAGE)};
        memcpy(try->given, given, sizeof given);
        if (!error || !is_known[error & 255]++)
            memcpy(best, given, sizeof given);
    }
}

static void walk(int number, int count, int threads) {
    char folder[16];
    memset(tries, 0, count * sizeof *tries);
    pid_t child = fork();
    if (!child) {
        sprintf(folder, "%d", number);
        CHECK(setsid() > 0 && mkdir(folder, 0700) == 0 && chdir(folder) == 0);
        set_up();
        for (int thread = 1; thread < threads; thread++)
            spawn(idles, 0);
        start_timer();
        try_call(number, count);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, WUNTRACED) == child);
    if (WIFSTOPPED(status))
        kill(child, SIGKILL), waitpid(child, NULL, 0);
    uint64_t hash = 0;
    for (struct Try *try = tries; try < tries + count && try->error; try++) {
        long *given = try->given;
        printf("%d(%lx, %lx, %lx, %lx, %lx, %lx) on fill %ld: errno %ld, %ld words written\n", number, given[0],
               given[1], given[2], given[3], given[4], given[5], given[6], try->error - 1, try->written);
        hash = mix(hash, try->result ^ try->hash);
    }
    printf("%d(): status %x\n", number, status & ~0x80);
    fflush(stdout);
    fprintf(stderr, "%d: %lx\n", number, hash);
}

static void isolate(void) {
    char map[32];
    int length = sprintf(map, "7 %d 1", geteuid()), group = getegid();
    if (unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWNET | CLONE_NEWUTS))
        exit(77);
    if (write(open("/proc/self/uid_map", O_WRONLY), map, length) != length)
        exit(77);
    length = sprintf(map, "7 %d 1", group);
    CHECK(write(open("/proc/self/setgroups", O_WRONLY), "deny", 4) == 4);
    CHECK(write(open("/proc/self/gid_map", O_WRONLY), map, length) == length);
    syscall(SYS_close_range, 3, FIRST_FD, 0);
    syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL);
    CHECK(syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3}, (char[24]){0}) == 0);
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}) == 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 << 20, 64 << 20}) == 0 && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){1 << 30, RLIM_INFINITY}) == 0);
    int status;
    if (fork())
        wait(&status), exit(status != 0);
}

int main(int count, char **words) {
    CHECK(count >= 4);
    char folder[] = "calls.XXXXXX";
    CHECK(mkdtemp(folder) && chdir(folder) == 0);
    isolate();
    tries = mmap(NULL, atoi(words[2]) * sizeof *tries, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int number = 0; number < NUMBERS; number++) {
        state = atol(words[1]) * NUMBERS + number;
        if (count == 4 ? !is_among(number, LEFT_OUT, LENGTH(LEFT_OUT)) : number == atoi(words[4]))
            walk(number, atoi(words[2]), atoi(words[3]));
    }
}
