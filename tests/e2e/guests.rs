//! Every guest passes natively, and then records, verifies and replays from its pinball alone.

use crate::support::{PINBALL, Scratch, tests_dir};

fn check(folder: &str) {
    let checker = tests_dir().join("guests/check.py");
    let arguments = [checker.to_str().unwrap(), "--native", "--pinball", PINBALL, folder];
    Scratch::new().run("python3", &arguments).assert_exit(0);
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

#[test]
fn guests_get_true_data_under_the_defaults() {
    check("defaults");
}
