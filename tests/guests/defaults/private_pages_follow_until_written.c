// build: gcc -O2
// Each page of a private mapping follows its file until the process writes to it, whether the file
// is changed by a call or through another process's mapping. Truncation drops written pages too.
#include "guest.h"

enum { PAGES = 300 };

static int to_writer[2], to_reader[2];

static void pass(int *out, int *in) {
    char token = 0;
    CHECK(write(out[1], &token, 1) == 1 && read(in[0], &token, 1) == 1);
}

int main(void) {
    int fd = create_file("table", PAGES * PAGE);
    CHECK(pipe(to_writer) == 0 && pipe(to_reader) == 0);
    pid_t writer = checked_fork();
    if (writer == 0) {
        die_with_parent();
        uint8_t *shared = map(PAGES * PAGE, RW, MAP_SHARED, fd);
        for (int round = 1; round < 20; round++) {
            shared[PAGE] = shared[(PAGES - 1) * PAGE] = round;
            pass(to_reader, to_writer);
        }
        CHECK(ftruncate(fd, 0) == 0 && ftruncate(fd, PAGES * PAGE) == 0);
        _exit(write(to_reader[1], "", 1) != 1);
    }
    char token;
    CHECK(read(to_reader[0], &token, 1) == 1);
    usleep(50000);
    volatile uint8_t *own = map(PAGES * PAGE, RW, MAP_PRIVATE, fd);
    uint64_t before = hash_bytes((void *)own, PAGES * PAGE);
    own[PAGE] = 77;
    for (int round = 1; round < 20; round++) {
        CHECK(own[PAGE] == 77 && own[(PAGES - 1) * PAGE] == round);
        pass(to_writer, to_reader);
    }
    CHECK(own[PAGE] == 0 && own[(PAGES - 1) * PAGE] == 0 && wait_for(writer) == 0);
    SAY("%lx", before);
}
