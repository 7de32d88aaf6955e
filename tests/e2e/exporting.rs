//! `pinball export`. An exported program checks its registers at every stop, so status 0 means that
//! it computed what the recording did.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::Scratch;
use crate::trace::record_assembly;

/// Exports and runs a pinball. Returns the instructions that run, are skipped and are added.
#[track_caller]
fn export_and_run(scratch: &Scratch, pinball: &str) -> [u64; 3] {
    let exported = scratch.pinball(&["export", pinball, "--format", "elf", "-o", "out"]);
    let said = exported.assert_exit(0).stderr().replace(',', "");
    assert_eq!(scratch.shell("./out").assert_exit(0).stdout(), "");
    let line = said.lines().find(|line| line.contains("it runs")).unwrap();
    let mut numbers = line.split(' ').filter_map(|word| word.parse().ok());
    [(); 3].map(|()| numbers.next().unwrap())
}

fn instructions(scratch: &Scratch, pinball: &str) -> u64 {
    scratch.pinball(&["info", pinball, "--json"]).json()["instructions"].as_u64().unwrap()
}

/// Rounds of a short inner loop, of 3,003 instructions each.
const NESTED: &str = "mov ebp, 2000; outer: mov ecx, 1000
    inner: add rdx, [rip + indexes]; dec ecx; jnz inner; dec ebp; jnz outer";

#[test]
fn a_region_runs_its_own_instructions_and_stops_inside_a_hot_loop() {
    let scratch = record_assembly(NESTED);
    scratch
        .shell("$PINBALL slice run --start 1000001 --warmup 500k --length 3M -o part")
        .assert_exit(0);
    let [run, skipped, added] = export_and_run(&scratch, "part");
    assert!(
        run + skipped == 3_500_000 && skipped <= 8 && added < 20_000,
        "{run} {skipped} {added}"
    );
    assert_eq!(fs::metadata(scratch.path("out")).unwrap().permissions().mode() & 0o777, 0o700);

    // The marks are where the warm-up and the region end.
    scratch.shell("$PINBALL record -o again -- ./out").assert_exit(0);
    let listed = scratch.shell(
        "$PINBALL trace again --format instructions --range 0x200000001000-0x200000002000 -o - |
        grep 'mov ebx, *0x[12][12][12]\\b'",
    );
    let listed = listed.assert_exit(0).stdout();
    let counts = Vec::from_iter(
        listed.lines().map(|it| it.split_whitespace().next().unwrap().parse::<u64>().unwrap()),
    );
    assert!((500_000..510_000).contains(&counts[0]), "{listed}");
    assert!((3_000_000..3_015_000).contains(&(counts[1] - counts[0])), "{listed}");
}

#[test]
fn an_executable_that_computes_something_else_says_so() {
    let scratch = record_assembly(NESTED);
    export_and_run(&scratch, "run");
    let mut bytes = fs::read(scratch.path("out")).unwrap();
    let indexes = [9, -1, 30].map(i32::to_le_bytes).concat();
    let position = bytes.windows(indexes.len()).position(|it| it == indexes).unwrap();
    bytes[position] += 1;
    fs::write(scratch.path("out"), bytes).unwrap();
    scratch.shell("./out").assert_exit(1).assert_says("the registers differ");
}

#[test]
fn system_calls_get_their_recorded_results_and_are_not_made() {
    let scratch = Scratch::new();
    scratch
        .shell("seq 20000 > in; $PINBALL record -o run -- sort -rn in -o sorted; rm in sorted")
        .assert_exit(0);
    let [run, skipped, _] = export_and_run(&scratch, "run");
    assert!(run + skipped == instructions(&scratch, "run") && skipped < run / 1000);
    assert!(!scratch.path("sorted").exists());
}

const THREADS_AND_SIGNALS: &str = r#"
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
static volatile long shared, ticks;
static __thread double own = 1;
static void tick(int number) { ticks++; }
static void *work(void *unused) {
    for (long round = 0; round < 1000000 || ticks < 3; round++) shared += own = own * 1.0000001 + ticks;
    return 0;
}
int main(void) {
    pthread_t other;
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 1000}}, 0);
    pthread_create(&other, 0, work, 0);
    work(0);
    return pthread_join(other, 0);
}"#;

#[test]
fn threads_and_signals_keep_their_recorded_order() {
    let scratch = Scratch::new();
    let program = scratch.compile("threads", "-O1 -pthread", THREADS_AND_SIGNALS);
    scratch.record(&[&program]).assert_exit(0);
    let [run, skipped, _] = export_and_run(&scratch, "run");
    assert!(run + skipped == instructions(&scratch, "run") && skipped < run / 1000);
}

#[test]
fn memory_that_changes_between_segments_is_brought_up_to_date() {
    for guest in
        ["single/madvise_changes_memory.c", "single/segment_bases.c", "counted/rep_strings.s"]
    {
        let scratch = Scratch::new();
        scratch.record(&[&scratch.guest(guest)]).assert_exit(0);
        assert!(export_and_run(&scratch, "run")[0] > 0, "{guest}");
    }
}
