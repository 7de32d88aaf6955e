//! The real gdb, on a pinball whose program is gone.

use crate::profile::record;
use crate::support::{PINBALL, Ran, Scratch};

fn crashed(flags: &str) -> Scratch {
    let scratch = Scratch::new();
    record(&scratch, "corrupts.c", flags);
    scratch
}

pub fn debug(scratch: &Scratch, options: &[&str], commands: &[&str]) -> Ran {
    let commands: Vec<_> = commands.iter().flat_map(|command| ["-ex", command]).collect();
    scratch.pinball(&[&["debug"], options, &["--", "-batch", "-nx"], &commands].concat())
}

#[track_caller]
pub fn assert_in_order(ran: &Ran, expected: &[&str]) {
    let all = ran.stdout();
    expected.iter().fold(all.as_str(), |rest, words| match rest.split_once(words) {
        Some((_, after)) => after,
        None => panic!("no {words:?} in its place in:\n{all}\n{}", ran.stderr()),
    });
}

#[test]
fn a_watchpoint_leads_back_from_a_crash_to_the_write() {
    for flags in ["", "-static"] {
        let commands = ["continue", "watch pointer", "reverse-continue", "print $_thread"];
        let ran = debug(&crashed(flags), &["run", "--checkpoint-memory", "1M"], &commands);
        assert_in_order(&ran, &["SIGSEGV", "return *pointer;", "<answer>", "pointer = 0;", "= 2"]);
    }
}

#[test]
fn gdb_goes_back_by_breakpoints_functions_and_lines() {
    let commands = [
        "continue",
        "break halve",
        "reverse-continue",
        "print $xmm0.v2_double[0]",
        "reverse-finish",
        "delete",
        "next",
        "reverse-step",
        "break pthread_create",
        "reverse-continue",
        "backtrace",
    ];
    let expected = [
        "halve (value=5)",
        "$1 = 5",
        "halve(5.0);",
        "pointer = 0;",
        "halve (",
        "pthread_create",
        " in main (",
    ];
    let ran = debug(&crashed(""), &["run"], &commands);
    assert_in_order(&ran, &expected);
}

#[test]
fn a_seek_and_a_reverse_step_agree_with_a_replay_that_stops_there() {
    let scratch = crashed("");
    let stopped = scratch.pinball(&["replay", "run", "--stop-at", "4999999", "--json"]).json();
    let [rip, rax] = ["rip", "rax"].map(|name| stopped["registers"][name].as_str().unwrap());
    let commands = ["seek 5M", "reverse-stepi", "print/x $rip", "print/x $rax"];
    let expected = [format!("$1 = {rip}\n"), format!("$2 = {rax}\n")];
    assert_in_order(&debug(&scratch, &["run"], &commands), &[&expected[0], &expected[1]]);
}

#[test]
fn a_region_has_its_symbols() {
    let scratch = crashed("");
    let slice = ["slice", "run", "--start", "1M", "--length", "1M", "-o", "region"];
    scratch.pinball(&slice).assert_exit(0);
    let ran = debug(&scratch, &["region"], &["backtrace", "continue"]);
    assert_in_order(&ran, &["spin", "main", "No more reverse-execution history"]);
}

#[test]
fn another_front_end_is_served_on_stdio() {
    let target = format!("target remote | '{PINBALL}' replay run --gdb stdio");
    let ran = crashed("").run("gdb", &["-batch", "-nx", "-ex", &target, "-ex", "continue"]);
    assert_in_order(&ran, &["SIGSEGV", "in main ("]);
}

#[test]
fn a_reverse_step_is_the_selected_threads() {
    let commands = [
        "break halve",
        "continue",
        "delete",
        "thread 1",
        "info threads",
        "reverse-stepi",
        "print $_thread",
        "continue",
    ];
    let ran = debug(&crashed(""), &["run"], &commands);
    assert_in_order(&ran, &["halve (value=5)", "$1 = 1", "SIGSEGV"]);
    assert!(!ran.stdout().contains("SIGTRAP"), "{}", ran.stdout());
}

