//! `pinpoints`, and PinPlay's command lines.

use std::fs;

use serde_json::Value;

use crate::support::Scratch;

/// One phase misses the cache, and one the predictor.
const PHASES: &str = r#"
#include <stdio.h>
static volatile char table[4 << 20];
static volatile long odd;
int main(void) {
    unsigned long seed = 1;
    for (int round = 0; round < 2; round++) {
        for (long at = 0; at < 200000; at++) table[at * 64 % sizeof table]++;
        for (long at = 0; at < 300000; at++)
            if ((seed = seed * 6364136223846793005 + 1) >> 63) odd++;
    }
    puts("done");
    return 4;
}"#;

fn phases() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("phases", "-O1", PHASES);
    scratch
}

fn pinpoints(scratch: &Scratch, options: &str) -> Value {
    let line = format!("$PINBALL pinpoints -o out --json --slice-size 100k --max-k 5 {options}");
    scratch.shell(&line).assert_exit(0).json()
}

fn passed(summary: &Value) -> String {
    let phases = summary["phases"].as_array().unwrap().iter().filter(|it| it["status"] == "passed");
    Vec::from_iter(phases.map(|phase| phase["name"].as_str().unwrap())).join(" ")
}

#[test]
fn a_second_run_redoes_only_what_changed() {
    let scratch = phases();
    let run = |options: &str| passed(&pinpoints(&scratch, &format!("{options} -- ./phases")));
    assert_eq!(run("--warmup 1k --until profile"), "log verify profile");
    assert_eq!(run("--warmup 1k"), "cluster slice verify-regions");
    assert_eq!(run("--warmup 1k"), "");
    assert_eq!(run("--warmup 2k"), "slice verify-regions");
    assert_eq!(run("--warmup 2k --seed 5"), "cluster slice verify-regions");
    fs::remove_file(scratch.path("out/regions/1/pages")).unwrap();
    assert_eq!(run("--warmup 2k --seed 5"), "slice verify-regions");
}

#[test]
fn both_regions_files_give_the_same_regions_under_a_shell() {
    let scratch = phases();
    let summary = pinpoints(&scratch, "--warmup 30k -- sh -c './phases; exit $?'");
    assert_eq!((&summary["process"], &summary["exit"]["code"]), (&1.into(), &4.into()));
    assert!(summary["warnings"].to_string().contains("exited with status 4"));
    let cut = "$PINBALL slice out/whole --process 1 --regions";
    let both =
        format!("{cut} out/pinpoints.csv --warmup 30k -o a && {cut} out/pinpoints.pc.csv -o b");
    scratch.shell(&both).assert_exit(0);
    let regions = summary["regions"].as_array().unwrap();
    let weight: f64 = regions.iter().map(|region| region["weight"].as_f64().unwrap()).sum();
    assert!(regions.len() >= 2 && (weight - 1.0).abs() < 1e-9);
    for region in regions {
        let id = region["path"].as_str().unwrap().strip_prefix("regions/").unwrap();
        for dir in ["a", "b", "out/regions"] {
            let info = scratch.pinball(&["info", &format!("{dir}/{id}"), "--json"]).json();
            for key in ["start", "length", "warmup"] {
                assert_eq!(info["region"][key], region[key], "{key} of {dir}/{id}");
            }
        }
    }
}

#[test]
fn regions_beat_random_slices_and_their_traces_fit_the_table() {
    let scratch = phases();
    let summary = pinpoints(&scratch, "--check --trace champsim -- ./phases");
    for figure in ["cache", "branch"].map(|name| &summary["check"][name]) {
        let [error, random] = ["error", "random_error"].map(|key| figure[key].as_f64().unwrap());
        assert!(error < 0.15 && error < random, "{figure}");
    }
    let table = fs::read_to_string(scratch.path("out/traces.csv")).unwrap();
    assert_eq!(table.lines().count(), summary["regions"].as_array().unwrap().len() + 1);
    for row in table.lines().skip(1).map(|row| Vec::from_iter(row.split(','))) {
        let [warmup, length] = [row[2], row[3]].map(|count| count.parse::<u64>().unwrap());
        let bytes = scratch.shell(&format!("xz -dc out/{} | wc -c", row[0])).stdout();
        assert_eq!(bytes.trim().parse(), Ok(64 * (warmup + length)));
        assert!(length >= 100_000);
    }
}

fn heaviest_warmup(summary: &Value) -> u64 {
    let regions = summary["regions"].as_array().unwrap().iter();
    let heaviest = regions.max_by_key(|it| (it["weight"].as_f64().unwrap() * 1e6) as u64).unwrap();
    heaviest["warmup"].as_u64().unwrap()
}

