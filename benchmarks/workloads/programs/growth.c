// Makes many of one thing, to show how its cost grows: growth KIND COUNT
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, MB = 1 << 20, FILE_BYTES = 64 * MB, MOST_ALIVE = 30000 };

static int data_file(void) {
    static unsigned block[MB / 4];
    int file = open("data", O_RDWR | O_CREAT, 0600);
    for (unsigned at = lseek(file, 0, SEEK_END); at < FILE_BYTES; at += MB) {
        for (unsigned word = 0; word < MB / 4; word++)
            block[word] = (at + word) / 16 * 2654435761u;
        if (write(file, block, MB) != MB)
            err(1, "write");
    }
    close(file);
    return open("data", O_RDONLY);
}

static char *checked(char *mapped) {
    if (mapped == MAP_FAILED)
        err(1, "mmap");
    return mapped;
}

static char *map_shared(long number) {
    char *page = checked(mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    *page = number % 100;
    return page;
}

static char *map_part_of_file(long number) {
    static int file;
    if (number == 0)
        file = data_file();
    return checked(mmap(0, PAGE, PROT_READ, MAP_PRIVATE, file, number * 2 * PAGE % FILE_BYTES));
}

// Makes the file if it is missing.
static char *map_small_file(long number) {
    char name[32] = "";
    snprintf(name, sizeof name, "%ld.small", number % MOST_ALIVE);
    int file = open(name, O_RDONLY);
    if (file < 0 && write(file = open(name, O_RDWR | O_CREAT, 0600), name, sizeof name) < 0)
        err(1, "%s", name);
    char *page = checked(mmap(0, PAGE, PROT_READ, MAP_PRIVATE, file, 0));
    close(file);
    return page;
}

// The kernel allows 65,530 mappings, so old ones are unmapped.
static long mappings(long count, char *(*map)(long number)) {
    static char *alive[MOST_ALIVE];
    long sum = 0;
    for (long number = 0; number < count; number++) {
        char **slot = &alive[number % MOST_ALIVE];
        if (*slot)
            munmap(*slot, PAGE);
        *slot = map(number);
        sum += **slot;
    }
    return sum;
}

static void *same(void *argument) { return argument; }

static long threads(long count) {
    long sum = 0;
    for (long number = 0; number < count; number++) {
        pthread_t thread;
        void *result;
        if (pthread_create(&thread, 0, same, (void *)number) || pthread_join(thread, &result))
            errx(1, "thread %ld", number);
        sum += (long)result;
    }
    return sum;
}

static long processes(long count) {
    long sum = 0;
    for (long number = 0; number < count; number++) {
        int status;
        if (fork() == 0)
            _exit(number % 100);
        if (wait(&status) < 0)
            err(1, "process %ld", number);
        sum += WEXITSTATUS(status);
    }
    return sum;
}

// Each pass over the file starts `shift` bytes later, so that no block need come twice.
static long reads(long megabytes, int file, long shift) {
    static char block[MB];
    long sum = 0;
    for (long number = 0; number < megabytes; number++) {
        long pass = number * MB / FILE_BYTES;
        if (pread(file, block, MB, number * MB % FILE_BYTES + pass * shift) <= 0)
            err(1, "read");
        sum += block[number % MB];
    }
    return sum;
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: growth shared|files|small|threads|processes|reads|rereads COUNT");
    long count = atol(argv[2]);
    printf("%ld\n", !strcmp(argv[1], "shared")      ? mappings(count, map_shared)
                    : !strcmp(argv[1], "files")     ? mappings(count, map_part_of_file)
                    : !strcmp(argv[1], "small")     ? mappings(count, map_small_file)
                    : !strcmp(argv[1], "threads")   ? threads(count)
                    : !strcmp(argv[1], "processes") ? processes(count)
                                                    : reads(count, data_file(), strcmp(argv[1], "reads") ? 0 : 64));
}
