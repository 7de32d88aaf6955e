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
