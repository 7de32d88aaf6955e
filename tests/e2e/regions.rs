//! Points, `slice`, `record --start` and `bbv`.

use std::fs;

use serde_json::Value;

use crate::support::Scratch;

/// Two threads and a timer's signals, with vector state that lives across both.
const BUSY: &str = r#"
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
static volatile long ticks;
static char big[8 << 20];
static void tick(int number) { ticks++; }
__attribute__((noipa)) double step(long turn, double sum) { return sum * 0.999 + turn + ticks; }
static void *work(void *result) {
    double sum = 0;
    for (long turn = 1; turn <= 400000; turn++) {
        sum = step(turn, sum);
        if (turn % 50000 == 0) { raise(SIGALRM); sched_yield(); }
    }
    *(long *)result = sum;
    return 0;
}
int main(int count, char **words) {
    long results[2];
    pthread_t other;
    for (unsigned long at = 0, seed = 1; at < sizeof big; at += 64) big[at] = (seed = seed * 6364136223846793005 + 1) >> 56;
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, 0);
    pthread_create(&other, 0, work, results);
    work(results + 1);
    pthread_join(other, 0);
    printf("%ld %ld %zu %d\n", results[0], results[1], strlen(words[0]), big[count << 12]);
    return 3;
}"#;

fn busy() -> (Scratch, u64) {
    let scratch = Scratch::new();
    let program = scratch.compile("busy", "-O1 -w -pthread", BUSY);
    scratch.record(&[&program]).assert_exit(3);
    let total = info(&scratch, "run")["instructions"].as_u64().unwrap();
    (scratch, total)
}

fn pinball(scratch: &Scratch, line: &str) -> crate::support::Ran {
    scratch.pinball(&Vec::from_iter(line.split(' ')))
}

fn info(scratch: &Scratch, dir: &str) -> Value {
    scratch.pinball(&["info", dir, "--json"]).assert_exit(0).json()
}

fn state_at(scratch: &Scratch, dir: &str, point: impl std::fmt::Display) -> Value {
    pinball(scratch, &format!("replay {dir} --json --stop-at {point}")).assert_exit(0).json()
}

