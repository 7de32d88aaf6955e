//! A replay starts from the checkpoints in a pinball, and finds the same state as one that does not.

use crate::debug::{assert_in_order, debug};
use crate::support::{Scratch, tests_dir};

pub fn build_churn(scratch: &Scratch) {
    let source = tests_dir().join("e2e/programs/churn.c");
    scratch.shell(&format!("gcc -g -O1 -pthread '{}' -o churn", source.display())).assert_exit(0);
}

#[test]
fn the_end_of_a_long_run_is_reached_without_its_middle() {
    let scratch = Scratch::new();
    build_churn(&scratch);
    let rounds = scratch.record(&["./churn", "1.8", "abort"]).assert_exit(134).stdout();
    scratch.pinball(&["verify", "run"]).assert_exit(0);
    let whole = scratch.pinball(&["replay", "run", "--json"]).assert_exit(0).json();

    let commands = ["print rounds", "watch written_once", "reverse-continue", "print rounds"];
    let ran = debug(&scratch, &["run", "--start", "@end"], &commands);
    let last = format!("$1 = {}\n", rounds.lines().count());
    assert_in_order(&ran, &[&last, "written_once = 42;", "$2 = 0\n"]);

    // With the body of the second frame damaged, only a checkpoint leads to the end.
    let mut events = std::fs::read(scratch.path("run/0.events")).unwrap();
    let end_of = |frame: usize| {
        let field = |at: usize| usize::from(events[frame + at]);
        frame + 20 + field(2) + field(4) + (field(5) << 8) + (field(6) << 16)
    };
    let last_byte = end_of(end_of(48)) - 1;
    events[last_byte] ^= 1;
    std::fs::write(scratch.path("run/0.events"), events).unwrap();
    let cut_short = scratch.pinball(&["replay", "run", "--partial", "--json"]).json();
    assert_ne!(cut_short["count"], whole["count"]);
    let end = scratch.pinball(&["replay", "run", "--partial", "--stop-at", "@end", "--json"]);
    let end = end.assert_exit(0).json();
    assert_eq!((&end["count"], &end["registers"]), (&whole["count"], &whole["registers"]));
}

#[test]
fn parts_that_are_replayed_side_by_side_give_the_vectors_and_markers_of_one_replay() {
    let scratch = Scratch::new();
    // Four phases of some 900M instructions each. The first two are chains, which no CPU runs in
    // less than the time to a checkpoint.
    let source = r#"#define PHASE(filler) for (long round = 0; round < 50000000; round++) asm(".rept 16;" filler ";.endr" ::: "rcx");
        int main(void) { PHASE("add %%ecx, %%ecx") PHASE("not %%ecx") PHASE("nop; nop") PHASE("mov %%eax, %%ecx") }"#;
    scratch.compile("phases", "-O1 -static", source);
    let script = "$PINBALL pinpoints -o p --jobs 2 --warmup 1M -- ./phases &&
        $PINBALL bbv p/whole --jobs 1 -o serial.bb && cmp serial.bb p/pinpoints.bb &&
        mv p/pinpoints.pc.csv from_checkpoints.csv && $PINBALL pinpoints -o p --warmup 2M -- ./phases";
    scratch.shell(script).assert_exit(0);
    assert!(scratch.path("p/whole/0.checkpoints").exists());
    let read = |name| std::fs::read_to_string(scratch.path(name)).unwrap();
    // The second run has skipped `profile`, and so has counted the markers from the start.
    let regions = |name| {
        let rows = read(name);
        let rows = rows.lines().filter(|row| row.starts_with("cluster"));
        Vec::from_iter(rows.map(String::from))
    };
    assert!(regions("from_checkpoints.csv").len() >= 4);
    assert_eq!(regions("from_checkpoints.csv"), regions("p/pinpoints.pc.csv"));

    let pairs = |line: &str| -> Vec<(u64, u64)> {
        let numbers = line.split([':', ' ']).filter_map(|it| it.parse().ok());
        Vec::from_iter(numbers).chunks(2).map(|it| (it[0], it[1])).collect()
    };
    let slices = Vec::from_iter(read("serial.bb").lines().map(pairs));
    let lengths = Vec::from_iter(slices.iter().map(|it| it.iter().map(|it| it.1).sum::<u64>()));
    let total = scratch.pinball(&["info", "p/whole", "--json"]).json()["instructions"].as_u64();
    assert_eq!(Some(lengths.iter().sum()), total);
    assert!(lengths[..lengths.len() - 1].iter().all(|&it| it == 30_000_000));
    let mut hottest =
        Vec::from_iter(slices.iter().map(|it| it.iter().max_by_key(|it| it.1).unwrap().0));
    hottest.dedup();
    assert_eq!(hottest.len(), 4, "a loop keeps its number from part to part: {hottest:?}");
}
