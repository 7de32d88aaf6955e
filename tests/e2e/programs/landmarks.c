// Places for a range to start at, each of which gets the number of its run in rdi. It reads 16 MB
// of random bytes before them, and again after them.
#include "guest.h"
#include <dlfcn.h>

static uint8_t noise[1 << 20];
static long *shared;

static void read_noise(void) {
    for (int round = 0; round < 16; round++) fill_random(noise, sizeof noise);
}

HANDLER(ignore) {}
HANDLER(allow) { mprotect(info->si_addr, PAGE, RW); }

NOINLINE long plain(long number) { return number + 1; }
// Its first instruction uses shared memory, or faults.
void stores(long number, long *to);
ASM(".globl stores; .type stores, @function; stores: mov %rdi, (%rsi); ret");

THREAD(calls_plain) {
    static long next;
    while (next < 200000) plain(++next);
    return 0;
}

int main(int count, char **words) {
    read_noise();
    if (count == 1) {
        plain(-1);
        execl(words[0], words[0], "again", NULL);
    }
    // The calls of other processes do not count.
    if (fork() == 0 || vfork() == 0) _exit(plain(-1));
    on_signal(SIGALRM, ignore, SA_RESTART);
    on_signal(SIGSEGV, allow, 0);
    set_alarm(200, 200);
    join(spawn(calls_plain, 0));
    shared = (long *)map_memory_file(PAGE, MAP_SHARED);
    for (long number = 1; number <= 100; number++)
        stores(number, number % 10 ? shared : (long *)map(PAGE, PROT_NONE, MAP_PRIVATE, -1));
    for (long round = 0; round < 3; round++) {
        void *library = dlopen("./liblandmarks.so", RTLD_NOW);
        long (*indirect)(long) = dlsym(library, "indirect");
        for (long number = 1; number <= 10; number++) indirect(10 * round + number);
        dlclose(library);
    }
    set_alarm(0, 0);
    for (volatile int turn = 0; turn < 100000; turn++) {}
    read_noise();
}
