// Runs every instruction whose last bits differ between CPUs, in every form, and prints a hash of the results.
#include <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static uint64_t hash;

static void add(const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at++) hash = hash * 1099511628211u ^ ((const uint8_t *)bytes)[at];
}

// The whole destination counts: the lanes that an instruction keeps or clears, too.
#define ESTIMATE(text)                                                                             \
    do {                                                                                           \
        __m256 out;                                                                                \
        __asm__ volatile("vmovups %1, %%ymm3; vmovups %1, %%ymm9; vpermilps $27, %%ymm9, %%ymm9;" \
                         text "; vmovups %%ymm9, %0"                                               \
                         : "=m"(out) : "m"(in) : "xmm3", "xmm9");                                  \
        add(&out, sizeof out);                                                                     \
    } while (0)
#define EVERY_FORM(name)                         \
    ESTIMATE(name "ss %%xmm3, %%xmm9");          \
    ESTIMATE(name "ps %1, %%xmm9");              \
    ESTIMATE(name "ps %%xmm9, %%xmm9");          \
    ESTIMATE("v" name "ss %1, %%xmm3, %%xmm9");  \
    ESTIMATE("v" name "ps %%xmm3, %%xmm9");      \
    ESTIMATE("v" name "ps %%ymm3, %%ymm9");      \
    ESTIMATE("v" name "ps %1, %%ymm9")

static void estimates(uint32_t seed) {
    uint32_t bits[8] = {0, 0x80000000, 0x7f800000, 0x7e800000, 0xff800001, 1};
    for (int lane = 0; lane < 8 && seed; lane++) bits[lane] = seed = seed * 747796405 + 2891336453u;
    __m256 in;
    memcpy(&in, bits, sizeof in);
    EVERY_FORM("rcp");
    EVERY_FORM("rsqrt");
}

// A third value lies under the operands, and must still be there after a push or a pop.
#define TRANSCENDENTAL(name)                                                                  \
    do {                                                                                      \
        long double out[4] = {0};                                                             \
        uint16_t status;                                                                      \
        __asm__ volatile("fninit; fldpi; fldl2t; fldt %2;" name "; fnstsw %0;"                \
                         "fstpt (%1); fstpt 16(%1); fstpt 32(%1); fstpt 48(%1); fninit"       \
                         : "=m"(status) : "r"(out), "m"(in) : "memory");                      \
        add(out, sizeof out);                                                                 \
        add(&status, sizeof status);                                                          \
    } while (0)

static void transcendentals(long double in) {
    TRANSCENDENTAL("fsin");
    TRANSCENDENTAL("fcos");
    TRANSCENDENTAL("fsincos");
    TRANSCENDENTAL("fptan");
    TRANSCENDENTAL("fpatan");
    TRANSCENDENTAL("f2xm1");
    TRANSCENDENTAL("fyl2x");
    TRANSCENDENTAL("fyl2xp1");
}

int main(void) {
    for (uint32_t seed = 0; seed < 300; seed++) estimates(seed);
    printf("estimates %016lx\n", hash);
    fflush(stdout);
    hash = 0;
    for (int step = -3; step < 25; step++) transcendentals(step / 101.0L);
    transcendentals(0x1p70L);
    printf("transcendentals %016lx\n", hash);
}
