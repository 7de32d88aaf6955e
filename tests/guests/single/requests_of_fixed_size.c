// build: gcc -O2
// Each ioctl and prctl gets a buffer of random bytes, and the output hashes all of it. So a replay
// differs if a request writes more than was logged.
#include "guest.h"
#include <asm/termbits.h>
#include <linux/fs.h>
#include <linux/nsfs.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

// Not in every kernel's headers.
enum { GET_UUID = 0x80111500, GET_MOUNTS_ID = 0x8008b705, GET_PROCESS = 0xc040ff0b };

static uint64_t buffer[64];

// `start` is what the kernel reads.
static void prepare(const void *start, size_t size) {
    fill_random(buffer, sizeof buffer);
    memcpy(buffer, start, size);
}

static void report(unsigned request, int result, int must_work) {
    SAY("%x: %d %016lx", request, result, hash_bytes(buffer, sizeof buffer));
    CHECK(result >= 0 || !must_work);
}

#define ASK(fd, must_work, start, size, ...)                                                       \
    for (unsigned all[] = {__VA_ARGS__}, *each = all; each < all + LENGTH(all); each++)            \
    prepare(start, size), report(*each, ioctl(fd, *each, buffer), must_work)
#define MUST(fd, ...) ASK(fd, 1, "", 0, __VA_ARGS__)
// These depend on the kernel's version, the file system or a privilege.
#define MAY(fd, ...) ASK(fd, 0, "", 0, __VA_ARGS__)

static void ask_a_terminal(void) {
    int master = open("/dev/ptmx", O_RDWR | O_NOCTTY), zeros[2] = {0};
    ASK(master, 1, zeros, 8, TIOCSPTLCK, TIOCPKT, TIOCSWINSZ, TIOCSSOFTCAR, TIOCSETD, TIOCSBRK, TIOCCBRK);
    MUST(master, TCGETS, TCGETS2, TCGETA, TIOCGLCKTRMIOS, TIOCGWINSZ, TIOCGPTN, TIOCGPTLCK, TIOCGPKT,
         TIOCGEXCL, TIOCGDEV, TIOCGETD, TIOCGSOFTCAR, TIOCGPGRP, TIOCOUTQ, FIONREAD);
    int peer = ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY);
    struct termios2 modes;
    CHECK(ioctl(peer, TCGETS2, &modes) == 0);
    ASK(peer, 1, &modes, sizeof modes, TCSETS, TCSETSW, TCSETSF, TCSETS2, TCSETSW2, TCSETSF2);
}

static void ask_a_file(void) {
    int fd = create_file("asked", PAGE);
    MUST(fd, FIOQSIZE, FIGETBSZ, FIONREAD);
    MAY(fd, FS_IOC_GETFLAGS, FS_IOC_GETVERSION, FS_IOC_FSGETXATTR, FS_IOC_GETFSLABEL, GET_UUID);
}

static void ask_a_socket(void) {
    int datagrams = socket(AF_INET, SOCK_DGRAM, 0), stream = socket(AF_INET, SOCK_STREAM, 0);
    struct ifreq loopback = {.ifr_name = "lo"};
    ASK(datagrams, 1, &loopback, sizeof loopback, SIOCGIFFLAGS, SIOCGIFMETRIC, SIOCGIFMTU, SIOCGIFMAP,
        SIOCGIFHWADDR, SIOCGIFINDEX, SIOCGIFTXQLEN, SIOCGIFADDR, SIOCGIFDSTADDR, SIOCGIFBRDADDR,
        SIOCGIFNETMASK);
    loopback = (struct ifreq){.ifr_ifindex = 1};
    ASK(datagrams, 1, &loopback, sizeof loopback, SIOCGIFNAME);
    MUST(stream, FIOGETOWN, SIOCGPGRP, SIOCATMARK, SIOCOUTQNSD);

    struct sockaddr_in self = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof self;
    CHECK(!bind(datagrams, (void *)&self, size) && !getsockname(datagrams, (void *)&self, &size));
    CHECK(sendto(datagrams, "x", 1, 0, (void *)&self, size) == 1 && read(datagrams, buffer, 1) == 1);
    MUST(datagrams, SIOCGSTAMP_OLD, SIOCGSTAMPNS_OLD);
}

static void ask_about_this_process(void) {
    MAY(open("/proc/self/ns/user", O_RDONLY), NS_GET_OWNER_UID, NS_GET_NSTYPE);
    MAY(open("/proc/self/ns/mnt", O_RDONLY), GET_MOUNTS_ID);
    ASK(syscall(SYS_pidfd_open, getpid(), 0), 0, &(uint64_t){1}, 8, GET_PROCESS);
    int options[] = {PR_GET_PDEATHSIG, PR_GET_CHILD_SUBREAPER, PR_GET_TSC, PR_GET_NAME};
    for (int at = 0; at < LENGTH(options); at++)
        prepare("", 0), report(options[at], prctl(options[at], buffer, 0L, 0L, 0L), 1);
    prepare("", 0), report(PR_GET_TID_ADDRESS, prctl(PR_GET_TID_ADDRESS, buffer, 0L, 0L, 0L), 0);
    prepare("", 0), report(PR_SET_MM, prctl(PR_SET_MM, (long)PR_SET_MM_MAP_SIZE, buffer, 0L, 0L), 0);
    prepare("", 0), report(PR_SCHED_CORE, prctl(PR_SCHED_CORE, 0L, 0L, 0L, buffer), 0);
}

int main(void) {
    ask_a_terminal();
    ask_a_file();
    ask_a_socket();
    ask_about_this_process();
}
