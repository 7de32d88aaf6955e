//! `snippet`

use serde_json::{Value, json};

use crate::support::{Ran, Scratch};

/// `@` stands for the prefix of an annotation.
fn snippet(scratch: &Scratch, text: &str, options: &str) -> Ran {
    std::fs::write(scratch.path("a.s"), text.replace('@', "# LLVM-EXEGESIS-")).unwrap();
    scratch.shell(&format!("$PINBALL snippet a.s -o run --force --json {options}"))
}

fn last_registers(scratch: &Scratch) -> Value {
    scratch.pinball(&["replay", "run", "--json"]).assert_exit(0).json()["registers"].take()
}

#[test]
fn a_snippet_runs_with_its_registers_and_memory() {
    let scratch = Scratch::new();
    let text = "\u{feff}@MEM-DEF m 4096 010203\r\n@MEM-MAP m 1048576\r\n@MEM-MAP m 2097152\n\
                @DEFREG XMM3 2a\n@DEFREG FS 100000\n@DEFREG AH 7\n@LIVEIN RDI\n@DEFREG EFLAGS 1\n\
                @SNIPPET-ADDRESS 7000000000\n\
                again: adc $0, %r8\nincb 0x100008\nmovzbl 0x200008, %ebx\nmov %fs:0, %ecx\n\
                movq %xmm3, %rdx\nmov %rax, 4096(%rdi)\njz again\n";
    assert_eq!(snippet(&scratch, text, "--repeat 3").assert_exit(0).json()["instructions"], 21);
    let registers = last_registers(&scratch);
    let found = ["r8", "rbx", "rcx", "rdx", "rax"].map(|name| registers[name].as_str().unwrap());
    assert_eq!(found, ["0x1", "0x4", "0x3010203", "0x2a", "0x700"]);
    assert!(registers["rip"].as_str().unwrap().starts_with("0x70000000"));
}

#[test]
fn a_fault_names_its_line_and_the_annotation_that_cures_it() {
    let scratch = Scratch::new();
    let text = "@MEM-DEF m 4096 ff\n@MEM-MAP m 1048576\n@DEFREG RSI 100000\n\
                add $4096, %rsi\nmov -8(%rsi), %rax # load\n";
    let fault = snippet(&scratch, text, "--repeat 4").assert_exit(1).json()["fault"].take();
    let found = ["line", "pass", "instruction", "address"].map(|key| fault[key].clone());
    assert_eq!(found, [json!(5), json!(2), json!("mov -8(%rsi), %rax"), json!("0x101ff8")]);
    assert_eq!(fault["nearest"]["name"], "m");
    assert_eq!(last_registers(&scratch)["rip"], fault["rip"]);

    let added =
        snippet(&scratch, text, "--repeat 4 --map-missing").assert_exit(0).json()["added"].take();
    let [definition, map] = [0, 1].map(|index| added[index].as_str().unwrap());
    assert!(definition.ends_with(" 12288 00"), "{definition}");
    snippet(&scratch, &format!("{definition}\n{map}\n{text}"), "--repeat 4").assert_exit(0);
}

#[test]
fn a_low_address_is_diagnosed_as_that() {
    let scratch = Scratch::new();
    let mapped = "@MEM-DEF m 4096 00\n@MEM-MAP m 8192\nnop\n";
    let refused = snippet(&scratch, mapped, "--mmap-min-addr 65536").assert_exit(2);
    refused.assert_says("line 2").assert_says("vm.mmap_min_addr");
    let fault = snippet(&scratch, "mov 8192, %rax\n", "--mmap-min-addr 65536 --map-missing");
    assert!(fault.assert_exit(1).stdout().contains("vm.mmap_min_addr"));
    scratch.shell("$PINBALL verify run && $PINBALL replay run").assert_exit(0);
}

#[test]
fn wrong_code_has_its_line() {
    let scratch = Scratch::new();
    snippet(&scratch, "nop\nmove %rax\n", "").assert_exit(2).assert_says("line 2: the assembler");
    snippet(&scratch, "nop\n\ncall puts\n", "")
        .assert_exit(2)
        .assert_says("line 3: it needs a linker");
}

#[test]
fn annotations_stand_in_any_comment_and_mxcsr_masks_every_exception() {
    let scratch = Scratch::new();
    let text = "/* LLVM-EXEGESIS-DEFREG RAX 2a */\n/*\n * LLVM-EXEGESIS-DEFREG MXCSR 0\n */\n\
                divsd %xmm0, %xmm0 /* 0 / 0 */\nstmxcsr (%rsp)\nmov (%rsp), %ebx\n";
    snippet(&scratch, text, "").assert_exit(0);
    let registers = last_registers(&scratch);
    assert_eq!((&registers["rax"], &registers["rbx"]), (&json!("0x2a"), &json!("0x1f81")));
}
