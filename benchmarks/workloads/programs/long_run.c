// long_run MEGABYTES SECONDS: keeps rewriting a table, and has landmarks for a debugger.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { VISITS = 200000 };
volatile long written_early, last_visit;

__attribute__((noinline)) void visit(long number) { last_visit = number; }
__attribute__((noinline)) void visited(void) { last_visit = 0; }
__attribute__((noinline)) void near_the_end(void) { last_visit = 1; }

int main(int argc, char **argv) {
    size_t words = atol(argv[1]) << 17;
    unsigned long *table = calloc(words, sizeof *table), state = 1;
    written_early = 1;
    for (long number = 0; number < VISITS; number++) visit(number);
    visited();
    for (size_t at = 0; clock() < atof(argv[2]) * CLOCKS_PER_SEC;) {
        for (int step = 0; step < 1 << 20; step++, at = at + 1 == words ? 0 : at + 1) {
            state = state * 6364136223846793005 + table[at] + 1;
            table[at] = state >> 48;
        }
    }
    near_the_end();
    printf("%lx\n", state);
}
