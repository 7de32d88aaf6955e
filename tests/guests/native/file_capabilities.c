// build: gcc -O2
// needs: root, and a directory that is not nosuid
// A program with a file capability, such as ping, has it when an ordinary user runs it.
// Like a set-uid program, it could run unrecorded.
#include "guest.h"
#include <linux/capability.h>
#include <sys/sendfile.h>
#include <sys/xattr.h>

enum { NOBODY = 65534, GRANTED = 1 << CAP_IPC_LOCK };

static void copy_self(const char *name, mode_t mode) {
    int from = open("/proc/self/exe", O_RDONLY), to = create_file(name, 0);
    CHECK(from >= 0 && fchmod(to, mode) == 0);
    while (sendfile(to, from, NULL, 1 << 20) > 0) {
    }
    CHECK(close(from) == 0 && close(to) == 0);
}

int main(int argc, char **argv UNUSED) {
    if (argc > 1) {
        struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
        struct __user_cap_data_struct sets[2];
        CHECK(syscall(SYS_capget, &header, sets) == 0);
        CHECK(sets[0].effective == GRANTED);
        return 0;
    }
    CHECK(mkdir("open", 0755) == 0 && chmod("open", 0755) == 0 && chdir("open") == 0);
    copy_self("capable", 0755);
    struct vfs_cap_data grant = {VFS_CAP_REVISION_2 | VFS_CAP_FLAGS_EFFECTIVE, {{GRANTED, 0}}};
    CHECK(setxattr("capable", "security.capability", &grant, XATTR_CAPS_SZ_2, 0) == 0);
    pid_t child = checked_fork();
    if (child == 0)
        CHECK(setuid(NOBODY) == 0 && execl("./capable", "capable", "child", NULL) == 0);
    CHECK(wait_for(child) == 0);
    SAY("granted");
}