#[test]
fn ctrl_c_stops_a_run() {
    let scratch = Scratch::new();
    let source = "int main() { for (long round = 0; round < 1L << 29; round++) asm(\"\"); }";
    scratch.record(&[&scratch.compile("long", "-O1 -static", source)]).assert_exit(0);
    // The protocol's own bytes, so that no timing is needed: continue, Ctrl-C, detach.
    let script = r"printf '+$vCont;c#a8\003+$D#44+' | $PINBALL replay run --gdb stdio";
    assert_in_order(&scratch.shell(script).assert_exit(0), &["$T02"]);
}

#[test]
fn a_deleted_breakpoint_does_not_hold_a_library_that_is_loaded_again() {
    let scratch = Scratch::new();
    scratch.compile("library", "-shared -fPIC", "void inside(void) {}");
    let source = "#include <dlfcn.h>\nint main() { for (int run = 0; run < 3; run++) {\
        void *library = dlopen(\"./library\", RTLD_NOW);\
        ((void (*)(void))dlsym(library, \"inside\"))(); dlclose(library); } }";
    scratch.record(&[&scratch.compile("loads", "", source)]).assert_exit(0);
    let ran =
        debug(&scratch, &["run"], &["break inside", "continue", "continue", "delete", "continue"]);
    assert_in_order(&ran, &["in inside", "in inside", "No more reverse-execution history"]);
}

#[test]
fn vector_registers_have_their_whole_width() {
    let mut cases = vec![("vmovdqu", "ymm3", "", "$ymm3.v8_int32", "{1, 2, 3, 4, 5, 6, 7, 8}")];
    if is_x86_feature_detected!("avx512f") {
        let all = "{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}";
        cases.push(("vmovdqu32", "zmm3", "", "$zmm3.v16_int32", all));
        cases.push(("vmovdqu32", "zmm29", "", "$zmm29.v16_int32", all));
        cases.push(("kmovw", "k5", "+ 6", "$k5", "7"));
    }
    let scratch = Scratch::new();
    for (load, register, offset, shown, expected) in cases {
        let source = format!(
            r#"int values[] = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}};
            int main() {{ asm("{load} (%0), %%{register}; ud2" :: "r"(values {offset})); }}"#
        );
        scratch.record(&[&scratch.compile("vectors", "-static", &source)]).assert_exit(132);
        let print = format!("print {shown}");
        let ran = debug(&scratch, &["run"], &["continue", &print, "reverse-stepi", &print]);
        assert_in_order(&ran, &[&format!("$1 = {expected}\n"), "$2 = "]);
        assert!(!ran.stdout().contains(&format!("$2 = {expected}\n")), "{}", ran.stdout());
    }
}

#[test]
fn checkpoints_stay_within_their_memory() {
    let scratch = Scratch::new();
    // Each round writes every page, so each checkpoint holds 8 MB of its own.
    let source = "volatile char pages[2048][4096]; int main() { for (int round = 0; round < 4000;\
        round++) for (int page = 0; page < 2048; page++) pages[page][0]++; }";
    scratch.record(&[&scratch.compile("dirty", "-O1 -static", source)]).assert_exit(0);
    let seeks = Vec::from_iter((1..=12).map(|step| format!("seek {}M", 3 * step)));
    let commands = Vec::from_iter(seeks.iter().map(|it| &**it).chain(["monitor checkpoints"]));
    let kept = |limit| {
        let ran = debug(&scratch, &["run", "--checkpoint-memory", limit], &commands);
        let all = ran.stdout() + &ran.stderr();
        let line = all.lines().find(|line| line.contains("checkpoints")).unwrap();
        line.split_whitespace().find_map(|word| word.parse::<u32>().ok()).unwrap()
    };
    assert!(kept("1G") > 12);
    assert!((2..=6).contains(&kept("32M")));
}

#[test]
fn another_debugger_is_run_by_its_name() {
    let scratch = crashed("");
    let ran = debug(&scratch, &["run", "--debugger", "rust-gdb"], &["continue", "reverse-stepi"]);
    assert_in_order(&ran, &["SIGSEGV", "return *pointer;"]);
    debug(&scratch, &["run", "--debugger", "no-such-gdb"], &[])
        .assert_exit(2)
        .assert_says("cannot run no-such-gdb");
}
