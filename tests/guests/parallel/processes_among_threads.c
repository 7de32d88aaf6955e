// build: gcc -O2 -pthread
// While two threads race, a third forks, spawns, takes signals and at last executes a program.
#include "guest.h"
#include <spawn.h>
#include <sys/wait.h>

static volatile uint64_t shared, signals;

static void count(int number) { signals++, shared = mix(shared, number); }

THREAD(race) {
    for (uint64_t hash = (uint64_t)arg;; shared = hash = mix(hash, shared))
        for (int i = 0; i < 5000; i++)
            hash = mix(hash, i);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        SAY("%s", argv[1]);
        return 0;
    }
    signal(SIGUSR1, count);
    pthread_t threads[] = {spawn(race, 1), spawn(race, 2)};
    char text[20];
    char *again[] = {argv[0], text, 0};
    for (int round = 0; round < 10; round++) {
        pid_t child = fork();
        if (child == 0) {
            SAY("%016lx", shared);
            _exit(0);
        }
        waitpid(child, 0, 0);
        sprintf(text, "%016lx", shared);
        if (posix_spawn(&child, "/proc/self/exe", 0, 0, again, environ) == 0)
            waitpid(child, 0, 0);
        uint64_t before = signals;
        pthread_kill(threads[round % 2], SIGUSR1);
        while (signals == before)
            __builtin_ia32_pause();
    }
    execv("/proc/self/exe", again);
    return 99;
}
