// Runs a command on a host that denies some system calls.
//   usage: deny_calls FIRST LAST FIRST_ARGUMENT|any ERRNO|kill COMMAND...
#include "guest.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))

int main(int count, char **words) {
    CHECK(count > 5);
    int is_any = !strcmp(words[3], "any"), error = atoi(words[4]);
    struct sock_filter rules[] = {
        LOAD(nr),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, atoi(words[1]), 0, 4),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, atoi(words[2]), 3, 0),
        LOAD(args[0]),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, strtol(words[3], NULL, 0), 0, !is_any),
        BPF_STMT(BPF_RET | BPF_K, error ? SECCOMP_RET_ERRNO | error : SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(rules), rules}) == 0);
    CHECK(execvp(words[5], words + 5) == 0);
}
