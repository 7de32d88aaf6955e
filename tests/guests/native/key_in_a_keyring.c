// build: gcc -O2
// needs: the keyring calls, which Docker refuses by default
// Kerberos and credential helpers keep their secrets in the kernel's keyrings. This key lives in
// the process's own, and ends with it.
#include "guest.h"
#include <linux/keyctl.h>

int main(void) {
    uint64_t ticket = random64(), read_back = 0;
    long ring = KEY_SPEC_PROCESS_KEYRING;
    long key = syscall(SYS_add_key, "user", "ticket", &ticket, sizeof ticket, ring);
    CHECK(key > 0 && syscall(SYS_keyctl, KEYCTL_SEARCH, ring, "user", "ticket", 0) == key);
    CHECK(syscall(SYS_keyctl, KEYCTL_READ, key, NULL, 0) == sizeof ticket);
    CHECK(syscall(SYS_keyctl, KEYCTL_READ, key, &read_back, sizeof read_back) == sizeof ticket);
    CHECK(read_back == ticket);

    char description[128];
    CHECK(syscall(SYS_keyctl, KEYCTL_DESCRIBE, key, description, sizeof description) > 0);
    CHECK(syscall(SYS_keyctl, KEYCTL_UNLINK, key, ring) == 0);
    SAY("%s held %016lx", description, read_back);
}
