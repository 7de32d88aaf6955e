// build: gcc -O2
// Requests whose argument says how much the kernel writes, or where. The output hashes all of it.
#include "guest.h"
#include <linux/ethtool.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { GET_AUXV = 0x41555856 };

static void list_extents(void) {
    static struct {
        struct fiemap header;
        struct fiemap_extent extents[4];
    } list = {.header = {.fm_length = ~0UL, .fm_flags = FIEMAP_FLAG_SYNC, .fm_extent_count = 4}};
    int fd = create_file("sparse", 0);
    CHECK(pwrite(fd, "a", 1, 0) == 1 && pwrite(fd, "b", 1, 1 << 20) == 1);
    CHECK(ioctl(fd, FS_IOC_FIEMAP, &list) == 0 ? list.extents[0].fe_length > 0 : errno == EOPNOTSUPP);
    SAY("extents %016lx", hash_bytes(&list, sizeof list));
}

static void ask_for_the_link(struct ethtool_value *link) {
    *link = (struct ethtool_value){.cmd = ETHTOOL_GLINK, .data = 7};
    struct ifreq request = {.ifr_name = "lo", .ifr_data = (void *)link};
    request.ifr_name[IFNAMSIZ - 1] = 'x';
    CHECK(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCETHTOOL, &request) == 0 && link->data <= 1);
    CHECK(request.ifr_name[IFNAMSIZ - 1] == 0 && request.ifr_data == (void *)link);
    SAY("link %u", link->data);
}

// With no list, the kernel says how long it would be.
static void list_interfaces(uint8_t *page) {
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifconf all = {0}, listed = {.ifc_len = PAGE - 1, .ifc_buf = memset(page, 7, PAGE)};
    CHECK(ioctl(fd, SIOCGIFCONF, &all) == 0 && ioctl(fd, SIOCGIFCONF, &listed) == 0);
    CHECK(listed.ifc_len == all.ifc_len || all.ifc_len >= PAGE);
    CHECK(listed.ifc_buf == (char *)page && page[listed.ifc_len] == 7);
    CHECK(listed.ifc_len == 0 || if_nametoindex(listed.ifc_req->ifr_name) != 0);
    SAY("interfaces %016lx", hash_bytes(page, PAGE));
}

// Linux 6.4 and later have it.
static void read_auxiliary_vector(void) {
    static uint64_t vector[128];
    long size = prctl(GET_AUXV, vector, sizeof vector, 0L, 0L);
    CHECK(size > 0 || errno == EINVAL);
    for (uint64_t *entry = vector; size > 0 && entry[0] != AT_ENTRY; entry += 2)
        CHECK(entry[2] != AT_NULL && (entry[2] != AT_ENTRY || entry[3] == getauxval(AT_ENTRY)));
    SAY("vector %016lx", hash_bytes(vector, sizeof vector));
}

int main(void) {
    list_extents();
    uint8_t *pages[] = {map(PAGE, RW, MAP_PRIVATE, -1), map(PAGE, RW, MAP_SHARED, create_file("shared", PAGE))};
    for (int at = 0; at < LENGTH(pages); at++) {
        ask_for_the_link((void *)pages[at]);
        list_interfaces(pages[at]);
    }
    read_auxiliary_vector();
}
