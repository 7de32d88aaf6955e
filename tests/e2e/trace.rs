//! `trace`, on a program whose every access is known.

use crate::profile::record;
use crate::support::Scratch;

fn recorded() -> Scratch {
    let scratch = Scratch::new();
    record(&scratch, "accesses.s", "-nostdlib -static -Wl,-Tdata=0x500000");
    scratch
}

/// Some columns of each line of a trace.
fn lines(scratch: &Scratch, options: &[&str], columns: &[usize]) -> Vec<String> {
    let ran = scratch.pinball(&[&["trace", "run", "-o", "-"], options].concat()).assert_exit(0);
    let pick = |line: &str| {
        let cells: Vec<_> = line.split('\t').collect();
        Vec::from_iter(columns.iter().map(|&column| cells[column])).join(" ")
    };
    ran.stdout().lines().skip(1).map(pick).collect()
}

#[test]
fn a_memory_trace_has_stack_and_string_accesses() {
    let (scratch, columns) = (recorded(), [0, 3, 4, 5]);
    let expected = [
        "1 0x500038 8 W",
        "2 0x500000 4 R",
        "2 0x500000 4 W",
        "6 0x500000 2 R",
        "6 0x500010 2 W",
        "6 0x500002 2 R",
        "6 0x500012 2 W",
        "7 0x500030 8 W",
        "8 0x500030 8 R",
    ];
    let only =
        |filter: &[&str]| lines(&scratch, &[&["--format", "memory"], filter].concat(), &columns);
    assert_eq!(only(&[]), expected);
    assert_eq!(only(&["--function", "leaf"]), expected[8..]);
    assert_eq!(only(&["--range", "0x500011-0x500012"]), expected[4..5]);
    assert_eq!(only(&["--start", "2", "--length", "5"]), expected[1..7]);
    assert!(only(&["--image", "libc.so.6"]).is_empty());
}

#[test]
fn instructions_are_disassembled_with_symbols() {
    let options = ["--format", "instructions", "--start", "7", "--length", "2"];
    let lines = lines(&recorded(), &options, &[0, 4, 5]);
    assert!(lines[0].starts_with("7 _start+") && lines[0].ends_with("<leaf>"), "{lines:?}");
    assert_eq!(lines[1..], ["8 leaf ret"]);
}

#[test]
fn champsim_has_a_record_for_each_repetition_and_the_way_of_each_branch() {
    let scratch = recorded();
    let branches = |length| {
        let options = ["trace", "run", "--format", "champsim", "--length", length, "-o", "t"];
        scratch.pinball(&options).assert_exit(0);
        let bytes = std::fs::read(scratch.path("t")).unwrap();
        let taken = bytes.chunks(64).filter(|record| record[8] == 1).map(|record| record[9]);
        (bytes.len() / 64, taken.collect::<Vec<_>>())
    };
    assert_eq!(branches("1k"), (20, vec![1, 1, 1, 1, 0]));
    assert_eq!(branches("12"), (13, vec![1, 1, 1]));
}

#[test]
fn inserted_code_never_saves_the_flags_and_changes_them_only_where_they_are_dead() {
    let scratch = Scratch::new();
    record(&scratch, "liveness.s", "-nostdlib -static");
    let emitted = |at, with| {
        let ran = scratch.pinball(&["translate", "run", "--at", at, "--with", with]).assert_exit(0);
        let mnemonic =
            |line: &str| Some(line.split_once('|')?.1.split_whitespace().nth(1)?.to_owned());
        Vec::from_iter(ran.stdout().lines().filter_map(mnemonic))
    };
    for with in ["counts", "blocks", "accesses"] {
        let (dead, live) = (emitted("dead", with), emitted("live", with));
        assert!(
            dead.contains(&"add".into()) && live.contains(&"cmovb".into()),
            "{dead:?} {live:?}"
        );
        let saves =
            |it: &String| it.starts_with("pushf") || ["lahf", "seto"].contains(&it.as_str());
        assert!(!dead.iter().chain(&live).any(saves), "{dead:?} {live:?}");
        let changes =
            |it: &String| ["inc", "dec", "add", "sub", "cmp", "test"].contains(&it.as_str());
        assert!(!live.iter().any(changes), "{live:?}");
    }
    // Where they are dead, a counter needs no register, so none is saved for it.
    assert!(emitted("dead", "counts").contains(&"inc".into()));
    assert!(emitted("dead", "counts").len() < emitted("live", "counts").len());
}

