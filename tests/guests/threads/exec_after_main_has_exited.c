// build: gcc -O2 -pthread
// Once the main thread has exited, /proc/self/fd is empty. Executing a descriptor must still work.
#include "guest.h"

static pthread_t main_thread;

THREAD(succeed) {
    char *arguments[] = {"again", "last", NULL};
    join(main_thread);
    while (access("/proc/self/fd/1", F_OK) == 0)
        usleep(1000);
    fexecve((intptr_t)arg, arguments, environ);
    CHECK(!"the execve failed");
}

int main(int count, char **arguments) {
    if (count == 2) {
        SAY("%s", arguments[1]);
        return 0;
    }
    main_thread = pthread_self();
    spawn(succeed, open("/proc/self/exe", O_RDONLY));
    pthread_exit(NULL);
}
