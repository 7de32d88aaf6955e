//! Every way in which a recording can end early is named, and what was logged is usable.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Duration;

use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;

use crate::support::{PINBALL, Scratch};

const NOISY: &str = r#"#include "guest.h"
    int main(void) {
        static char noise[1 << 16];
        for (int i = 0; i < 400; i++) fill_random(noise, sizeof noise), dprintf(1, "%d\n", i);
        return 3;
    }"#;

/// Says its id, and then works for good, with output only at first.
const ENDLESS: &str = r#"#include "guest.h"
    int main(void) {
        SAY("%d", getpid());
        for (int i = 0; i < 2000; i++) SAY("%lx", random64());
        for (volatile long turns = 0; turns % (1L << 32) || access("stop", F_OK); turns++) {}
        create_file("ended", 0);
    }"#;

fn first_problem(scratch: &Scratch) -> serde_json::Value {
    scratch.pinball(&["verify", "run", "--json"]).assert_exit(1).json()["problems"][0]["code"]
        .clone()
}

fn assert_partial_is_a_prefix_of(scratch: &Scratch, recorded: &str) {
    scratch.pinball(&["replay", "run"]).assert_exit(1);
    let replayed = scratch.pinball(&["replay", "run", "--partial"]).assert_exit(0).stdout();
    assert!(!replayed.is_empty() && recorded.starts_with(&replayed), "{replayed:.200}");
}

#[test]
fn at_a_size_limit_the_program_finishes_and_the_cause_is_named() {
    for limit in ["$PINBALL record --max-size 8M", "ulimit -f 8000; $PINBALL record"] {
        let scratch = Scratch::new();
        let guest = scratch.compile("noisy", "-O1", NOISY);
        let recorded = scratch
            .shell(&format!("{limit} -o run -- {guest}"))
            .assert_exit(125)
            .assert_says("runs on");
        assert_eq!(recorded.stdout().lines().count(), 400);
        assert_eq!(first_problem(&scratch), "size-limit");
        assert_eq!(scratch.pinball(&["verify", "run", "--json"]).json()["exit"]["code"], 3);
        assert_partial_is_a_prefix_of(&scratch, &recorded.stdout());
    }
}

/// Returns the supervisor, the guest's id, and what keeps the guest's stdout open.
fn start_endless(scratch: &Scratch) -> (Child, String, impl BufRead + use<>) {
    let mut command = scratch.command(PINBALL);
    let mut supervisor = command
        .args(["record", "--force", "-o", "run", "--", "./endless"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut output, mut pid) = (BufReader::new(supervisor.stdout.take().unwrap()), String::new());
    output.read_line(&mut pid).unwrap();
    (supervisor, pid.trim().into(), output)
}

#[test]
fn a_guest_killed_at_any_moment_leaves_a_complete_pinball() {
    let scratch = Scratch::new();
    scratch.compile("endless", "-O1", ENDLESS);
    for round in 0..12u64 {
        let (mut supervisor, pid, output) = start_endless(&scratch);
        std::thread::sleep(Duration::from_micros(round * 7919 % 5000));
        kill(Pid::from_raw(pid.parse().unwrap()), SIGKILL).unwrap();
        let recorded = format!("{pid}\n{}", std::io::read_to_string(output).unwrap());
        assert_eq!(supervisor.wait().unwrap().code(), Some(137));
        assert_eq!(
            scratch.pinball(&["verify", "run", "--json"]).assert_exit(0).json()["exit"]["signal"],
            9
        );
        // A write that was under way replays whole.
        let replayed = scratch.pinball(&["replay", "run"]).assert_exit(0).stdout();
        assert!(replayed.starts_with(&recorded) && replayed.len() <= recorded.len() + 17);
    }
}

#[test]
fn a_schedulers_sigterm_reaches_the_program() {
    let scratch = Scratch::new();
    scratch.compile("endless", "-O1", ENDLESS);
    let (mut supervisor, _, _output) = start_endless(&scratch);
    scratch.shell(&format!("kill -TERM {}", supervisor.id())).assert_exit(0);
    assert_eq!(supervisor.wait().unwrap().code(), Some(143));
    scratch.pinball(&["verify", "run", "--replay", "--expect-exit", "143"]).assert_exit(0);
}

#[test]
fn a_guest_outlives_its_supervisor_and_the_log_so_far_replays() {
    let scratch = Scratch::new();
    scratch.compile("endless", "-O1", ENDLESS);
    let (mut supervisor, pid, output) = start_endless(&scratch);
    // Only the marks of progress in the loop take the count this far.
    while scratch.pinball(&["info", "run", "--json"]).json()["instructions"].as_u64()
        < Some(100_000_000)
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    std::fs::write(scratch.path("stop"), "").unwrap();
    let recorded = format!("{pid}\n{}", std::io::read_to_string(output).unwrap());
    assert!(scratch.path("ended").exists());
    scratch.pinball(&["verify", "run"]).assert_exit(1);
    assert_partial_is_a_prefix_of(&scratch, &recorded);
}

/// Says its id, and then keeps making threads, children, files' mappings and output.
const RESTLESS: &str = r#"#include "guest.h"
    THREAD(draw) { return (void *)random64(); }
    int main(void) {
        SAY("%d", getpid());
        for (int turn = 0; turn < 50 || access("stop", F_OK); turn++) {
            pthread_t thread;
            void *drawn;
            CHECK(pthread_create(&thread, NULL, draw, NULL) == 0 && pthread_join(thread, &drawn) == 0);
            if (checked_fork() == 0) return turn % 2 ? execlp("true", "true", NULL) : 0;
            int status;
            CHECK(wait(&status) > 0 && status == 0);
            SAY("%p", drawn);
        }
        create_file("ended", 0);
    }"#;

/// The processes of a session that have not ended.
fn members_of(session: u32) -> Vec<String> {
    let entries = std::fs::read_dir("/proc").unwrap();
    let stats = entries.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("stat")).ok());
    let is_member = |stat: &String| {
        let fields: Vec<_> = stat.rsplit(')').next().unwrap().split_whitespace().collect();
        fields[0] != "Z" && fields[3] == session.to_string()
    };
    stats.filter(is_member).collect()
}

