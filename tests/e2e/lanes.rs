//! Threads that are recorded side by side, and replayed so.

use serde_json::Value;

use crate::support::{Ran, Scratch, tests_dir};

const PARALLEL: &str = "--threads parallel --lanes 2";

fn record(scratch: &Scratch, options: &str, command: &str) -> Ran {
    scratch.shell(&format!("$PINBALL record --force -o run {options} -- {command}"))
}

/// What `info` says of the first process's lanes; null if it had none.
fn lanes_of(scratch: &Scratch) -> Value {
    scratch.pinball(&["info", "run", "--json"]).assert_exit(0).json()["processes"][0]["parallel"]
        .take()
}

/// `None` on a host where threads can only take turns.
fn with_lanes() -> Option<Scratch> {
    let scratch = Scratch::new();
    // SAFETY: it only reads the auxiliary vector.
    let has_bases = unsafe { nix::libc::getauxval(nix::libc::AT_HWCAP2) } & 2 != 0;
    if !(has_bases && is_x86_feature_detected!("bmi2")) {
        scratch.skip("lanes need BMI2, and Linux 5.9");
        return None;
    }
    Some(scratch)
}

#[track_caller]
fn assert_replays(scratch: &Scratch, recorded: &Ran) {
    for jobs in ["1", "3"] {
        let replayed = scratch.pinball(&["replay", "run", "--jobs", jobs]).assert_exit(0);
        assert!(replayed.0.stdout == recorded.0.stdout && replayed.0.stderr == recorded.0.stderr);
    }
}

#[test]
fn races_by_every_kind_of_access_replay() {
    let Some(scratch) = with_lanes() else { return };
    let generator = tests_dir().join("guests/differential/racy_program.py");
    for (seed, lanes) in [("1", 2), ("2", 3)] {
        let source = scratch.run("python3", &[generator.to_str().unwrap(), seed]).assert_exit(0);
        let program = scratch.compile("racy", "-no-pie -pthread", &source.stdout());
        let options = format!("--threads parallel --lanes {lanes}");
        assert_replays(&scratch, &record(&scratch, &options, &program).assert_exit(0));
        let found = lanes_of(&scratch);
        assert!(found["lanes"] == lanes && found["handovers"].as_u64() > Some(100), "{found}");
    }
}

#[test]
fn info_names_the_memory_that_changes_hands() {
    let Some(scratch) = with_lanes() else { return };
    let program = scratch.guest("parallel/racy_signature.c");
    record(&scratch, PARALLEL, &program).assert_exit(0);
    let found = lanes_of(&scratch);
    assert!(found["addresses"][0]["symbol"].as_str().unwrap().starts_with("table"), "{found}");
    assert!(found["code"][0]["symbol"].as_str().unwrap().starts_with("stir+"), "{found}");
    let text = scratch.pinball(&["info", "run"]).stdout();
    assert!(text.contains("process 0: lanes 2, memory changed hands") && text.contains(" stir+"));
    for options in ["--threads turns", "--threads parallel --chaos 1", "--lanes 1"] {
        record(&scratch, options, &program).assert_exit(0);
        assert_eq!(lanes_of(&scratch), Value::Null, "{options}");
    }
}

/// The first argument's number of threads each compute for a while, and share one counter now and then.
const BUSY: &str = r#"
#include "guest.h"
static volatile uint64_t shared;
THREAD(work) {
    uint64_t hash = (uint64_t)arg;
    for (long round = 0; round < (long)arg; round++) {
        for (int i = 0; i < 200000; i++) hash = mix(hash, i);
        shared = hash = mix(hash, shared);
    }
    return (void *)hash;
}
int main(int argc, char **argv) {
    pthread_t threads[100];
    uint64_t sum = 0;
    for (int i = 0; i < atoi(argv[1]); i++) threads[i] = spawn(work, atol(argv[2]));
    for (int i = 0; i < atoi(argv[1]); i++) sum = mix(sum, join(threads[i]));
    SAY("%016lx", sum);
}"#;

fn busy(scratch: &Scratch) -> String {
    scratch.compile("busy", "-O2 -pthread", BUSY)
}

#[test]
fn by_default_lanes_open_only_for_several_busy_threads() {
    let Some(scratch) = with_lanes() else { return };
    let program = busy(&scratch);
    record(&scratch, "--lanes 2", &format!("{program} 1 300")).assert_exit(0);
    assert_eq!(lanes_of(&scratch), Value::Null);
    let recorded = record(&scratch, "--lanes 2", &format!("{program} 3 300")).assert_exit(0);
    assert_eq!(lanes_of(&scratch)["lanes"], 2);
    assert_replays(&scratch, &recorded);
}

#[test]
fn more_threads_than_lanes_share_them() {
    let Some(scratch) = with_lanes() else { return };
    let command = format!("{} 90 8", busy(&scratch));
    for lanes in [2, 64] {
        let options = format!("--threads parallel --lanes {lanes}");
        assert_replays(&scratch, &record(&scratch, &options, &command).assert_exit(0));
        assert!((2..=lanes).contains(&lanes_of(&scratch)["lanes"].as_u64().unwrap()));
    }
}

#[test]
fn a_region_has_the_registers_of_its_parallel_source() {
    let Some(scratch) = with_lanes() else { return };
    record(&scratch, PARALLEL, &scratch.guest("parallel/race_on_a_stack.c")).assert_exit(0);
    let at =
        |dir, count| scratch.pinball(&["replay", dir, "--stop-at", count, "--json"]).assert_exit(0);
    let cut = ["slice", "run", "-o", "region", "--start", "100M", "--length", "50M"];
    scratch.pinball(&cut).assert_exit(0);
    scratch.pinball(&["verify", "--replay", "region"]).assert_exit(0);
    assert_eq!(at("region", "149999999").json(), at("run", "149999999").json());
}

#[test]
fn ranges_and_windows_begin_among_running_lanes() {
    let Some(scratch) = with_lanes() else { return };
    let command = format!("{} 3 1000", busy(&scratch));
    for part in ["--start 700M --length 300M", "--last 0.1"] {
        record(&scratch, &format!("{PARALLEL} {part}"), &command).assert_exit(0);
        scratch.pinball(&["verify", "--replay", "run"]).assert_exit(0);
        assert_eq!(lanes_of(&scratch)["lanes"], 2, "{part}");
    }
}

#[test]
fn a_recording_that_ends_among_running_lanes_replays() {
    let Some(scratch) = with_lanes() else { return };
    let command = format!("{} 3 100000000", busy(&scratch));
    record(&scratch, &format!("{PARALLEL} --timeout 1"), &command).assert_exit(124);
    scratch.pinball(&["verify", "--replay", "run"]).assert_exit(0);
    assert_eq!(lanes_of(&scratch)["lanes"], 2);
}
