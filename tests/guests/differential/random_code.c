// build: gcc -O1
// Makes up functions of random instructions from the seed in its argument, runs them, and prints a
// hash of the registers, flags and memory after each. The CPU and the translator must agree.
// With a second argument the data is shared memory, and is also changed through a second mapping.
#include "guest.h"

enum { FUNCTIONS = 400, DATA = 256, RCX = 1, RSP = 4, GS_BASE = 0x1230, ARCH_SET_GS = 0x1001 };

// The code runs once near the code cache and once far from it. Its data follows it.
static uint8_t *const places[] = {(uint8_t *)0x6000000, (uint8_t *)0x200000000000};
static uint8_t *at, *data;
static uint64_t dice;
uint64_t state[17];

// Loads `state` (the flags come last), calls the code, and stores it again.
void run(void *code);
ASM(R"(
run:
    .irp r, rbx, rbp, r12, r13, r14, r15, rdi
    push %\r
    .endr
    pushq state + 128(%rip)
    popfq
    .set slot, 0
    .irp r, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    .ifnc \r, rsp
    mov state + slot(%rip), %\r
    .endif
    .set slot, slot + 8
    .endr
    call *(%rsp)
    .set slot, 0
    .irp r, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    .ifnc \r, rsp
    mov %\r, state + slot(%rip)
    .endif
    .set slot, slot + 8
    .endr
    pushfq
    popq state + 128(%rip)
    .irp r, rdi, r15, r14, r13, r12, rbp, rbx
    pop %\r
    .endr
    ret
)");

static unsigned roll(unsigned sides) {
    dice = dice * 6364136223846793005UL + 1442695040888963407UL;
    return (dice >> 33) % sides;
}

// Any register but rsp, and often those that a translator likes to borrow.
static int any_register(void) {
    int number = roll(3) ? roll(16) : 10 + roll(2);
    return number == RSP ? RCX : number;
}

static void byte(int value) {
    *at++ = value;
}

static void distance_to(const uint8_t *target, int bytes_after) {
    int32_t distance = target - (at + 4 + bytes_after);
    memcpy(at, &distance, 4);
    at += 4;
}

// `opcode` may have 0x0f in its second byte. The operand is a register, or else data behind rip.
static void encode(int wide, int opcode, int reg, int in_memory, int immediate_bytes) {
    int other = any_register(), is_behind_gs = in_memory && roll(8) == 0;
    if (is_behind_gs)
        byte(0x65);
    byte(0x40 | wide << 3 | reg >> 3 << 2 | other >> 3);
    if (opcode >> 8)
        byte(opcode >> 8);
    byte(opcode);
    byte((in_memory ? 5 : 0xc0 | (other & 7)) | (reg & 7) << 3);
    if (in_memory)
        distance_to(data + 8 + roll(DATA - 32) - (is_behind_gs ? GS_BASE : 0), immediate_bytes);
    while (immediate_bytes--)
        byte(roll(256));
}

// movs, stos or cmps, within the data and perhaps overlapping.
static void string(void) {
    for (int pointer = 0x35; pointer <= 0x3d; pointer += 8)
        byte(0x48), byte(0x8d), byte(pointer), distance_to(data + roll(DATA / 2), 0);
    byte(0xb9), byte(roll(DATA / 16)), byte(0), byte(0), byte(0);
    if (roll(4))
        byte(0xf3);
    byte(0x40 | roll(2) << 3), byte((int[]){0xa4, 0xaa, 0xa6}[roll(3)] + roll(2));
}

