// build: gcc -O2 -pthread
// Threads take nodes from a lock-free stack and give them back, with a long computation in between.
// The stack has no tag against reuse, so a pop that is overtaken can hand one node to two threads.
#include "guest.h"

enum { THREADS = 4, NODES = 6, ROUNDS = 150 };

static struct Node { struct Node *next; int users; } nodes[NODES], *top;

static void push(struct Node *node) {
    node->next = __atomic_load_n(&top, __ATOMIC_SEQ_CST);
    while (!__atomic_compare_exchange_n(&top, &node->next, node, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
}

static struct Node *pop(void) {
    struct Node *node = __atomic_load_n(&top, __ATOMIC_SEQ_CST);
    while (node && !__atomic_compare_exchange_n(&top, &node, node->next, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
    return node;
}

static void compute(void) {
    for (volatile int step = 0; step < 50000; step++) {}
}

THREAD(works) {
    for (int round = 0; round < ROUNDS; round++, compute()) {
        struct Node *node = pop();
        if (!node || __atomic_fetch_add(&node->users, 1, __ATOMIC_SEQ_CST))
            _exit(1);
        compute();
        __atomic_fetch_sub(&node->users, 1, __ATOMIC_SEQ_CST);
        push(node);
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    for (int at = 0; at < NODES; at++)
        push(nodes + at);
    for (int at = 0; at < THREADS; at++)
        threads[at] = spawn(works, 0);
    for (int at = 0; at < THREADS; at++)
        CHECK(pthread_join(threads[at], NULL) == 0);
}
