// Runs a command as Docker does by default: as an ordinary user, with the system calls refused that
// its seccomp profile leaves out or keeps for capabilities. ptrace is refused too, as before Linux 4.8.
#define _GNU_SOURCE
#include <errno.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define IF(call, length) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, length)
#define DENY(call) IF(call, 1), FAIL(EPERM)
#define DENY_WITH(call, bits) \
    IF(call, 4), LOAD(args[0]), BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, 1), FAIL(EPERM), ALLOW

enum { NOBODY = 65534, NAMESPACES = 0x7e020000, LAST_KNOWN = 450 };

int main(int count, char **command) {
    struct sock_filter rules[] = {
        LOAD(nr), IF(clone3, 1), FAIL(ENOSYS), DENY_WITH(clone, NAMESPACES),
        DENY_WITH(personality, ADDR_NO_RANDOMIZE),
        DENY(unshare), DENY(setns), DENY(mount), DENY(umount2), DENY(chroot), DENY(pivot_root), DENY(bpf),
        DENY(perf_event_open), DENY(userfaultfd), DENY(kcmp), DENY(pidfd_getfd), DENY(process_madvise),
        DENY(ptrace), DENY(process_vm_readv), DENY(process_vm_writev), DENY(open_by_handle_at),
        DENY(io_uring_setup), DENY(keyctl), DENY(add_key), DENY(request_key), DENY(get_mempolicy),
        DENY(set_mempolicy), DENY(mbind), DENY(move_pages), DENY(migrate_pages), DENY(fanotify_init),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, LAST_KNOWN, 0, 1), FAIL(ENOSYS), ALLOW,
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (getuid() == 0 && (setgroups(0, 0) || setgid(NOBODY) || setuid(NOBODY))) return 99;
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return 99;
    return execvp(command[1], command + 1);
}
