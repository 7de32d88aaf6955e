//! The ways to name a moment and a process.

use crate::profile::record;
use crate::support::Scratch;

/// The count of a POINT in the pinball `run`.
#[track_caller]
fn count(scratch: &Scratch, point: &str) -> u64 {
    let ran = scratch.pinball(&["replay", "run", "--json", "--stop-at", point]).assert_exit(0);
    ran.json()["count"].as_u64().unwrap()
}

#[track_caller]
fn assert_runs(scratch: &Scratch, name: &str, times: u32) {
    let ran = scratch.pinball(&["replay", "run", "--json", "--stop-at", &format!("{name}:99")]);
    ran.assert_exit(2).assert_says(&format!("from 1 to {times} after"));
}

#[test]
fn the_calls_of_a_function_include_those_of_its_clones() {
    for flags in ["-O3", "-O3 -g0"] {
        let scratch = Scratch::new();
        record(&scratch, "clones.c", flags);
        assert_runs(&scratch, "scale", 4);
        assert_eq!(count(&scratch, "scale"), count(&scratch, "scale.constprop.0"));
        scratch
            .pinball(&["replay", "run", "--stop-at", "scael"])
            .assert_exit(2)
            .assert_says("nearest are scale");
    }
}

#[test]
fn what_gdb_can_break_at_is_a_point() {
    let scratch = Scratch::new();
    record(&scratch, "names.cpp", "-O2");
    let counts = ["twice", "hidden:2", "Stack::push", "names.cpp:24", "geo::label"]
        .map(|it| count(&scratch, it));
    assert!(counts.is_sorted_by(|one, next| one < next), "{counts:?}");
    assert_runs(&scratch, "twice", 1);
    assert_runs(&scratch, "programs/names.cpp:17", 2);
    let trace =
        ["trace", "run", "--format", "instructions", "--function", "Stack::push", "-o", "-"];
    assert!(scratch.pinball(&trace).assert_exit(0).stdout().contains("geo::Stack::push(int)"));
}

#[test]
fn fortran_and_rust_go_by_the_names_in_their_source() {
    let fortran = "module Grid\ncontains\nsubroutine Relax\nend subroutine\nend module\n\
        subroutine Report\nend\nprogram p\nuse Grid\ncall Relax\ncall Report\ncall Relax\nend\n";
    let rust = "struct Stack<T>(T); impl<T> Stack<T> { #[inline(never)] fn shove(&self) {} }\
        fn main() { Stack(1u8).shove(); Stack(1u32).shove(); }";
    let scratch = Scratch::new();
    std::fs::write(scratch.path("p.f90"), fortran)
        .and(std::fs::write(scratch.path("p.rs"), rust))
        .unwrap();
    for (build, name) in [
        ("gfortran p.f90 -o p", "Grid::Relax"),
        ("rustc p.rs", "p::Stack::shove"),
        ("rustc -C symbol-mangling-version=v0 p.rs", "Stack::shove"),
    ] {
        scratch.shell(&format!("{build} && $PINBALL record --force -o run -- ./p")).assert_exit(0);
        assert_runs(&scratch, name, 2);
    }
}

#[test]
fn output_and_failure_lead_to_their_moment() {
    let scratch = Scratch::new();
    let script = "printf 'one\\ntw'; printf 'o\\n'; cat missing; /bin/echo three";
    scratch.record(&["sh", "-c", script]).assert_exit(0);
    let replay = |more: &[&str]| scratch.pinball(&[&["replay", "run"], more].concat());
    let (first, second) = (count(&scratch, "@output:one"), count(&scratch, "@output:two"));
    assert!(first < second && second < count(&scratch, "@end"));
    let before_exit = replay(&["--stop-at", "@end", "--json"]).json();
    assert_eq!(before_exit["registers"]["rax"], "0xe7", "the number of exit_group");
    let last = "$PINBALL slice run --process 0 --start @end --warmup 99 --length 1 -o last &&
        $PINBALL info last --json";
    let last = scratch.shell(last).assert_exit(0).json();
    assert_eq!((&last["instructions"], &last["exit"]["code"]), (&100.into(), &0.into()));
    let marked = replay(&["--mark-output"]).assert_says("[1 ").stdout();
    assert!(marked.starts_with(&format!("[0 {first}] one\n[0 {first}] two\n[2 ")), "{marked}");
    assert_eq!(replay(&["--process", "echo"]).stdout(), "three\n");
    replay(&["--process", "failed"]).assert_exit(0).assert_says("missing");
    replay(&["--stop-at", "@output:three"]).assert_exit(2).assert_says("--process");
    replay(&["--process", "vim"]).assert_exit(2).assert_says("runs vim");
}

#[test]
fn the_failed_process_is_not_one_that_a_script_got_over() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("Makefile"), "all:\n\t@cat got-over; cat cause\n").unwrap();
    let tolerated = "cat got-over; sleep 60 & kill $!; wait";
    for failing in ["cat cause; exit $?", "make -s; exit $?", "cat cause || exit 1"] {
        let script = format!("{tolerated}; {failing}");
        scratch.pinball(&["record", "--force", "-o", "run", "--", "sh", "-c", &script]);
        let replayed = scratch.pinball(&["replay", "run", "--process", "failed"]);
        replayed.assert_exit(0).assert_says("cat: cause");
    }
}
