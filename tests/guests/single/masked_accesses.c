// build: gcc -O2
// Instructions that use only some elements: in shared memory that changes behind their back, and
// with a fault halfway.
#include "guest.h"
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2"), noipa))
#define AVX512 __attribute__((target("avx512f,avx512bw"), noipa))

// Each sets the first and the third int to 7, or only the first if it packs them.
static void by_maskmovdqu(int *to) {
    _mm_maskmoveu_si128(_mm_set1_epi32(7), _mm_setr_epi32(-1, 0, -1, 0), (char *)to);
    _mm_sfence();
}
AVX2 static void by_vpmaskmov(int *to) {
    __asm__("vpmaskmovd %1, %2, %0" : "+m"(*(__m256i *)to)
            : "x"(_mm256_set1_epi32(7)), "x"(_mm256_setr_epi32(-1, 0, -1, 0, 0, 0, 0, 0)));
}
AVX2 static void by_vmaskmovps(int *to) {
    __asm__("vmaskmovps %1, %2, %0" : "+m"(*(__m256i *)to)
            : "x"(_mm256_set1_epi32(7)), "x"(_mm256_setr_epi32(-1, 0, -1, 0, 0, 0, 0, 0)));
}
AVX512 static void by_mask(int *to) { _mm512_mask_storeu_epi8(to, 0xf0f, _mm512_set1_epi32(7)); }
AVX512 static void by_scatter(int *to) {
    _mm512_mask_i32scatter_epi32(to, 3, _mm512_setr4_epi32(0, 2, 1, 3), _mm512_set1_epi32(7), 4);
}
AVX512 static void by_compress(int *to) {
    _mm512_mask_compressstoreu_epi32(to, 8, _mm512_set1_epi32(7));
    to[2] = 7;
}

// The elements that are left out lie past the end of the file.
static void store_in_shared(void (*store)(int *)) {
    int fd = create_file("shared", PAGE), before[4] = {1, 2, 3, 4}, after[4];
    int *last = (int *)(map(2 * PAGE, RW, MAP_SHARED, fd) + PAGE) - 4;
    CHECK(pwrite(fd, before, 16, PAGE - 16) == 16);
    store(last);
    CHECK(pread(fd, after, 16, PAGE - 16) == 16);
    CHECK(after[0] == 7 && after[1] == 2 && after[2] == 7 && after[3] == 4);
    CHECK(memcmp(last, after, 16) == 0);
}

static int *pages;

// What was stored before the fault is not stored again.
HANDLER(allow) {
    SAY("%016lx", hash_bytes(pages, PAGE));
    CHECK(mprotect((char *)pages + PAGE, PAGE, RW) == 0);
}

static void forbid_second_page(int flags) {
    pages = (int *)(flags == MAP_SHARED ? map_memory_file(2 * PAGE, flags) : map(2 * PAGE, RW, flags, -1));
    fill_random(pages, 2 * PAGE);
    CHECK(mprotect((char *)pages + PAGE, PAGE, PROT_NONE) == 0);
}

AVX2 static void gather_across_a_fault(int flags) {
    forbid_second_page(flags);
    __m256i at = _mm256_setr_epi32(0, 300, 600, 900, 1200, 1500, 1800, 5);
    __m256i got = _mm256_i32gather_epi32(pages, at, 4);
    for (int n = 0; n < 8; n++)
        CHECK(((__v8si)got)[n] == pages[((__v8si)at)[n]]);
}

AVX512 static void scatter_across_a_fault(int flags) {
    forbid_second_page(flags);
    __m512i at = _mm512_setr_epi64(0, 300, 600, 900, 1200, 1500, 1800, 5);
    _mm512_i64scatter_epi32(pages, at, _mm256_set1_epi32(9), 4);
    for (int n = 0; n < 8; n++)
        CHECK(pages[at[n]] == 9);
}

int main(void) {
    on_signal(SIGSEGV, allow, 0);
    store_in_shared(by_maskmovdqu);
    if (__builtin_cpu_supports("avx2")) {
        store_in_shared(by_vpmaskmov);
        store_in_shared(by_vmaskmovps);
        gather_across_a_fault(MAP_PRIVATE);
        gather_across_a_fault(MAP_SHARED);
    }
    if (__builtin_cpu_supports("avx512bw")) {
        store_in_shared(by_mask);
        store_in_shared(by_scatter);
        store_in_shared(by_compress);
        scatter_across_a_fault(MAP_PRIVATE);
        scatter_across_a_fault(MAP_SHARED);
    }
    SAY("done");
}
