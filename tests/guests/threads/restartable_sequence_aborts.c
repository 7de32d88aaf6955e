// build: gcc -O2 -pthread
// needs: a C library and a kernel with rseq
// Threads on one CPU add to a counter without a lock, in a sequence that starts again if it is preempted.
#include "guest.h"
#include <sys/rseq.h>

enum { THREADS = 3, ADDITIONS = 3000 };
static long counter;

static struct rseq *own_area(void) {
    return (struct rseq *)((char *)__builtin_thread_pointer() + __rseq_offset);
}

THREAD(add) {
    long restarts = 0;
    for (int i = 0; i < ADDITIONS; i++)
        __asm__ volatile(".pushsection .data\n.balign 32\n1: .quad 0, 3f, 4f - 3f, 5f\n.popsection\n"
                         "2: lea 1b(%%rip), %%rax\nmov %%rax, %[section]\n"
                         "3: mov %[counter], %%rax\nmov $2000, %%ecx\n6: dec %%ecx\njnz 6b\n"
                         "inc %%rax\nmov %%rax, %[counter]\n"
                         "4: jmp 7f\n.long 0x53053053\n"
                         "5: inc %[restarts]\njmp 2b\n7:"
                         : [counter] "+m"(counter), [section] "=m"(own_area()->rseq_cs),
                           [restarts] "+r"(restarts)::"rax", "rcx", "cc");
    return (void *)restarts;
}

int main(void) {
    cpu_set_t allowed, one;
    CHECK(__rseq_size > 0 && sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        if (CPU_ISSET(cpu, &allowed))
            CHECK(sched_setaffinity(0, sizeof one, &one) == 0 && (int)own_area()->cpu_id == cpu);
    }
    pthread_t threads[THREADS];
    long restarts = 0;
    for (int i = 0; i < THREADS; i++)
        threads[i] = spawn(add, 0);
    for (int i = 0; i < THREADS; i++)
        restarts += join(threads[i]);
    CHECK(counter == THREADS * ADDITIONS);
    SAY("%ld restarts", restarts);
}
