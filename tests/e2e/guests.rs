//! Every guest passes natively, and then records, verifies and replays from its pinball alone.

use std::collections::BTreeMap;

use syscalls::Sysno;

use crate::support::{PINBALL, Scratch, tests_dir};

fn check_with(arguments: &[&str]) {
    let checker = tests_dir().join("guests/check.py");
    let arguments = [&[checker.to_str().unwrap(), "--pinball", PINBALL], arguments].concat();
    // The checker names the guests that it has skipped.
    eprint!("{}", Scratch::new().run("python3", &arguments).assert_exit(0).stderr());
}

fn check(folder: &str) {
    check_with(&["--native", folder]);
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
fn they_do_on_more_lanes_than_cores_too() {
    check_with(&["--flags=--threads parallel --lanes 5", "parallel", "threads"]);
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
    // In 48, 57 and 58 `recvfrom` delivers its data and then fails. In 68 and 335 vectors overlap.
    for seed in (1..=6).chain([48, 57, 58, 68, 335]) {
        let arguments = [&*seed.to_string(), "400", if seed % 2 == 0 { "1" } else { "2" }];
        let native = scratch.run(&guest, &arguments).assert_exit(0).stdout();
        let recorded = scratch.round_trip(&[&[&*guest], &arguments[..]].concat(), 0);
        let difference = native.lines().zip(recorded.lines()).find(|(one, other)| one != other);
        assert_eq!(difference, None, "seed {seed}");
    }
}

/// The lines of `every_call.c`, by the number of their call.
fn tries_by_call(output: &str) -> BTreeMap<usize, Vec<&str>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for line in output.lines() {
        all.entry(line.split('(').next().unwrap().parse().unwrap()).or_default().push(line);
    }
    all
}

#[test]
fn every_system_call_is_as_it_is_natively_or_is_denied_by_name() {
    let scratch = Scratch::new();
    let source = include_str!("../guests/differential/every_call.c");
    let guest = scratch.compile("every", "-O1 -pthread", source);
    for threads in ["1", "2"] {
        let command = ["setsid", "-w", &guest, threads, "60", threads];
        let native = scratch.run(command[0], &command[1..]);
        if native.0.status.code() == Some(77) {
            return scratch.skip("this host has no user namespaces");
        }
        let (native, recorded) = (native.assert_exit(0).stdout(), scratch.round_trip(&command, 0));
        let info = scratch.pinball(&["info", "run"]).stdout();
        let (native, recorded) = (tries_by_call(&native), tries_by_call(&recorded));
        assert!(native.len() > 400 && native.len() == recorded.len());
        for (&number, tries) in &native {
            let name =
                Sysno::new(number).map_or(format!("system call {number}"), |it| it.to_string());
            let is_denied =
                ["ENOSYS", "EPERM"].iter().any(|it| info.contains(&format!(" {name} ({it})")));
            let difference = tries.iter().zip(&recorded[&number]).find(|(one, other)| one != other);
            assert!(is_denied || difference.is_none(), "{name}: {difference:?}");
        }
    }
}