static void straight(void) {
    int wide = roll(2), reg = any_register(), in_memory = roll(4) == 0;
    switch (roll(18)) {
    case 0: return encode(wide, 0x83, roll(8), in_memory, 1);               // arithmetic with a constant
    case 1: return encode(wide, 0x0f40 + roll(16), reg, in_memory, 0);      // cmov
    case 2: return encode(0, 0x0f90 + roll(16), 0, in_memory, 0);           // set
    case 3: return encode(wide, 0xff, roll(2), in_memory, 0);               // inc, dec
    case 4: return encode(wide, 0xf7, 2 + roll(2), in_memory, 0);           // not, neg
    case 5: return encode(wide, 0x85 + 2 * roll(4), reg, in_memory, 0);     // test, xchg, mov
    case 6: return encode(wide, 0x8d, reg, 1, 0);                           // lea
    case 7: return encode(wide, roll(2) ? 0xd1 : 0xd3, roll(6), 0, 0);      // shifts, also by cl
    case 8: return encode(wide, roll(2) ? 0x0fc1 : 0x0fb1, reg, in_memory, 0);  // xadd, cmpxchg
    case 9: return byte(roll(2) ? 0xf5 : 0x9f);                             // cmc, lahf
    case 10: return byte(0xf0), encode(wide, roll(2) ? 0x0fc1 : 0x0fb1, reg, 1, 0);  // the same, locked
    case 11: return byte(0xf0), encode(0, 8 * roll(7), reg, 1, 0);          // locked, on a byte
    case 12: return byte(0x66), encode(0, 8 * roll(8) + 1, reg, 1, 0);      // on two bytes
    case 13: return encode(0, 0x0f10, 0, 1, 0), encode(0, 0x0f11, 0, 1, 0);  // movups, there and back
    case 14: return encode(0, 0xff, 6, 1, 0), encode(0, 0x8f, 0, roll(2), 0);  // push, pop
    case 15: return string();
    default: return encode(wide, 8 * roll(8) + 1 + 2 * roll(2), reg, in_memory, 0);
    }
}

static void block(int depth);

// Emits a block behind a branch whose opcode has just been emitted.
static void skipped_block(int depth, int returns) {
    uint8_t *distance = at;
    at += 4;
    block(depth);
    if (returns)
        byte(0xc3);
    uint8_t *end = at;
    at = distance;
    distance_to(end, 0);
    at = end;
}

// Counts in rcx with `loop`, which reads and writes no flag.
static void loop(int depth) {
    byte(0xb9), byte(1 + roll(30)), byte(0), byte(0), byte(0);
    uint8_t *head = at;
    byte(0x51);
    block(depth);
    byte(0x59);
    byte(0xe2), byte(2), byte(0xeb), byte(5), byte(0xe9);
    distance_to(head, 0);
}

static void through_register(int extension, const uint8_t *target) {
    int reg = any_register();
    byte(0x48 | reg >> 3 << 2), byte(0x8d), byte((reg & 7) << 3 | 5);
    distance_to(target ? target : at + 7, 0);
    byte(0x40 | reg >> 3), byte(0xff), byte(0xc0 | extension << 3 | (reg & 7));
}

static void block(int depth) {
    for (int left = 1 + roll(8); left; left--) {
        uint8_t *callee = at + 5;
        switch (depth ? roll(12) : 11) {
        case 0: case 1: byte(0x0f), byte(0x80 + roll(16)), skipped_block(depth - 1, 0); break;
        case 2: loop(depth - 1); break;
        case 3: byte(0xe9), skipped_block(depth - 1, 1), byte(0xe8), distance_to(callee, 0); break;
        case 4: byte(0xe9), skipped_block(depth - 1, 1), through_register(2, callee); break;
        case 5: through_register(4, NULL); break;
        default: straight();
        }
    }
}

int main(int argc, char **argv) {
    const size_t size = 256 * PAGE;
    dice = argc > 1 ? atol(argv[1]) : 1;
    CHECK(syscall(SYS_arch_prctl, ARCH_SET_GS, GS_BASE) == 0);
    for (int place = 0; place < LENGTH(places); place++) {
        uint8_t *code = mmap(places[place], size + PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(code == places[place]);
        uint8_t *second_view = data = code + size;
        if (argc > 2) {
            int file = memfd_create("data", 0);
            CHECK(ftruncate(file, PAGE) == 0 && mmap(data, PAGE, RW, MAP_SHARED | MAP_FIXED, file, 0) == data);
            second_view = map(PAGE, RW, MAP_SHARED, file);
        }
        for (int function = 0; function < FUNCTIONS; function++) {
            CHECK(mprotect(code, size, RW) == 0);
            // Often across the edge of a page.
            uint8_t *start = at = code + PAGE - roll(200);
            block(3);
            byte(0xc3);
            CHECK(mprotect(code, size, RX) == 0);
            for (int round = 0; round < 3; round++) {
                for (int i = 0; i < 16; i++)
                    state[i] = roll(4) ? dice : roll(3);
                state[16] = roll(4096) & STATUS_FLAGS;
                for (int i = 0; i < 20; i++)
                    second_view[roll(DATA)]++;
                run(start);
            }
            SAY("%d %d: %016lx %016lx", place, function, hash_bytes(state, sizeof state), hash_bytes(data, DATA));
        }
    }
}
