// Each case has one bug, in the function `culprit_NAME`. The first argument names the case.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define APART __attribute__((noipa))

struct node { struct node *next; long value; };
struct user { char name[16]; struct node *home; void (*greet)(void); };

static struct node *head, *copy;
static struct user *user;
static long *table, divisor = 4;
static volatile long sink;

APART static void busy(long rounds) { while (rounds--) { void *volatile block = malloc(4000); free(block); } }
APART static void nothing(void) {}
APART static void visit(struct node *node) { sink = node->next->value; }
APART static void visit_user(void) { sink = user->home->value; }

APART static void make(void) {
    head = malloc(sizeof *head), user = malloc(sizeof *user);
    // With a block after it, `head` cannot grow in place, whatever the C library has freed before.
    sink = (long)malloc(2000);
    *head = (struct node){head, 1};
    *user = (struct user){"", head, nothing};
}

APART static void culprit_freed(void) { free(head); nothing(); }
APART static void reuse(void) { memset(copy = malloc(sizeof *copy), 'x', sizeof *copy); }
APART static void culprit_moved(void) { copy = realloc(head, 1000); nothing(); }
APART static void culprit_overrun(const char *name) { strcpy(user->name, name); nothing(); }
APART static void culprit_bytes(int length) { for (int i = 0; i < length; i++) ((volatile char *)user)[i] = 'b'; }
APART static void culprit_null(void) { user->home = 0; }
APART static void pass_on(void) { head->next = user->home; }
APART static void culprit_callback(void) { user->greet = (void (*)(void))0x1234; }
APART static FILE *culprit_open(void) { FILE *file = fopen("missing.cfg", "r"); nothing(); return file; }
APART static char *culprit_unset(void) { char *value = getenv("NOT_SET"); nothing(); return value; }
APART static void culprit_unmapped(void) { munmap(table, 1 << 20); nothing(); }
APART static void culprit_large(void) { free(table); nothing(); }
APART static void culprit_protected(void) { mprotect(table, 4096, PROT_READ); nothing(); }
APART static void culprit_zero(void) { divisor = 0; }
APART static void culprit_index(void) { divisor = 1L << 40; }
APART static void culprit_header(size_t length) { memset(table, 'h', length); nothing(); }
APART static void culprit_read(int from) { sink = read(from, user->name, 24); nothing(); }
APART static void culprit_smash(const char *text) { char small[8]; strcpy(small, text); sink = small[0]; }
APART static long culprit_depth(long depth) { volatile long own = depth; return depth < 0 ? 0 : culprit_depth(depth + 1) + own; }
APART static void *culprit_thread(void *unused) { user->home = 0; return unused; }

// The pointer stays in a register for millions of instructions.
APART static void hold(void) {
    struct node *node = user->home;
    for (int round = 0; round < 20000; round++) busy(1);
    sink = node->value;
}

static void report(int number) { fputs("crashed\n", stderr); abort(); }
static void raise_again(int number) { signal(number, SIG_DFL); raise(number); }

int main(int count, char **words) {
#define CASE(name) else if (!strcmp(words[1], name))
    char text[64] = {0};
    memset(text, 'A', 31);
    make();
    busy(count > 2 ? atol(words[2]) : 0);
    if (count < 2) return 2;
    CASE("freed") culprit_freed(), busy(1000), visit(head);
    CASE("reused") culprit_freed(), reuse(), busy(1000), visit(head);
    CASE("recycled") culprit_freed(), reuse(), free(copy), reuse(), free(copy), reuse(), visit(head);
    CASE("moved") culprit_moved(), visit(head);
    CASE("twice") copy = head, culprit_freed(), busy(1000), free(copy);
    CASE("overrun") culprit_overrun(text), busy(1000), visit_user();
    CASE("bytes") culprit_bytes(24), visit_user();
    CASE("null") culprit_null(), busy(1000), pass_on(), busy(1000), visit(head);
    CASE("held") culprit_null(), hold();
    CASE("handled") signal(SIGSEGV, report), culprit_null(), visit_user();
    CASE("raised") signal(SIGSEGV, raise_again), culprit_null(), visit_user();
    CASE("unset") sink = strlen(culprit_unset());
    CASE("callback") culprit_callback(), user->greet();
    CASE("open") sink = fgetc(culprit_open());
    CASE("zero") culprit_zero(), sink = count / divisor;
    CASE("index") table = malloc(80), culprit_index(), sink = table[divisor];
    CASE("large") table = malloc(1 << 20), culprit_large(), sink = table[100];
    CASE("header") table = malloc(5000), culprit_header(5016), copy = malloc(9000);
    CASE("smash") culprit_smash(text);
    CASE("depth") sink = culprit_depth(0);
    CASE("read") {
        int ends[2];
        if (pipe(ends) == 0 && write(ends[1], text, 24) == 24) culprit_read(ends[0]), visit_user();
    } CASE("thread") {
        pthread_t thread;
        pthread_create(&thread, 0, culprit_thread, 0), pthread_join(thread, 0), visit_user();
    } CASE("exit") {
        puts("starting");
        if (!culprit_open()) perror("no configuration"), exit(3);
    } else {
        table = mmap(0, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        (strcmp(words[1], "unmapped") ? culprit_protected : culprit_unmapped)();
        table[5] = 1;
    }
}
