// build: gcc -O2
// Returns that match no call, from ever new depths of a stack, to places whose addresses share
// their low 16 bits. Each place is first reached when the ones before it are well known.
#include "guest.h"

enum { PLACES = 3, APART = 1 << 16, DEPTHS = 1000 };

// Switches to `stack`, returns to `place`, and gives back what that leaves in eax.
uint32_t return_to(const void *place, void *stack);
ASM(R"(
return_to:
    mov %rsp, %rdx
    mov %rsi, %rsp
    push %rdi
    ret
)");

int main(void) {
    uint8_t *code = map(PLACES * APART, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    static uint64_t stack[PLACES * DEPTHS + 1];
    uint32_t base = random64();
    for (int place = 0; place < PLACES; place++) {
        memcpy(code + place * APART, "\x48\x89\xd4", 3);  // mov %rdx, %rsp
        emit_return(code + place * APART + 3, base + place);
    }
    CHECK(mprotect(code, PLACES * APART, RX) == 0);
    for (int known = 1; known <= PLACES; known++)
        for (int turn = 0; turn < 2 * DEPTHS; turn++) {
            int place = turn % known;
            uint64_t *top = stack + known * DEPTHS - turn / 2;
            CHECK(return_to(code + place * APART, top) == base + place);
        }
    SAY("%x", base);
}
