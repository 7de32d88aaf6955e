// build: gcc -O2
// A monitor keeps entries of /proc open and reads them again and again, for itself and for a child.
#include "guest.h"

static const char *text_of(int fd) {
    static char text[1 << 18];
    size_t length = 0;
    for (ssize_t got; (got = pread(fd, text + length, 1000, length)) > 0;)
        length += got;
    text[length] = 0;
    return text;
}

static int open_entry(pid_t pid, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    int fd = open(path, O_RDONLY);
    CHECK(fd >= 0);
    return fd;
}

static int has_mapping(int fd, const void *start) {
    char line[32];
    snprintf(line, sizeof line, "\n%lx-", (uintptr_t)start);
    return strstr(text_of(fd), line) != NULL;
}

int main(void) {
    int maps = open_entry(getpid(), "maps"), sizes = open_entry(getpid(), "statm");
    long before = atol(text_of(sizes));
    void *added = map(100 * PAGE, PROT_READ, MAP_SHARED, -1);
    CHECK(has_mapping(maps, added) && atol(text_of(sizes)) == before + 100);
    CHECK(has_mapping(open_entry(getpid(), "smaps"), added) && !strstr(text_of(maps), "pinball-"));

    pid_t child = checked_fork();
    if (child == 0) {
        die_with_parent();
        pause();
    }
    CHECK(munmap(added, 100 * PAGE) == 0 && !has_mapping(maps, added));
    CHECK(has_mapping(open_entry(child, "maps"), added));
    CHECK(atol(text_of(open_entry(child, "statm"))) == before + 100);
    CHECK(strstr(text_of(open_entry(child, "status")), "SigCgt:\t0000000000000000"));

    struct rlimit small = {123 << 20, 456 << 20}, found;
    CHECK(prlimit(child, RLIMIT_AS, &small, NULL) == 0 && prlimit(child, RLIMIT_AS, NULL, &found) == 0);
    CHECK(found.rlim_max == small.rlim_max && strstr(text_of(open_entry(child, "limits")), " 128974848 "));
    CHECK(kill(child, SIGKILL) == 0 && wait_for(child) == 128 + SIGKILL);
    SAY("true");
}
