//! A pinball replays on any CPU that has what the program used.
//!
//! Under qemu-user, `pinball` sees the model's features and estimates. Its sandbox is a program of its own, and
//! still runs on the real CPU.

use pinball_format::Header;
use pinball_format::event::{Event, Kind};

use crate::divergence::alter;
use crate::support::{PINBALL, Ran, Scratch};

fn on_model(scratch: &Scratch, model: &str, command: &[&str]) -> Ran {
    scratch.run("qemu-x86_64", &[&["-cpu", model], command].concat())
}

#[test]
fn a_replay_needs_only_the_features_that_ran() {
    if !is_x86_feature_detected!("avx2") {
        return eprintln!("skipped: this CPU lacks AVX2");
    }
    let scratch = Scratch::new();
    // The AVX2 instruction is translated in any case, and runs only in a child, given an argument.
    let source = r#"__asm__(".globl _start; _start: popcnt %rsp, %rax; mov $57, %eax; syscall; test %eax, %eax;"
        "jnz 1f; cmpl $1, (%rsp); je 1f; vpaddd %ymm0, %ymm0, %ymm0; 1: mov $60, %eax; xor %edi, %edi; syscall");"#;
    let guest = scratch.compile("few", "-nostdlib -static", source);
    let needed = || scratch.pinball(&["info", "run", "--json"]).json()["cpu"]["needed"].clone();

    scratch.record(&[&guest]).assert_exit(0);
    assert_eq!(needed(), serde_json::json!(["popcnt"]));
    on_model(&scratch, "Nehalem", &[PINBALL, "replay", "run", "--process", "0"]).assert_exit(0);
    on_model(&scratch, "core2duo", &[PINBALL, "replay", "run"])
        .assert_exit(2)
        .assert_says("lacks popcnt,");

    scratch.record(&[&guest, "wide"]).assert_exit(0);
    assert_eq!(needed(), serde_json::json!(["popcnt", "avx2"]));
    on_model(&scratch, "Nehalem", &[PINBALL, "replay", "run"])
        .assert_exit(2)
        .assert_says("lacks avx2,");
}

/// Records `inexact.c`, and returns its two lines. `None` on a CPU that cannot run it.
fn record_inexact(scratch: &Scratch) -> Option<String> {
    if !is_x86_feature_detected!("avx2") {
        eprintln!("skipped: this CPU lacks AVX2");
        return None;
    }
    let guest = scratch.compile("inexact", "-O1 -mavx -static", include_str!("programs/inexact.c"));
    let recorded = scratch.pinball(&["record", "--cpu", "x86-64-v3", "-o", "run", "--", &guest]);
    let output = recorded.assert_exit(0).stdout();
    assert_eq!(output, scratch.run(&guest, &[]).stdout());
    Some(output)
}

#[test]
fn estimates_and_transcendentals_replay_exactly_on_other_models() {
    let scratch = Scratch::new();
    let Some(recorded) = record_inexact(&scratch) else { return };
    scratch
        .pinball(&["slice", "run", "--start", "main", "--length", "1G", "-o", "part"])
        .assert_exit(0);
    for (model, pinball) in [("EPYC", "run"), ("Haswell", "part")] {
        let there = on_model(&scratch, model, &["./inexact"]).assert_exit(0).stdout();
        assert!(
            there.lines().all(|line| !recorded.contains(line)),
            "the model must differ: {there}"
        );
        let replay = on_model(&scratch, model, &[PINBALL, "replay", pinball]).assert_exit(0);
        assert_eq!(replay.stdout(), recorded);
        assert!(!replay.stderr().contains("pinball:"), "{}", replay.stderr());
    }
}

#[test]
fn a_replay_takes_those_results_from_the_pinball_and_not_from_its_cpu() {
    let scratch = Scratch::new();
    let Some(recorded) = record_inexact(&scratch) else { return };
    let other_tables = |header: &mut Header| {
        header.cpu.estimates = header.cpu.estimates.as_ref().map(|it| it.replace('1', "2"));
    };
    alter(&scratch, other_tables, |event| event);
    assert_eq!(scratch.pinball(&["replay", "altered"]).assert_exit(1).stdout(), "");

    std::fs::remove_dir_all(scratch.path("altered")).unwrap();
    alter(
        &scratch,
        |_| {},
        |event| match event.kind {
            Kind::Transcendental { length, fsw, ftw, results } if results.len() == 20 => Event {
                kind: Kind::Transcendental { length, fsw, ftw, results: &[0; 20] },
                ..event
            },
            _ => event,
        },
    );
    let replay = scratch.pinball(&["replay", "altered"]).assert_exit(1);
    assert_eq!(replay.stdout().lines().collect::<Vec<_>>(), [recorded.lines().next().unwrap()]);
}
