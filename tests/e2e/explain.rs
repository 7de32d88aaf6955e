//! `explain`, on programs whose bugs are known.

use serde_json::{Value, json};

use crate::support::{Scratch, tests_dir};

/// Builds a file of `programs/failures` as `./program`.
fn build(source: &str, flags: &str) -> Scratch {
    let (scratch, path) = (Scratch::new(), tests_dir().join("e2e/programs/failures").join(source));
    let compiler = match source.rsplit('.').next() {
        Some("rs") => "rustc --edition 2021",
        Some("cpp") => "g++",
        _ => "gcc -w -pthread -U_FORTIFY_SOURCE",
    };
    scratch.shell(&format!("{compiler} -g {flags} '{}' -o program", path.display())).assert_exit(0);
    scratch
}

fn explain(scratch: &Scratch, pinball: &str) -> Value {
    scratch.pinball(&["explain", pinball, "--json"]).assert_exit(0).json()
}

fn explain_case(scratch: &Scratch, case: &str) -> Value {
    scratch.record(&["./program", case]);
    explain(scratch, "run")
}

/// Records each case into a pinball of its name, all at once.
fn record_hangs(scratch: &Scratch, cases: &str) {
    let record = "$PINBALL record -o $case --timeout 2 -- ./program $case";
    scratch.shell(&format!("for case in {cases}; do {record} & done; wait"));
}

#[track_caller]
fn assert_in(moment: &Value, function: &str) {
    let mut frames = moment["stack"].as_array().into_iter().flatten();
    assert!(
        frames.any(|it| it["function"].as_str().unwrap().contains(function)),
        "no {function} in {moment}"
    );
}

#[track_caller]
fn assert_origins(scratch: &Scratch, cases: &[(&str, &str, &str)]) {
    for &(case, kind, function) in cases {
        let report = explain_case(scratch, case);
        assert_eq!(report["origin"]["kind"], kind, "{case}: {report}");
        assert_in(&report["origin"], function);
    }
}

fn find_origins_in_c(flags: &str) {
    let cases = [
        ("freed", "free", "culprit_freed"),
        ("reused", "free", "culprit_freed"),
        ("moved", "free", "culprit_moved"),
        ("twice", "free", "culprit_freed"),
        ("overrun", "store", "culprit_overrun"),
        ("bytes", "store", "culprit_bytes"),
        ("header", "store", "culprit_header"),
        ("smash", "store", "culprit_smash"),
        ("null", "store", "culprit_null"),
        ("held", "store", "culprit_null"),
        ("handled", "store", "culprit_null"),
        ("raised", "store", "culprit_null"),
        ("thread", "store", "culprit_thread"),
        ("callback", "store", "culprit_callback"),
        ("zero", "store", "culprit_zero"),
        ("index", "store", "culprit_index"),
        ("open", "computation", "culprit_open"),
        ("unset", "computation", "culprit_unset"),
        ("read", "syscall", "culprit_read"),
        ("large", "unmap", "culprit_large"),
        ("unmapped", "unmap", "culprit_unmapped"),
        ("protected", "unmap", "culprit_protected"),
    ];
    assert_origins(&build("bugs.c", flags), &cases);
}

#[test]
fn a_bad_value_is_followed_to_its_origin() {
    find_origins_in_c("-O0 -fno-stack-protector");
}

#[test]
fn it_is_in_optimised_and_static_code_too() {
    find_origins_in_c("-O2 -static -fstack-protector-strong");
}

/// The block's later owners free it many times, and other allocators have no size before a block.
#[test]
fn the_first_free_is_the_origin_with_any_allocator() {
    for flags in ["-O2", "-O2 -Wl,--no-as-needed -l:libjemalloc.so.2"] {
        assert_origins(&build("bugs.c", flags), &[("recycled", "free", "culprit_freed")]);
    }
}

#[test]
fn cpp_and_rust_have_their_origins() {
    let cases = [
        ("deleted", "free", "culprit"),
        ("grown", "free", "culprit"),
        ("absent", "store", "culprit"),
    ];
    assert_origins(&build("bugs.cpp", "-O2"), &cases);
    let scratch = build("bugs.rs", "-O");
    assert_origins(
        &scratch,
        &[("freed", "free", "culprit::frees"), ("panic", "panic", "culprit::opens")],
    );
    let report = explain_case(&scratch, "depth");
    assert_eq!(
        (&report["cause"], &report["fault"]["is_stack_overflow"]),
        (&json!("abort"), &json!(true))
    );
    assert_in(&report["fault"], "culprit::recurses");
    record_hangs(&scratch, "lock");
    assert_eq!(explain(&scratch, "lock")["cycle"], json!([0, 1]));
}

