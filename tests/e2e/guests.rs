//! Every guest passes natively, and then records, verifies and replays from its pinball alone.

use crate::support::{PINBALL, Scratch, tests_dir};

fn check(folder: &str) {
    let checker = tests_dir().join("guests/check.py");
    let arguments = [checker.to_str().unwrap(), "--native", "--pinball", PINBALL, folder];
    // The checker names the guests that it has skipped.
    eprint!("{}", Scratch::new().run("python3", &arguments).assert_exit(0).stderr());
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
fn guests_use_io_uring_and_kernel_aio() {
    check("async_io");
}

#[test]
fn guests_get_true_data_under_the_defaults() {
    check("defaults");
}

#[test]
fn guests_behave_as_they_do_natively() {
    check("native");
}

#[test]
fn random_system_calls_have_their_native_results_and_effects() {
    let scratch = Scratch::new();
    let guest = scratch.compile(
        "calls",
        "-O1 -pthread",
        include_str!("../guests/differential/random_calls.c"),
    );
    // The last three have a `recvfrom` that delivers its data and then fails with `EINVAL`.
    for seed in (1..=12).chain([48, 57, 58]) {
        let arguments = [&*seed.to_string(), "400", if seed % 2 == 0 { "1" } else { "2" }];
        let native = scratch.run(&guest, &arguments).assert_exit(0).stdout();
        let recorded = scratch.round_trip(&[&[&*guest], &arguments[..]].concat(), 0);
        let difference = native.lines().zip(recorded.lines()).find(|(one, other)| one != other);
        assert_eq!(difference, None, "seed {seed}");
    }
}