#[test]
fn a_region_has_the_registers_of_the_whole_through_switches_and_signals() {
    let (scratch, total) = busy();
    let dump = scratch.pinball(&["dump", "run", "--json"]).stdout();
    let events = Vec::from_iter(dump.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    let counts_of = |kind: &str| {
        let all = events.iter().filter(|event| event["kind"] == kind);
        Vec::from_iter(all.map(|event| event["count"].as_u64().unwrap()))
    };
    let (switches, signals) = (counts_of("switch"), counts_of("signal"));
    let (switch, signal) = (switches[switches.len() / 2], signals[signals.len() / 2]);
    for start in [0, switch - 1, switch, switch + 1, signal, signal + 1] {
        pinball(&scratch, &format!("slice run --start {start} --length 2M -o part --force"))
            .assert_exit(0);
        scratch.shell("$PINBALL verify part && $PINBALL replay part").assert_exit(0);
        for count in [0, 1, 2, 1000, 2_000_000].map(|ran| total.min(start + ran)) {
            assert_eq!(
                state_at(&scratch, "part", count),
                state_at(&scratch, "run", count),
                "{start}"
            );
        }
    }
}

#[test]
fn a_region_holds_what_it_touches_and_can_be_cut_again() {
    let (scratch, total) = busy();
    pinball(&scratch, "slice run --start step:1000 --length 100k --warmup 50 -o thin")
        .assert_exit(0);
    pinball(&scratch, "slice run --start step:1000 --length 100k --fat -o fat").assert_exit(0);
    let bytes = |dir| info(&scratch, dir)["bytes"].as_u64().unwrap();
    assert!(bytes("thin") < 300_000 && bytes("fat") > 3 * bytes("thin"));
    let at_call = state_at(&scratch, "run", "step:1000");
    assert_eq!(at_call["registers"]["rdi"], "0x3e8");
    assert_eq!(info(&scratch, "thin")["region"]["start"], at_call["count"]);
    let address = format!("{}:1000", at_call["registers"]["rip"].as_str().unwrap());
    assert_eq!(state_at(&scratch, "run", address), at_call);

    pinball(&scratch, "slice fat --start step:11 --length 500 -o inner").assert_exit(0);
    assert_eq!(state_at(&scratch, "inner", "step:2"), state_at(&scratch, "run", "step:1011"));

    pinball(&scratch, "slice run --start printf --length 1G -o tail").assert_says("ends first");
    let output = |dir| scratch.pinball(&["replay", dir]).assert_exit(0).stdout();
    assert_eq!(output("tail"), output("run"));
    assert_eq!(info(&scratch, "tail")["exit"]["code"], 3);

    let refused =
        |start: &str| pinball(&scratch, &format!("slice run --start {start} --length 1 -o no"));
    refused("step:800001").assert_exit(2).assert_says("from 1 to 800000");
    refused("absent").assert_exit(2).assert_says("has a function absent");
    refused(&total.to_string()).assert_exit(2).assert_says("no region can start");
    assert!(!scratch.path("no").exists());
}

#[test]
fn regions_span_forks_and_a_child_s_exec() {
    let scratch = Scratch::new();
    scratch
        .record(&["sh", "-c", "/bin/echo one; (echo two; /bin/echo three); echo four"])
        .assert_exit(0);
    for process in info(&scratch, "run")["processes"].as_array().unwrap() {
        let (index, total) = (&process["index"], process["instructions"].as_u64().unwrap());
        for start in [0, 5, total - 1] {
            let cut =
                format!("slice run --process {index} --start {start} --length 1G -o part --force");
            pinball(&scratch, &cut).assert_exit(0);
            scratch.shell("$PINBALL verify part && $PINBALL replay part").assert_exit(0);
            let whole = format!("run --process {index}");
            assert_eq!(state_at(&scratch, "part", total), state_at(&scratch, &whole, total));
        }
    }
}

#[test]
fn a_file_s_thread_counts_its_own_instructions() {
    let (scratch, _) = busy();
    let rows = "a,1,7,1000,3000,0.25\r\nb,global,9,1000,3000,0.75\r\n";
    fs::write(scratch.path("regions.csv"), rows).unwrap();
    pinball(&scratch, "slice run --regions regions.csv --warmup 10 -o many").assert_exit(0);
    let (own, global) = (info(&scratch, "many/7"), info(&scratch, "many/9"));
    assert_eq!(
        global["region"],
        serde_json::json!({"start": 1000, "warmup": 10, "length": 2000, "weight": 0.75})
    );
    let start = own["region"]["start"].as_u64().unwrap();
    assert_eq!(state_at(&scratch, "many/7", start + 1)["thread"], 1);
}

#[test]
fn record_keeps_only_a_range() {
    let (scratch, _) = busy();
    pinball(&scratch, "record -o part --start step:5 --length 1000 -- ./busy").assert_exit(3);
    assert_eq!(info(&scratch, "part")["region"]["length"], 1000);
    assert_eq!(state_at(&scratch, "part", "step")["registers"]["rdi"], "0x5");
    pinball(&scratch, "record -o no --start absent -- ./busy")
        .assert_exit(125)
        .assert_says("no region");
    assert_eq!(scratch.shell("ls -A").stdout(), "busy\nbusy.c\npart\nrun\n");
}

#[test]
fn a_range_from_a_count_needs_no_room_for_the_rest_of_the_run() {
    let (scratch, total) = busy();
    let (start, length) = (total / 2, total / 8);
    pinball(&scratch, &format!("record -o part --start {start} --length {length} -- ./busy"))
        .assert_exit(3);
    let part = info(&scratch, "part");
    assert_eq!(
        (&part["region"]["start"], &part["region"]["length"]),
        (&start.into(), &length.into())
    );
    pinball(&scratch, "verify --replay part").assert_exit(0);
    pinball(&scratch, "record -o no --start 9G -- ./busy")
        .assert_exit(125)
        .assert_says("its log ends at count");
    let killed = "$PINBALL record -o no --start 9G -- sh -c 'kill -9 $$'";
    scratch.shell(killed).assert_exit(125).assert_says("never came to the range");

    // The limit on the size of files is far below the random bytes that it and its child read.
    let reads = "import os\nos.system('head -c 50M /dev/urandom >/dev/null')\n\
        for _ in range(50): os.urandom(1 << 20)\nsum(range(10**7))\nfor _ in range(50): os.urandom(1 << 20)";
    fs::write(scratch.path("reads.py"), reads).unwrap();
    let record = "ulimit -f 30000; exec $PINBALL record -o late --start 300M --length 1M -- /usr/bin/python3 reads.py";
    scratch.shell(record).assert_exit(0);
    pinball(&scratch, "verify --replay late").assert_exit(0);
}

#[test]
fn a_range_from_a_symbol_or_an_address_starts_at_its_nth_run_and_needs_no_room_for_the_rest() {
    let scratch = Scratch::new();
    let library = "static long chosen(long number) { return number + 1; }\n\
        static void *choose(void) { return chosen; }\n\
        long indirect(long) __attribute__((ifunc(\"choose\")));";
    scratch.compile("liblandmarks.so", "-shared -fPIC", library);
    scratch.compile("landmarks", "-O1 -w -no-pie", include_str!("programs/landmarks.c"));
    let listed = scratch.shell("nm landmarks | grep -w stores").stdout();
    let record = |start: &str| {
        let options = format!("--force -o part --start {start} --length 1000");
        scratch.shell(&format!("ulimit -f 12000; exec $PINBALL record {options} -- ./landmarks"))
    };
    let address = format!("0x{}:50", &listed[..16]);
    // The first call of `plain` comes before the `execve`.
    for (start, number) in
        [("plain:150001", 150_000), ("stores:77", 77), (&address, 50), ("indirect:25", 25)]
    {
        record(start).assert_exit(0);
        pinball(&scratch, "verify --replay part").assert_exit(0);
        let region = &info(&scratch, "part")["region"];
        assert_eq!(region["length"], 1000);
        let first = state_at(&scratch, "part", &region["start"]);
        assert_eq!(first["registers"]["rdi"], format!("{number:#x}"), "{start}");
    }
    record("stores:101").assert_exit(125).assert_says("from 1 to 100");
    record("absent").assert_exit(125).assert_says("has a function absent");
}

#[test]
fn block_vectors_have_exact_slices_that_add_up() {
    let (scratch, total) = busy();
    let sums = |options: &str| -> Vec<u64> {
        pinball(&scratch, &format!("bbv run --slice-size 100003 -o run.bb{options}"))
            .assert_exit(0);
        let count = |pair: &str| pair.rsplit(':').next().unwrap().parse::<u64>().unwrap();
        let text = fs::read_to_string(scratch.path("run.bb")).unwrap();
        let sums = Vec::from_iter(text.lines().map(|it| it.split_whitespace().map(count).sum()));
        assert!(sums[..sums.len() - 1].iter().all(|&sum| sum == 100_003), "{sums:?}");
        sums
    };
    assert_eq!(sums("").iter().sum::<u64>(), total);
    assert_eq!([sums(" --thread 0"), sums(" --thread 1")].concat().iter().sum::<u64>(), total);
    pinball(&scratch, "bbv run --thread 2 -o run.bb").assert_exit(2).assert_says("no thread 2");
}

#[test]
fn a_block_keeps_its_number_when_hot_code_is_laid_out_anew() {
    let scratch = Scratch::new();
    crate::profile::record(&scratch, "turns.s", "-nostdlib -static");
    let total = info(&scratch, "run")["instructions"].as_u64().unwrap();
    pinball(&scratch, "bbv run --slice-size 30011 -o run.bb").assert_exit(0);
    let text = fs::read_to_string(scratch.path("run.bb")).unwrap();
    assert_eq!(text.lines().count() as u64, total.div_ceil(30_011));
    let mut sums = [0u64; 100];
    for pair in text.split_whitespace() {
        let mut fields = pair.rsplit(':').map(|field| field.parse::<usize>().unwrap());
        let instructions = fields.next().unwrap() as u64;
        sums[fields.next().unwrap()] += instructions;
    }
    assert_eq!(sums.iter().sum::<u64>(), total);
    sums.sort_unstable();
    // The few instructions that are stepped at the end of each slice count as blocks of their own.
    let expected = [6 << 21, 3 << 21, 151 << 15, 9 << 19, 2 << 21, 6 << 19];
    for (sum, expected) in sums.into_iter().rev().zip(expected) {
        assert!(sum <= expected && sum > expected - 10_000, "{sum} is not {expected}");
    }
}

#[test]
fn the_good_part_of_an_incomplete_pinball_makes_a_complete_region() {
    let scratch = Scratch::new();
    let record = "$PINBALL record -o run --max-size 6M -- head -c 20M /dev/urandom >/dev/null";
    scratch.shell(record).assert_exit(125);
    let cut = pinball(&scratch, "slice run --start 1000 --length 1G -o part").assert_exit(0);
    cut.assert_says("good part only");
    scratch.shell("$PINBALL verify part && $PINBALL replay part >/dev/null").assert_exit(0);
}
