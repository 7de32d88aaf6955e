// build: gcc -O2
// A host unloads a plugin that was installed some time ago, copies the new version over the file,
// and loads that. Nothing is written while it is mapped, so this is the proper way to reload.
#include "guest.h"
#include <dlfcn.h>

typedef const char *version_function(void);

// A constant of the library at `path`: its first byte, and its offset in memory and in the file.
static char version_of(const char *path, off_t *offset) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library != NULL);
    const char *version = ((version_function *)dlsym(library, "zlibVersion"))();
    Dl_info place;
    CHECK(dladdr(version, &place));
    *offset = version - (char *)place.dli_fbase;
    char first = *version;
    CHECK(dlclose(library) == 0);
    return first;
}

static void install(const char *bytes, ssize_t size) {
    int fd = create_file("plugin.so", 0);
    CHECK(write(fd, bytes, size) == size && close(fd) == 0);
}

int main(void) {
    static char bytes[1 << 20];
    Dl_info zlib;
    CHECK(dladdr(dlsym(dlopen("libz.so.1", RTLD_NOW), "zlibVersion"), &zlib));
    ssize_t size = read(open(zlib.dli_fname, O_RDONLY), bytes, sizeof bytes);
    install(bytes, size);
    CHECK(fsync(open("plugin.so", O_RDONLY)) == 0);  // it now looks as if it will stay as it is
    usleep(50000);

    off_t offset;
    char old = version_of("./plugin.so", &offset);
    bytes[offset] = '9';
    install(bytes, size);
    char new = version_of("./plugin.so", &offset);
    CHECK(old == '1' && new == '9');
    SAY("version %c, then %c", old, new);
}
