// Calls whose numbers and sizes are known: plain, tail, recursive, thrown out of, and from a signal.
#include <csignal>
#include <cstdio>

asm(R"(
.globl leaf, tail
.type leaf, @function
leaf: nop; nop; ret
.size leaf, . - leaf
.type tail, @function
tail: nop; jmp leaf
.size tail, . - tail
)");
extern "C" void leaf(), tail();

namespace deep {
void thrower(int depth) {
    if (depth == 0)
        throw depth;
    thrower(depth - 1);
}
} // namespace deep

static void handler(int) { leaf(); }

static void afterwards() {
    for (int run = 0; run < 100; run++)
        tail();
}

int main() {
    std::signal(SIGUSR1, handler);
    for (int run = 0; run < 5; run++) {
        try {
            deep::thrower(3);
        } catch (int) {
            std::raise(SIGUSR1);
        }
    }
    afterwards();
    std::puts("done");
}
