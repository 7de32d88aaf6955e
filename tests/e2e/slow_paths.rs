//! A recording that spends its time on a slow path says which, and where.

use crate::support::Scratch;

/// Keeps writing to the page of its own code, until it has had a second of the CPU.
const SOURCE: &str = r#"#include "guest.h"
    ASM(".balign 4096; .type dawdle, @function; dawdle: incb 1f(%rip); ret; 1: nop; .size dawdle, .-dawdle; .balign 4096");
    void dawdle(void);
    int main(void) {
        CHECK(mprotect(dawdle, PAGE, RWX) == 0);
        while (clock() < CLOCKS_PER_SEC)
            for (int turn = 0; turn < 1000; turn++) dawdle();
    }"#;

#[test]
fn a_slow_path_is_named_with_its_function() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("slow", "-O1", SOURCE)]).assert_exit(0);
    let info = scratch.pinball(&["info", "run"]).assert_exit(0).stdout();
    assert!(info.contains("also hold running code") && info.contains("dawdle+0x0"), "{info}");
}