/// It reads `LINES` cache lines, over and over.
const PASSES: &str = r#"
static volatile char table[LINES * 64];
int main(void) {
    for (unsigned long at = 0; at < 1000000; at++) table[at % LINES * 64];
}"#;

#[test]
fn a_region_gets_the_warm_up_that_its_data_needs_and_the_check_refuses_less() {
    let scratch = Scratch::new();
    let warmup = |lines: u32| {
        scratch.compile("passes", &format!("-O1 -DLINES={lines}"), PASSES);
        let summary = pinpoints(&scratch, "-- ./passes");
        let pass = summary["instructions"].as_u64().unwrap() / 1_000_000 * u64::from(lines);
        (heaviest_warmup(&summary), pass)
    };
    assert_eq!(warmup(64).0, 10_000);
    let (measured, pass) = warmup(65_536);
    assert!(measured.abs_diff(pass) <= 20_000, "{measured} is not {pass}");
    let check =
        "$PINBALL pinpoints -o out --slice-size 100k --max-k 5 --warmup 100k --check -- ./passes";
    for _ in 0..2 {
        scratch.shell(check).assert_exit(1).assert_says("the warm-up is too short");
    }
    // A shell's `vfork` child starts in its parent's stream, where the count is far higher.
    let late = "--force --process 1 -- sh -c 'i=0; while [ $((i += 1)) != 9999 ]; do :; done; ./passes; :'";
    assert!(heaviest_warmup(&pinpoints(&scratch, late)).abs_diff(pass) <= 20_000);
    scratch
        .shell("$PINBALL pinpoints -o few -- true")
        .assert_exit(0)
        .assert_says("lower --slice-size");
}

/// It runs through 1 MB of code, in 131,072 instructions that use no data, over and over.
const LONG_CODE: &str = r#"
int main(void) {
    for (int pass = 0; pass < 40; pass++) __asm__ volatile(".fill 131072, 8, 0x841f0f");
}"#;

#[test]
fn a_region_gets_the_warm_up_that_its_code_needs() {
    let scratch = Scratch::new();
    scratch.compile("long", "-O1", LONG_CODE);
    let measured = heaviest_warmup(&pinpoints(&scratch, "-- ./long"));
    assert!((130_000..=150_000).contains(&measured), "{measured}");
}

#[test]
fn a_failed_phase_says_why_and_foreign_files_are_left_alone() {
    let scratch = Scratch::new();
    let failed =
        scratch.shell("$PINBALL pinpoints -o out --json -- ./absent").assert_exit(1).json();
    assert_eq!(failed["phases"][0]["status"], "failed");
    assert!(failed["phases"][0]["reason"].as_str().unwrap().contains("absent"));
    let foreign = "mkdir -p mine/regions/1 && $PINBALL pinpoints -o mine -- true";
    scratch.shell(foreign).assert_exit(2).assert_says("is not from");
    assert!(scratch.path("mine/regions/1").exists());
}

#[test]
fn a_finished_log_is_replaced_by_another_command_only_with_force() {
    let scratch = Scratch::new();
    let run = |options: &str| scratch.shell(&format!("$PINBALL pinpoints -o out {options}"));
    let logged = || scratch.shell("$PINBALL replay out/whole; ls out/regions").stdout();
    run("-- echo one").assert_exit(0);
    let summary = fs::read(scratch.path("out/pinpoints.json")).unwrap();
    run("-- echo two").assert_exit(2).assert_says("--force");
    run("--cpu x86-64-v2 -- echo one").assert_exit(2).assert_says("--force");
    assert_eq!(fs::read(scratch.path("out/pinpoints.json")).unwrap(), summary);
    run("--force -- sh -c ./tpyo").assert_exit(1).assert_says("status 127");
    assert_eq!(logged(), "one\n1\n");
    run("--force -- echo two").assert_exit(0);
    assert_eq!(logged(), "two\n1\n");
}

#[test]
fn a_shell_s_failure_to_run_a_command_fails_and_another_status_is_shown() {
    let scratch = Scratch::new();
    let run = |line: &str| scratch.shell(&format!("$PINBALL pinpoints -o out -- sh -c {line}"));
    run("./tpyo").assert_exit(1).assert_says("status 127");
    run("/dev/null").assert_exit(1).assert_says("status 126");
    assert!(run("'exit 3'").assert_exit(0).stdout().contains("exited with status 3"));
}