#[test]
fn an_exit_has_its_message_and_its_failed_call() {
    let scratch = build("bugs.c", "-O2");
    scratch.record(&["sh", "-c", "./program exit 2>log; exit $?"]).assert_exit(3);
    let report = explain(&scratch, "run");
    assert_eq!((&report["process"], &report["cause"]), (&json!(1), &json!("exit")));
    assert_eq!(report["failed_calls"].as_array().unwrap().last().unwrap()["path"], "missing.cfg");
    scratch.record(&["./program", "exit"]);
    assert_eq!(explain(&scratch, "run")["message"], "no configuration: No such file or directory");
    scratch.record(&["true"]);
    scratch
        .pinball(&["explain", "run"])
        .assert_exit(2)
        .assert_says("no process of this pinball failed");
}

#[test]
fn the_text_fits_a_screen_and_its_command_opens_the_origin() {
    let scratch = build("bugs.c", "-O2");
    scratch.record(&["./program", "depth"]);
    let text = scratch.pinball(&["explain", "run"]).stdout();
    assert!(text.contains("the stack overflowed") && text.lines().count() < 12, "{text}");
    let report = explain_case(&scratch, "null");
    assert!(scratch.pinball(&["explain", "run"]).stdout().lines().count() < 30);
    let command = report["origin"]["debug"].as_str().unwrap().replacen("pinball", "$PINBALL", 1);
    let shown = scratch.shell(&format!("{command} -- -batch -ex frame")).stdout();
    assert!(shown.contains(" in culprit_null "), "{shown}");
}

#[test]
fn a_region_says_what_is_older_than_itself() {
    let scratch = build("bugs.c", "-O2");
    scratch.record(&["./program", "null"]);
    scratch
        .pinball(&["slice", "run", "--start", "visit", "--length", "1M", "-o", "end"])
        .assert_exit(0);
    let report = explain(&scratch, "end");
    assert_eq!(report["origin"], Value::Null);
    assert!(report["trail"][0]["what"].as_str().unwrap().ends_with("since the pinball began"));
}

#[test]
fn a_hang_says_who_waits_for_whom() {
    let scratch = build("hangs.c", "-O2");
    record_hangs(&scratch, "order reader writer left wake");
    for (case, taken) in
        [("order", "take_accounts"), ("reader", "take_index"), ("writer", "read_index")]
    {
        let report = explain(&scratch, case);
        assert_eq!((&report["cause"], &report["cycle"]), (&json!("deadlock"), &json!([0, 1])));
        assert_eq!(report["threads"][0]["waits_for"]["name"], "journal");
        assert_in(&report["threads"][1]["waits_for"]["taken"], taken);
    }
    let text = scratch.pinball(&["explain", "left"]).stdout();
    assert!(text.contains("the lock accounts, which thread 1 held when it ended"), "{text}");
    let report = explain(&scratch, "wake");
    assert_eq!(report["cause"], "timeout");
    assert_in(&report["origin"], "signals_early");
}

#[test]
fn a_thread_that_spins_has_its_loop() {
    let scratch = build("hangs.c", "-O2");
    record_hangs(&scratch, "spins polls");
    for case in ["spins", "polls"] {
        let threads = &explain(&scratch, case)["threads"];
        assert_eq!(threads[0]["waits_for"]["thread"], 1);
        let found = &threads[1]["loop"];
        assert_eq!(found["function"], case);
        assert!(found["reads"].as_array().unwrap().contains(&json!("is_done")), "{found}");
    }
}

#[test]
fn a_race_leads_to_the_other_thread() {
    let scratch = Scratch::new();
    let program = scratch.guest("races/unload_while_called.c");
    scratch
        .pinball(&["record", "-o", "run", "--until-failure", "5000", "--", &program])
        .assert_exit(139);
    let report = explain(&scratch, "run");
    assert_ne!(report["origin"]["thread"], report["thread"]);
    assert_in(&report["origin"], "housekeeper");
}
