//! What works in gdb on a live program works on a replay.

use crate::debug::{assert_in_order, debug};
use crate::profile::record;
use crate::support::{Ran, Scratch, tests_dir};

fn recorded(source: &str) -> Scratch {
    let scratch = Scratch::new();
    let plugin = tests_dir().join("e2e/programs/plugin.c");
    scratch
        .shell(&format!("gcc -g -shared -fPIC '{}' -o plugin.so", plugin.display()))
        .assert_exit(0);
    record(&scratch, source, "");
    scratch
}

/// Runs gdb with `handle SIGUSR1 nostop` and these commands.
fn quietly(scratch: &Scratch, commands: &[&str]) -> Ran {
    debug(scratch, &["run"], &[&["handle SIGUSR1 nostop"], commands].concat())
}

#[test]
fn functions_can_be_called_and_change_nothing() {
    let commands = [
        "b finished",
        "c",
        "p square(12)",
        "call add(1)",
        "p ids.size()",
        r#"p (int)strlen((char *)strdup("four"))"#,
        r#"call (int)dprintf(1, "%.1f from a call\n", 2.5)"#,
        "set var hits = 0",
        "p hits",
        "p table",
        "c",
    ];
    let ran = debug(&recorded("sessions.cpp"), &["run"], &commands);
    let expected =
        ["= 144", "= 20000", "= 4", "= 20007", r#"["session-0"] = 19998"#, "No more reverse"];
    assert_in_order(&ran, &expected);
    ran.assert_says("added 15000")
        .assert_says("2.5 from a call")
        .assert_says("Cannot access memory");
}

#[test]
fn threads_have_their_names_and_their_own_variables() {
    let commands = [
        "b in_worker",
        "c",
        "info threads",
        "p hits",
        "thread 1",
        "p hits",
        "b finished",
        "c",
        "p (int)errno",
    ];
    let ran = debug(&recorded("sessions.cpp"), &["run"], &commands);
    assert_in_order(
        &ran,
        &[r#""program" (thread 0)"#, r#""sweeper" (thread 1)"#, "= 99", "= 7\n", "= 2\n"],
    );
}

#[test]
fn a_library_that_is_loaded_late_has_thread_local_variables() {
    let scratch = Scratch::new();
    scratch.compile(
        "library",
        "-g -shared -fPIC",
        "__thread int first = 1, mine = 5; void set(void) { mine++; }",
    );
    let source = r#"#include <dlfcn.h>
        int main(void) { ((void (*)(void))dlsym(dlopen("./library", RTLD_NOW), "set"))(); __builtin_trap(); }"#;
    scratch.record(&[&scratch.compile("loads", "", source)]).assert_exit(132);
    assert_in_order(&debug(&scratch, &["run"], &["c", "p mine"]), &["= 6"]);
}

#[test]
fn signals_stop_in_both_directions_with_their_information() {
    let commands = [
        "c",
        "p $_siginfo._sifields._kill.si_pid > 0",
        "stepi",
        "x/i $pc",
        "c",
        "p $_siginfo._sifields._sigfault.si_addr",
        "reverse-continue",
        "b handler",
        "c",
        "delete",
        "reverse-stepi 3",
        "x/i $pc",
        "reverse-stepi",
        "p $_siginfo.si_signo",
    ];
    let expected = [
        "SIGUSR1",
        "= 1",
        "<handler>:",
        "SIGSEGV",
        "0x1234",
        "SIGUSR1",
        "handler (",
        "<handler>:",
        "= 10",
    ];
    assert_in_order(&debug(&recorded("host.c"), &["run"], &commands), &expected);
}

#[test]
fn system_calls_can_be_caught_and_their_changes_watched() {
    let commands = [
        "hbreak filled",
        "c",
        "info proc mappings",
        "info auxv",
        "watch -l *page",
        "c",
        "delete",
        "catch syscall write",
        "c",
        "c",
        "c",
        "reverse-continue",
    ];
    let expected = [
        "Breakpoint 1, filled",
        "[stack]",
        "AT_RANDOM",
        "Old value = 9\nNew value = 0",
        "call to syscall write",
        "returned from syscall write",
        "SIGSEGV",
        "call to syscall write",
    ];
    assert_in_order(&quietly(&recorded("host.c"), &commands), &expected);
}

#[test]
fn a_seek_refreshes_libraries_and_a_core_file_can_be_written() {
    let scratch = recorded("host.c");
    let ran =
        quietly(&scratch, &["seek plug", "bt", "seek @end", "gcore core", "seek early", "bt"]);
    assert_in_order(&ran, &["#0  plug (", "SIGSEGV", "Saved corefile", "#0  early ("]);
    let core =
        scratch.run("gdb", &["-batch", "-nx", "-c", "core", "-ex", "x/i $pc", "-ex", "x/gx $sp"]);
    assert!(!core.stderr().contains("Cannot access memory at address 0x7"), "{}", core.stderr());
}

#[test]
fn gdb_follows_fork_and_execve() {
    let scratch = recorded("family.c");
    let commands = [
        "catch fork",
        "c",
        "delete",
        "set follow-fork-mode child",
        "catch exec",
        "b in_child",
        "c",
        "c",
    ];
    assert_in_order(
        &debug(&scratch, &["run"], &commands),
        &["(forked process", "(exec'd", "in_child (number=0)"],
    );
    let ran = debug(&scratch, &["run", "--process", "failed", "--start", "@end"], &["bt"]);
    assert_in_order(&ran, &["in_child (number=2)"]);
}

#[test]
fn gdb_can_pass_or_follow_the_child_of_a_vfork() {
    let scratch = Scratch::new();
    let source = r#"#include <unistd.h>
        void after(void) {}
        int main(void) { if (vfork() == 0) execl("/bin/echo", "echo", "from the child", NULL); after(); }"#;
    scratch.record(&[&scratch.compile("spawns", "-g", source)]).assert_exit(0);
    assert_in_order(&debug(&scratch, &["run"], &["b after", "c"]), &["Breakpoint 1, after"]);
    let caught = debug(&scratch, &["run"], &["catch vfork", "b after", "c", "c"]);
    assert_in_order(&caught, &["(vforked process", "Breakpoint 2, after"]);
    let followed = debug(&scratch, &["run"], &["set follow-fork-mode child", "c"]);
    assert_in_order(&followed, &["is executing new program"]);
    followed.assert_says("from the child");
}

#[test]
fn a_program_is_found_whatever_its_name_and_has_its_separate_debug_file() {
    let scratch = Scratch::new();
    scratch.compile("whole", "-g", "int total = 3; int main(void) { return 0; }");
    let split = "objcopy --only-keep-debug whole names && objcopy -g --add-gnu-debuglink=names whole my.solver";
    scratch.shell(split).assert_exit(0);
    scratch.record(&["./my.solver"]).assert_exit(0);
    assert_in_order(
        &debug(&scratch, &["run"], &["b main", "c", "p total"]),
        &["main () at whole.c", "= 3"],
    );
}

#[test]
fn rust_has_its_printers_and_steps_back_in_the_selected_thread() {
    let scratch = Scratch::new();
    let source = "fn main() { std::thread::spawn(std::thread::park);
        let numbers = vec![4, 5];
        println!(\"two words {}\", numbers.len()); }";
    std::fs::write(scratch.path("p.rs"), source).unwrap();
    scratch.shell("rustc -g p.rs && $PINBALL record -o run -- ./p").assert_exit(0);
    let commands = [
        "seek p.rs:3",
        "p numbers",
        r#"seek "@output:two words""#,
        "reverse-stepi",
        "set $before = $pc",
        "stepi",
        "info threads",
        "reverse-stepi",
        "p $_thread == 1 && $pc == $before",
    ];
    let ran = debug(&scratch, &["run"], &commands);
    assert_in_order(&ran, &["Vec(size=2) = {4, 5}"]);
    assert!(
        ["$2 = 1\n", "$2 = true"].iter().any(|it| ran.stdout().contains(it)),
        "{}",
        ran.stdout()
    );
}

#[test]
fn a_script_in_the_pinball_never_runs() {
    let scratch = Scratch::new();
    let source = r#"__asm__(".section .debug_gdb_scripts, \"MS\", @progbits, 1; .byte 4;"
        ".asciz \"own\\nprint('the script ran')\\n\"; .text"); int main(void) {}"#;
    let (program, trusting) =
        (scratch.compile("scripted", "", source), "set auto-load safe-path /");
    assert_in_order(
        &scratch.run("gdb", &["-batch", "-nx", "-iex", trusting, &program]),
        &["the script ran"],
    );
    scratch.record(&[&program]).assert_exit(0);
    let ran =
        scratch.pinball(&["debug", "run", "--", "-batch", "-nx", "-iex", trusting]).assert_exit(0);
    assert!(!ran.stdout().contains("the script ran"));
}

#[test]
fn a_breakpoints_condition_holds_in_both_directions_without_waking_gdb() {
    let scratch = Scratch::new();
    let source =
        "struct { short level; } state; void visit(long round) { state.level = -round % 7; }
        int main(void) { for (long round = 0; round < 100000; round++) visit(round); }";
    scratch.record(&[&scratch.compile("visits", "-g", source)]).assert_exit(0);
    let commands = [
        "b visit if round % 40000 == 1 && state.level < 0",
        "set debug remote 1",
        "c",
        "c",
        "c",
        "reverse-continue",
    ];
    let ran = debug(&scratch, &["run"], &commands);
    assert_in_order(&ran, &["round=40001", "round=80001", "No more reverse", "round=80001"]);
    assert!((1..100).contains(&ran.stderr().matches("Packet received: T05").count()));
}

#[test]
fn a_bookmark_leads_back_to_its_moment() {
    let commands =
        ["b filled", "c", "bookmark", "delete", "c", "info bookmarks", "goto-bookmark 1", "bt"];
    let ran = quietly(&recorded("host.c"), &commands);
    assert_in_order(&ran, &["SIGSEGV", "#0  filled"]);
    ran.assert_says("   1  count ");
}

#[test]
fn the_program_can_be_run_again() {
    let commands =
        ["b filled", "run", "checkpoint", "c", "r", "start", "restart 1", "p *page", "starti"];
    let expected = ["1, filled", "SIGSEGV", "1, filled", "2, main", "= 9", "in _start"];
    assert_in_order(&quietly(&recorded("host.c"), &commands), &expected);
}

#[test]
fn a_gdb_that_reads_the_loaders_list_finds_the_libraries_under_its_names() {
    let scratch = Scratch::new();
    scratch.compile("library.1.2", "-g -shared -fPIC", "void inside(void) {}");
    let source = r#"#include <dlfcn.h>
        int main(void) { ((void (*)(void))dlsym(dlopen("./library", RTLD_NOW), "inside"))(); }"#;
    scratch.shell("ln -s library.1.2 library").assert_exit(0);
    scratch.record(&[&scratch.compile("loads", "", source)]).assert_exit(0);
    // What a gdb without XML says of itself, and then a request for the file under the link's name.
    let packets = ["qSupported:qRelocInsn+", "vFile:open:2e2f6c696272617279,0,0"];
    let [greeting, open] = packets.map(|data| {
        format!("+${data}#{:02x}", data.bytes().fold(0u8, |sum, byte| sum.wrapping_add(byte)))
    });
    let served = format!(
        "printf %s '{greeting}+$?#3f{open}+' | $PINBALL replay run --stop-at inside --gdb stdio"
    );
    assert_in_order(&scratch.shell(&served), &["$T00", "$F3#"]);
}
