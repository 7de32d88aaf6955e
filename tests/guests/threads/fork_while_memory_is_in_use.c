// build: gcc -O2 -pthread
// The first fork after a shared mapping was made comes while another thread waits on it, writes
// from it, or holds a mutex in it.
#include "guest.h"
#include <linux/futex.h>

enum { LONG = 64 * PAGE };
static int channel[2];

THREAD(waits) {
    return (void *)syscall(SYS_futex, arg, FUTEX_WAIT, 0, NULL);
}

static void a_child_wakes_a_thread(void) {
    uint8_t *word = map(PAGE, RW, MAP_SHARED, -1);
    pthread_t waiter = spawn(waits, (intptr_t)word);
    usleep(20000);
    pid_t child = checked_fork();
    if (child == 0) {
        for (int tries = 0; syscall(SYS_futex, word, FUTEX_WAKE, 1) != 1; usleep(1000))
            CHECK(++tries < 10000);
        _exit(0);
    }
    CHECK(wait_for(child) == 0 && join(waiter) == 0);
}

THREAD(writes) {
    CHECK(write(channel[1], arg, LONG) == LONG);
    return NULL;
}

// Advice can split the mapping in two, and the write goes through both.
static void a_write_goes_on(int advice) {
    static uint8_t sent[LONG], received[LONG];
    uint8_t *bytes = map(LONG, RW, MAP_SHARED, -1);
    fill_random(sent, LONG);
    memcpy(bytes, sent, LONG);
    CHECK(madvise(bytes, PAGE, advice) == 0);
    pthread_t writer = spawn(writes, (intptr_t)bytes);
    CHECK(read(channel[0], received, 1) == 1);
    pid_t child = checked_fork();
    if (child == 0) _exit(0);
    for (long done = 1, got; done < LONG; done += got)
        CHECK((got = read(channel[0], received + done, LONG - done)) > 0);
    CHECK(wait_for(child) == 0 && join(writer) == 0 && memcmp(sent, received, LONG) == 0);
}

static pthread_mutex_t *new_mutex(int protocol) {
    pthread_mutex_t *mutex = (void *)map(PAGE, RW, MAP_SHARED, -1);
    init_shared_mutex(mutex, protocol);
    return mutex;
}

static int lock_soon(pthread_mutex_t *mutex) {
    return pthread_mutex_timedlock(mutex, &(struct timespec){time(NULL) + 10, 0});
}

THREAD(locks) {
    CHECK(pthread_mutex_lock(arg) == 0);
    return NULL;
}

static volatile int is_held;

THREAD(holds) {
    locks(arg);
    is_held = 1;
    for (;;) pause();
}

// The owners are a thread that has ended, one that sleeps, and the one that forks.
static void the_owners_are_killed(int protocol) {
    pid_t owner = checked_fork();
    if (owner == 0) {
        pthread_mutex_t *mutexes[] = {new_mutex(protocol), new_mutex(protocol), new_mutex(protocol)};
        join(spawn(locks, (intptr_t)mutexes[0]));
        spawn(holds, (intptr_t)mutexes[1]);
        while (!is_held) usleep(1000);
        locks(mutexes[2]);
        if (checked_fork() != 0) raise(SIGKILL);
        char inherited = 0;
        for (int at = 0; at < LENGTH(mutexes); at++)
            inherited += lock_soon(mutexes[at]) == EOWNERDEAD;
        _exit(write(channel[1], &inherited, 1) != 1);
    }
    char inherited;
    CHECK(wait_for(owner) == 128 + SIGKILL && read(channel[0], &inherited, 1) == 1 && inherited == 3);
}

// The kernel looks for the owner even if nothing else could have the lock.
static void the_owner_does_not_exist(void) {
    uint32_t *word = (void *)map(PAGE, RW, MAP_SHARED, -1);
    *word = FUTEX_TID_MASK;
    CHECK(syscall(SYS_futex, word, FUTEX_TRYLOCK_PI) == -1 && errno == ESRCH);
}

int main(void) {
    CHECK(pipe(channel) == 0);
    the_owner_does_not_exist();
    a_child_wakes_a_thread();
    a_write_goes_on(MADV_NORMAL);
    a_write_goes_on(MADV_DONTFORK);
    the_owners_are_killed(PTHREAD_PRIO_NONE);
    the_owners_are_killed(PTHREAD_PRIO_INHERIT);
    SAY("done");
}
