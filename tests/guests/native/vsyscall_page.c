// build: gcc -O2
// needs: a kernel that was not booted with vsyscall=none
// Old static programs ask for the time by calling fixed addresses, which the kernel emulates.
#include "guest.h"

static long call_entry(int entry, void *result) {
    return ((long (*)(void *, void *, void *))(0xffffffffff600000 + 0x400L * entry))(result, 0, 0);
}

int main(void) {
    struct timeval now = {0};
    time_t seconds = 0;
    unsigned cpu = -1;
    CHECK(call_entry(0, &now) == 0 && now.tv_sec > 0);
    CHECK(call_entry(1, &seconds) == seconds && seconds > 0);
    CHECK(call_entry(2, &cpu) == 0 && cpu != -1u);
    SAY("%ld.%06ld %ld on CPU %u", now.tv_sec, now.tv_usec, seconds, cpu);
}
