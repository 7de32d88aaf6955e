// Each case never ends. The first argument names it.
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noipa))

static pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER, journal = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t index_lock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t ready = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t both;
static volatile int is_done;

APART static void take_accounts(void) { is_done = pthread_mutex_lock(&accounts); }
APART static void take_journal(void) { is_done = pthread_mutex_lock(&journal); }
APART static void take_index(void) { is_done = pthread_rwlock_wrlock(&index_lock); }
APART static void read_index(void) { is_done = pthread_rwlock_rdlock(&index_lock); }

APART static void *order(void *unused) {
    take_journal(), pthread_barrier_wait(&both), take_accounts();
    return unused;
}

APART static void *reader(void *unused) {
    take_journal(), pthread_barrier_wait(&both), pthread_rwlock_rdlock(&index_lock);
    return unused;
}

APART static void *writer(void *unused) {
    take_journal(), pthread_barrier_wait(&both), take_index();
    return unused;
}

APART static void *leaves(void *unused) { take_accounts(); return unused; }
APART static void *signals_early(void *unused) { pthread_cond_signal(&ready); return unused; }

APART static void *spins(void *unused) {
    while (!is_done)
        __builtin_ia32_pause();
    return unused;
}

APART static void *polls(void *unused) {
    while (!is_done)
        usleep(10000);
    return unused;
}

int main(int count, char **words) {
#define CASE(name, function) if (!strcmp(words[1], name) && !pthread_create(&other, 0, function, 0))
    pthread_t other;
    pthread_barrier_init(&both, 0, 2);
    CASE("order", order) take_accounts(), pthread_barrier_wait(&both), take_journal();
    CASE("reader", reader) take_index(), pthread_barrier_wait(&both), take_journal();
    CASE("writer", writer) read_index(), pthread_barrier_wait(&both), take_journal();
    CASE("left", leaves) pthread_join(other, 0), take_accounts();
    CASE("wake", signals_early) pthread_join(other, 0), take_journal(), pthread_cond_wait(&ready, &journal);
    CASE("spins", spins) pthread_join(other, 0);
    CASE("polls", polls) pthread_join(other, 0);
}
