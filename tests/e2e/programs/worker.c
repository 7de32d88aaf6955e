// A process to attach to. Each thread keeps checking one thing that attaching could harm, until stdin
// ends. With an argument, the threads that change mappings and descriptors are left out.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <errno.h>
#include <fcntl.h>
#include <immintrin.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/rseq.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(holds) ((holds) ? (void)0 : (dprintf(2, "line %d: %m\n", __LINE__), _exit(1)))
#define COUNT(array) (int)(sizeof array / sizeof *array)

static volatile int done;
static int ending[2], word;
static pthread_barrier_t started;
static pthread_mutex_t robust;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void reads(void) { MUST(read(ending[0], &(char){0}, 1) == 0); }
static void polls(void) { MUST(poll(&(struct pollfd){ending[0], POLLIN}, 1, 600000) == 1); }

static void polls_with_a_full_mask(void) {
    sigset_t all;
    sigfillset(&all);
    MUST(ppoll(&(struct pollfd){ending[0], POLLIN}, 1, 0, &all) == 1);
}

static int set;
static void epolls(void) { MUST(epoll_wait(set, &(struct epoll_event){0}, 1, 600000) == 1); }

static void waits_on_a_futex(void) {
    long result = syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){600});
    MUST(word && (result == 0 || errno == EAGAIN));
}

static void waits_for_any_signal(void) {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGCHLD);
    MUST(sigwaitinfo(&all, 0) == SIGUSR2);
}

static void sleeps(void) {
    while (!done) {
        double start = now();
        MUST(usleep(150000) == 0 && now() - start >= 0.15);
    }
}

static void reads_the_clock(void) {
    for (double last = 0, next; !done; last = next) {
        for (int round = 0; round < 200; round++) MUST((next = now()) >= last);
        MUST(sched_getcpu() >= 0);
        usleep(100);
    }
}

static void dawdle(int signal) { usleep(3000); }

// It is nearly always inside a handler, so a recording begins and ends with a frame on its stack.
__attribute__((target("avx"))) static void keeps_vectors(void) {
    if (!__builtin_cpu_supports("avx")) return;
    long id = gettid(), group = getpid(), given[4] = {1, 2, 3, 4}, found[4];
    while (!done) {
        long number = SYS_tgkill;
        asm volatile("vmovdqu %2, %%ymm9; syscall; vmovdqu %%ymm9, %1"
                     : "+a"(number), "=m"(found)
                     : "m"(given), "D"(group), "S"(id), "d"(SIGUSR1)
                     : "rcx", "r11", "xmm9", "memory");
        MUST(memcmp(given, found, sizeof given) == 0);
        given[3]++;
    }
}

static long *shared, *private;
static void counts_in_mappings(void) {
    for (long count = 0; !done; count++, usleep(1000)) {
        MUST(shared[0]++ == count && private[count % 1024] == count / 1024);
        private[count % 1024]++;
    }
    long stored[2];
    int fd = open("mapped", O_RDONLY);
    MUST(pread(fd, stored, 8, 8192) == 8 && pread(fd, stored + 1, 8, 0) == 8);
    MUST(stored[0] == shared[0] && stored[1] == 0);
}

static void prints(void) {
    for (int line = 0; !done; usleep(2000)) dprintf(1, "line %d\n", line++);
}

static void *nothing(void *given) { return given; }

static void makes_threads(void) {
    for (pthread_t thread; !done; usleep(500))
        MUST(!pthread_create(&thread, 0, nothing, 0) && !pthread_join(thread, 0));
}

static void makes_children(void) {
    for (int status; !done; usleep(5000)) {
        pid_t child = fork();
        if (child == 0) {
            FILE *maps = fopen("/proc/self/smaps", "r");
            for (char line[4096]; fgets(line, sizeof line, maps);) MUST(!strstr(line, "pinball-"));
            _exit(fcntl(1016, F_GETFD) == -1 ? 7 : 1);
        }
        MUST(waitpid(child, &status, 0) == child && status == 7 << 8);
        char *words[] = {"sh", "-c", "test ! -e /proc/self/fd/1016 && exit 5", 0};
        MUST(posix_spawnp(&child, "sh", 0, 0, words, environ) == 0);
        MUST(waitpid(child, &status, 0) == child && status == 5 << 8);
    }
}

static void moves_the_break(void) {
    for (; !done; usleep(1000)) {
        char *more = sbrk(1 << 16);
        MUST(more != (char *)-1 && more[60000] == 0);
        more[60000] = 1;
        usleep(1000);
        MUST(more[60000] == 1 && sbrk(-(1 << 16)) != (char *)-1);
    }
}

static void (*const JOBS[])(void) = {
    waits_for_any_signal, reads, polls, polls_with_a_full_mask, epolls, waits_on_a_futex, sleeps,
    reads_the_clock, keeps_vectors, counts_in_mappings, prints,
    makes_threads, makes_children, moves_the_break,
};

// Does a job, and checks that the kernel has the same for the thread afterwards.
static void *work(void *job) {
    char room[1 << 16];
    stack_t stack = {room, 0, sizeof room};
    long base = 0, list[2], size;
    MUST(!sigaltstack(&stack, 0) && !syscall(SYS_arch_prctl, ARCH_SET_GS, job));
    syscall(SYS_get_robust_list, 0, &list[0], &size);
    if (job == reads) pthread_mutex_lock(&robust);
    pthread_barrier_wait(&started);
    ((void (*)(void))job)();
    MUST(!sigaltstack(0, &stack) && stack.ss_sp == room && stack.ss_flags == 0);
    MUST(!syscall(SYS_arch_prctl, ARCH_GET_GS, &base) && base == (long)job);
    MUST(!syscall(SYS_get_robust_list, 0, &list[1], &size) && list[0] == list[1]);
    char *area = (char *)__builtin_thread_pointer() + __rseq_offset;
    MUST(!__rseq_size || (syscall(SYS_rseq, area, 32, 0, RSEQ_SIG) == -1 && errno == EBUSY));
    return 0;
}

int main(int argc, char **argv) {
    int fd = open("mapped", O_RDWR | O_CREAT | O_TRUNC, 0600), jobs = COUNT(JOBS) - 3 * (argc > 1);
    MUST(!ftruncate(fd, 3 * 4096) && !pipe2(ending, O_CLOEXEC));
    private = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    shared = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 8192);
    set = epoll_create1(0);
    epoll_ctl(set, EPOLL_CTL_ADD, ending[0], &(struct epoll_event){EPOLLIN});
    signal(SIGUSR1, dawdle);
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR2);
    sigaddset(&blocked, SIGCHLD);
    sigprocmask(SIG_BLOCK, &blocked, 0);
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&robust, &kind);

    pthread_t threads[COUNT(JOBS)];
    pthread_barrier_init(&started, 0, jobs + 1);
    for (int job = 0; job < jobs; job++) MUST(!pthread_create(&threads[job], 0, work, JOBS[job]));
    pthread_barrier_wait(&started);
    dprintf(1, "ready\n");
    MUST(read(0, &(char){0}, 1) == 0);
    done = word = 1;
    close(ending[1]);
    syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1);
    pthread_kill(threads[0], SIGUSR2);
    for (int job = 0; job < jobs; job++) MUST(!pthread_join(threads[job], 0));
    MUST(pthread_mutex_lock(&robust) == EOWNERDEAD);
    return 0;
}
