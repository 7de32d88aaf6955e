//! The real gdb, on a pinball whose program is gone.

use crate::profile::record;
use crate::support::{PINBALL, Ran, Scratch};

fn crashed(flags: &str) -> Scratch {
    let scratch = Scratch::new();
    record(&scratch, "corrupts.c", flags);
    scratch
}

fn debug(scratch: &Scratch, options: &[&str], commands: &[&str]) -> Ran {
    let commands: Vec<_> = commands.iter().flat_map(|command| ["-ex", command]).collect();
    scratch.pinball(&[&["debug"], options, &["--", "-batch", "-nx"], &commands].concat())
}

#[track_caller]
fn assert_in_order(ran: &Ran, expected: &[&str]) {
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
