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
    let summary = pinpoints(&scratch, "--warmup 100k --check --trace champsim -- ./phases");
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
fn a_suite_gives_each_file_a_directory() {
    let scratch = phases();
    for name in ["a", "b"] {
        let keys = format!("program_name: p\ninput_name: {name}\ncommand: ./phases >{name}.out");
        let text = format!("[Parameters]\n{keys}\nslice_size: 500000\nnum_cores: 4\n");
        fs::write(scratch.path(&format!("{name}.cfg")), text).unwrap();
    }
    let suite = scratch.shell("$PINBALL pinpoints -o suite --jobs 2 --cfg a.cfg b.cfg");
    suite.assert_exit(0).assert_says("num_cores is not honoured");
    scratch.shell("$PINBALL verify suite/p.{a,b}/regions/1 && grep done b.out").assert_exit(0);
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
