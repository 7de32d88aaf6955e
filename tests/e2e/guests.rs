//! Every guest records, verifies and replays from its pinball alone.

use crate::support::{PINBALL, Scratch, tests_dir};

fn check(folder: &str) {
    let checker = tests_dir().join("guests/check.py");
    Scratch::new()
        .run("python3", &[checker.to_str().unwrap(), "--pinball", PINBALL, folder])
        .assert_exit(0);
}

#[test]
fn counts_are_those_in_the_headers() {
    check("counted");
}

#[test]
fn single_threaded_guests_replay() {
    check("single");
}

#[test]
fn signal_guests_replay() {
    check("signals");
}

#[test]
fn threaded_guests_replay() {
    check("threads");
}

#[test]
fn process_trees_replay() {
    check("processes");
}
