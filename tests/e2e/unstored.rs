//! Memory that a pinball lacks cannot be read. It never shows as zeros.

use pinball::{Guest, Pinball, Probe, Tool, Wants};

use crate::debug::{assert_in_order, debug};
use crate::support::Scratch;

/// Fills `early` and `heap`, and then uses only `late`.
const PHASES: &str = r#"#include <stdlib.h>
    #include <string.h>
    char early[1 << 16] = {1}, late[1 << 16], *heap;
    void work(char *unused, char *used) { used[1 << 15]++; }
    int main(void) {
        memset(early, 7, sizeof early), memset(heap = malloc(1 << 20), 8, 1 << 20);
        late[1 << 15] = 9;
        work(heap + 500000, late);
    }"#;

fn regions() -> Scratch {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("phases", "-g", PHASES)]).assert_exit(0);
    let slice = "$PINBALL slice run --start work --length 8 -o lean &&
        $PINBALL slice run --start work --length 8 --fat -o fat &&
        $PINBALL slice lean --start work --length 4 --fat -o nested";
    scratch.shell(slice).assert_exit(0);
    scratch
}

#[test]
fn a_region_has_lines_and_variables_and_says_what_it_left_out() {
    let scratch = regions();
    let commands = ["bt", "p/d late[1 << 15]", "p/d early[1 << 15]", "p/d *(char *)$rdi"];
    let fat = debug(&scratch, &["fat"], &commands);
    assert_in_order(&fat, &["phases.c:4", "$1 = 9", "$2 = 7", "$3 = 8"]);
    for region in ["lean", "nested"] {
        let ran = debug(&scratch, &[region], &commands);
        assert_in_order(&ran, &["in main () at phases.c:8", "$1 = 9"]);
        assert!(!ran.stdout().contains("$2 =") && !ran.stderr().contains("DWARF"));
        ran.assert_says("Cannot access memory").assert_says("cut the region with --fat");
    }
}

#[test]
fn a_tool_is_told_why_it_cannot_read() {
    struct Reader(Vec<(Option<usize>, Result<u8, String>)>);
    impl Tool for Reader {
        fn wants(&self) -> Wants {
            Wants::default().stops("work")
        }

        fn enter(&mut self, probe: &Probe, guest: &mut Guest) {
            let (address, mut byte) = (probe.arguments[0], [0]);
            let exact = guest.read_exact(address, &mut byte).map_err(|why| why.to_string());
            self.0.push((guest.read(address, &mut [0]), exact.map(|()| byte[0])));
        }
    }
    let (scratch, mut reader) = (regions(), Reader(Vec::new()));
    for region in ["fat", "lean"] {
        Pinball::open(scratch.path(region)).unwrap().replay_with(0, &mut reader).unwrap();
    }
    assert_eq!(reader.0[0], (Some(1), Ok(8)));
    assert!(matches!(&reader.0[1], (Some(0), Err(why)) if why.contains("--fat")), "{:?}", reader.0);
}

#[test]
fn the_unused_parts_of_a_large_program_and_of_a_data_file_cannot_be_read() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        __asm__(".section .rodata; .globl table; table: .fill 16 << 20, 1, 5; .text");
        char *mapped;
        int main(void) {
            mapped = mmap(0, 16 << 20, PROT_READ, MAP_PRIVATE, open("data", O_RDONLY), 0);
            CHECK(mapped[1] == 'E');
            // Probes such as those of Rust's runtime do not use the table either.
            CHECK(syscall(SYS_statx, 0, 0, 0, 0xfff, 0) == -1 && syscall(SYS_stat, "/", 0) == -1);
            CHECK(write(open("other", O_WRONLY | O_CREAT, 0600), (void *)(1L << 40), 1) == -1);
            __builtin_trap();
        }"#;
    let program = scratch.compile("large", "", source);
    std::fs::write(scratch.path("data"), vec![b'E'; 16 << 20]).unwrap();
    scratch.record(&[&program]).assert_exit(132);
    scratch.shell("$PINBALL slice run --start main --length 1M -o region").assert_exit(0);
    let print = |index| format!("p (*(char **)&mapped)[{index}]");
    let commands = ["c", &print(1), &print(8 << 20), "p/d ((char *)&table)[8 << 20]"];
    let ran = debug(&scratch, &["region"], &commands);
    assert_in_order(&ran, &["$1 = 69 'E'"]);
    assert!(!ran.stdout().contains("$2 ="), "{}", ran.stdout());
    let ran = ran.assert_says("of a mapped data file");
    ran.assert_says("/large was not stored").assert_says("--whole-files");
    scratch.pinball(&["record", "--whole-files", "-o", "whole", "--", &program]).assert_exit(132);
    assert_in_order(&debug(&scratch, &["whole"], &commands), &["$2 = 5"]);
}