#[test]
fn after_a_kill_at_any_moment_nothing_is_left_but_a_usable_log() {
    let scratch = Scratch::new();
    let guest = scratch.compile("restless", "-O1", RESTLESS);
    let mut seed = 20_261_225u64;
    for round in 0..12 {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (delay, kills_both) = ((seed >> 40) % (1000 << (round % 10)), round % 2 == 0);
        let events = scratch.path("run/0.events");
        scratch.shell("rm -rf run stop ended").assert_exit(0);
        let mut supervisor = scratch
            .command("setsid")
            .args([PINBALL, "record", "-o", "run", "--", &guest])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(supervisor.stdout.take().unwrap());
        let mut recorded = String::new();
        output.read_line(&mut recorded).unwrap();
        let reader = std::thread::spawn(|| std::io::read_to_string(output).unwrap());
        // The first rounds strike before anything is on the disk.
        while round > 3 && events.metadata().map_or(0, |it| it.len()) < 1000 {
            std::thread::sleep(Duration::from_millis(10));
        }
        std::thread::sleep(Duration::from_micros(delay));
        supervisor.kill().unwrap();
        if kills_both {
            kill(Pid::from_raw(recorded.trim().parse().unwrap()), SIGKILL).unwrap();
        }
        supervisor.wait().unwrap();
        std::fs::write(scratch.path("stop"), "").unwrap();
        recorded += &reader.join().unwrap();
        assert_eq!(scratch.path("ended").exists(), !kills_both, "round {round}");

        // Rings and images are anonymous files, which go with the last process.
        let is_empty = |_| {
            std::thread::sleep(Duration::from_millis(10));
            members_of(supervisor.id()).is_empty()
        };
        assert!((0..6000).any(is_empty), "{:?}", members_of(supervisor.id()));
        scratch.pinball(&["verify", "run"]).assert_exit(1);
        if round > 3 {
            let replayed = scratch.pinball(&["replay", "run", "--partial"]).assert_exit(0).stdout();
            assert!(recorded.starts_with(&replayed), "round {round}: {replayed:.200}");
            let cut = ["slice", "run", "--start", "1000", "--length", "1000", "-o", "cut"];
            scratch.pinball(&cut).assert_exit(0);
            scratch.shell("$PINBALL verify cut --replay && rm -r cut").assert_exit(0);
        }
    }
}

#[test]
fn a_signal_to_the_process_group_ends_the_program_but_not_the_recording() {
    for signal in [6, 11, 27, 40] {
        let scratch = Scratch::new();
        let script = format!("setsid -w $PINBALL record -o run -- sh -c 'kill -{signal} 0'");
        scratch.shell(&format!("ulimit -c 0; {script}; exit $?")).assert_exit(128 + signal);
        let report = scratch.pinball(&["verify", "run", "--json"]).assert_exit(0).json();
        assert_eq!(report["exit"]["signal"], signal);
    }
}

#[test]
fn a_signal_from_the_program_to_its_parent_does_not_come_back() {
    let script = "kill -USR1 $PPID; sleep 0.2; echo alive";
    assert_eq!(Scratch::new().round_trip(&["sh", "-c", script], 0), "alive\n");
}