/// Records some lines of assembly, whose data is at 0x500000.
pub fn record_assembly(code: &str) -> Scratch {
    let scratch = Scratch::new();
    let source = format!(
        ".intel_syntax noprefix; .globl _start; _start: {code}; mov eax, 60; xor edi, edi; syscall
        .data; indexes: .long 9, -1, 30, 4, 5, 6, 7, 2; mask: .long -1, -1, -1, 0, 0, 0, 0, -1
        .space 4096\n"
    );
    std::fs::write(scratch.path("code.s"), source).unwrap();
    scratch.shell("gcc -nostdlib -static -Wl,-Tdata=0x500000 code.s -o code").assert_exit(0);
    scratch.record(&["./code"]).assert_exit(0);
    scratch
}

/// The address, size and kind of each access.
fn accesses_of(code: &str) -> Vec<String> {
    lines(&record_assembly(code), &["--format", "memory"], &[3, 4, 5])
}

#[test]
fn a_gather_and_a_scatter_have_an_access_for_each_element_of_their_mask() {
    let elements = |kind| ["124", "0fc", "178", "108"].map(|at| format!("0x500{at} 4 {kind}"));
    let set_up = "vmovdqu ymm1, [indexes]; vmovdqu ymm2, [mask]; mov ebx, 0x500100";
    if is_x86_feature_detected!("avx2") {
        let gather = format!("{set_up}; vpgatherdd ymm0, [rbx + ymm1 * 4], ymm2");
        assert_eq!(accesses_of(&gather)[2..], elements('R'));
    }
    if is_x86_feature_detected!("avx512f") {
        let mask = "mov eax, 0x87; kmovw k1, eax";
        let scatter = format!("{set_up}; {mask}; vpscatterdd [rbx + zmm1 * 4]{{k1}}, zmm0");
        assert_eq!(accesses_of(&scatter)[2..], elements('W'));
    }
}

#[test]
fn an_address_follows_each_change_of_its_register() {
    let code = "mov esp, 0x500800; mov r10d, 0x500100; mov r11d, 0x500200; push r11; push r10
        mov al, [r10 + 1]; mov al, [r11 + 2]; mov al, [r10 + 3]; inc r10w; mov al, [r10 + 3]
        xchg r10, r11; mov al, [r11]; mov al, [r11d + 5]; pop [rsp]; pop rsp; mov al, [rsp + 7]
        mov rsi, rsp; lodsb; lodsb; mov al, [rip + mask]";
    let expected = [
        "7f8 8 W", "7f0 8 W", "101 1 R", "202 1 R", "103 1 R", "104 1 R", "101 1 R", "106 1 R",
        "7f0 8 R", "7f8 8 W", "7f8 8 R", "107 1 R", "100 1 R", "101 1 R", "020 1 R",
    ];
    assert_eq!(accesses_of(code), expected.map(|access| format!("0x500{access}")));
}

#[test]
fn a_prefetch_has_its_address_for_champsim_and_is_no_access_otherwise() {
    let code = "mov ebx, 0x500100; prefetcht0 [rbx + 8]; prefetchw [rbx * 2]; mov al, [rbx]";
    let scratch = record_assembly(code);
    assert_eq!(lines(&scratch, &["--format", "memory"], &[3]), ["0x500100"]);
    // A short trace is stepped, and a long one runs as a block.
    for length in ["4", "1M"] {
        let trace = ["trace", "run", "--format", "champsim", "--length", length, "-o", "-"];
        let bytes = scratch.pinball(&trace).assert_exit(0).0.stdout;
        let load = |record: &[u8]| u64::from_le_bytes(record[32..40].try_into().unwrap());
        assert!(bytes.chunks(64).take(4).map(load).eq([0, 0x500108, 0xa00200, 0x500100]));
    }
}