#[test]
fn the_program_is_recorded_again_when_what_it_read_has_changed() {
    let scratch = Scratch::new();
    let files = "mkdir data; echo 1 >data/a; echo 1 >in; cp /bin/cat program";
    scratch.shell(files).assert_exit(0);
    let command = "sh -c 'read x; cd data; ../program * ../optional >../result; true' <in";
    let is_recorded_after = |change: &str, options: &str| {
        let line = format!(
            "{change}\n$PINBALL pinpoints -o out --json --until verify {options} -- {command}"
        );
        passed(&scratch.shell(&line).assert_exit(0).json()).starts_with("log")
    };
    assert!(is_recorded_after("", ""));
    for harmless in ["", "touch in data/a program", "rm result; touch notes", "export UNRELATED=1"]
    {
        assert!(!is_recorded_after(harmless, ""), "{harmless}");
    }
    for change in [
        "cp -p data/a old; echo 2 >data/a; touch -r old data/a",
        "echo 2 >in",
        "touch data/b",
        "touch optional",
        "cp /bin/head program",
        "export OMP_NUM_THREADS=3",
    ] {
        assert!(
            !is_recorded_after(change, "--keep-log") && is_recorded_after(change, ""),
            "{change}"
        );
    }
    scratch.pinball(&["verify", "out/whole.old"]).assert_exit(0);
    for input in ["1\n", "2\n"] {
        let line = format!("printf '{input}' | $PINBALL pinpoints -o piped --until log -- cat");
        assert!(scratch.shell(&line).assert_exit(0).stdout().starts_with(input));
    }
}

#[test]
fn the_script_simulates_each_region_once_and_combine_reads_what_it_kept() {
    let scratch = phases();
    let regions = pinpoints(&scratch, "--warmup 1k --trace champsim -- ./phases")["regions"].take();
    let simulator = r#"#!/bin/sh
        [ $# = 3 ] && [ "$1" = --warmup-instructions ] && xz -t "$3" || exit 1
        id=$(basename "$3" .champsim.xz); echo $id >>../calls
        echo "CPU 0 cumulative IPC: 1 instructions: 100 cycles: ${id}00""#;
    fs::write(scratch.path("my sim"), simulator).unwrap();
    scratch
        .shell("chmod +x 'my sim'; out/simulate.sh './my sim' && out/simulate.sh './my sim' 1")
        .assert_exit(0);
    let regions = regions.as_array().unwrap();
    assert_eq!(fs::read_to_string(scratch.path("calls")).unwrap().lines().count(), regions.len());
    let expected: f64 = regions
        .iter()
        .zip(1..)
        .map(|(it, id)| it["weight"].as_f64().unwrap() * f64::from(id))
        .sum();
    let cpi = scratch.pinball(&["combine", "out", "--json"]).assert_exit(0).json()["cpi"].as_f64();
    assert!((cpi.unwrap() - expected).abs() < 1e-9);
    scratch.shell("out/simulate.sh /bin/false").assert_exit(1).assert_says("now in results.1");
    scratch.pinball(&["combine", "out"]).assert_exit(2).assert_says("has no result");
    scratch.pinball(&["combine", "out", "out/results.1"]).assert_exit(0);
}

#[test]
fn pinplay_s_command_lines_log_and_replay() {
    let scratch = phases();
    let log = "$PINBALL -t pinplay-driver.so -log -xyzzy -log:mt 0 -log:compressed bzip2 -log:pid";
    scratch.shell(&format!("{log} -log:basename new/all -- ./phases")).assert_exit(4);
    let replay = scratch.shell("$PINBALL -replay -replay:basename new/all_[0-9]*").assert_exit(0);
    assert_eq!(replay.stdout(), "done\n");
    let range = "-log:basename part -log:skip 1000 -log:length 500";
    scratch.shell(&format!("{log} {range} -- ./phases")).assert_exit(4);
    let region = &scratch.shell("$PINBALL info part_[0-9]* --json").json()["region"];
    assert_eq!((&region["start"], &region["length"]), (&1000.into(), &500.into()));
}

#[test]
fn a_chip_s_knob_shows_the_program_that_chip_s_features() {
    if !is_x86_feature_detected!("avx2") || !is_x86_feature_detected!("aes") {
        return eprintln!("skipped: it needs a CPU with AVX2 and AES");
    }
    let scratch = Scratch::new();
    let source = r#"#define HAS(it) !!__builtin_cpu_supports(it)
        int main(void) { return HAS("aes") + 2 * HAS("avx") + 4 * HAS("avx2") + 8 * HAS("avx512f"); }"#;
    scratch.compile("features", "", source);
    for (chip, status) in [("nhm", 0), ("wsm", 1), ("snb", 3), ("hsw", 7)] {
        scratch
            .shell(&format!("$PINBALL -{chip} -log -log:basename {chip} -- ./features"))
            .assert_exit(status);
        scratch.pinball(&["replay", chip]).assert_exit(0);
    }
}
