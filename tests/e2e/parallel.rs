//! Regions of parallel programs, and ranges between two points.

use std::fs;

use serde_json::Value;

use crate::support::Scratch;
use crate::trace::record_assembly;

/// The main thread does 4,000,000 rounds of 3 instructions, and then the other does as many in the
/// same code. Meanwhile each spins, one with `pause` and one without.
const TAKING_TURNS: &str = r#"
#include <pthread.h>
static volatile int turn;
__attribute__((noinline)) void work(void) {
    long rounds = 4000000, sum = 0;
    __asm__ volatile(".globl entry\nentry: add %0, %1; dec %0; jnz entry" : "+r"(rounds), "+r"(sum));
}
static void *second(void *unused) {
    turn = 1;
    while (turn != 2) __builtin_ia32_pause();
    work();
    turn = 3;
    return 0;
}
int main(void) {
    pthread_t other;
    pthread_create(&other, 0, second, 0);
    while (turn != 1) {}
    work();
    turn = 2;
    while (turn != 3) {}
    return pthread_join(other, 0);
}"#;

#[test]
fn looppoint_slices_count_work_end_at_loop_entries_and_tell_threads_apart() {
    let scratch = Scratch::new();
    scratch.compile("turns", "-O1 -pthread -no-pie -fno-ipa-cp", TAKING_TURNS);
    let command =
        "$PINBALL pinpoints -o out --method looppoint --slice-size 1M --warmup 0 --json -- ./turns";
    let summary = scratch.shell(command).assert_exit(0).json();
    let vectors = fs::read_to_string(scratch.path("out/pinpoints.bb")).unwrap();
    let slices = Vec::from_iter(vectors.lines().filter(|line| line.starts_with('T')).map(|line| {
        let pair = |it: &str| Vec::from_iter(it.split(':').filter_map(|it| it.parse::<u64>().ok()));
        Vec::from_iter(line.split_whitespace().map(pair).map(|it| (it[1], it[0])))
    }));
    let work: u64 = slices.iter().flatten().map(|(work, _)| work).sum();
    assert!((24_000_000..24_400_000).contains(&work), "{work}");
    assert!(summary["instructions"].as_u64().unwrap() > work + 100_000, "nothing spun");
    let hottest = |slice: usize| slices[slice].iter().max().unwrap().1;
    assert!(hottest(3) == hottest(8) && hottest(3) != hottest(18));

    let multiplier = |region: &Value| region["multiplier"].as_f64().unwrap();
    let total: f64 = summary["regions"].as_array().unwrap().iter().map(multiplier).sum();
    assert!((total - work as f64 / 1e6).abs() < 0.01, "{total}");
    let symbols = scratch.shell("nm turns | grep ' entry$'").stdout();
    let entry = format!(",0x{},", symbols[..16].trim_start_matches('0'));
    let by_address = fs::read_to_string(scratch.path("out/pinpoints.pc.csv")).unwrap();
    let rows = Vec::from_iter(by_address.lines().filter(|line| line.ends_with("simulation")));
    assert!(rows.len() >= 2 && rows.iter().all(|row| row.contains(&entry)), "{by_address}");
}

#[test]
fn all_processes_gives_each_busy_process_its_own_regions() {
    let scratch = record_assembly("mov ecx, 2000000; again: dec ecx; jnz again");
    let command = "$PINBALL pinpoints -o out --all-processes --slice-size 400k --warmup 0 --json -- \
        sh -c './code & ./code; wait'";
    let lines = scratch.shell(command).assert_exit(0).stdout();
    let members =
        Vec::from_iter(lines.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    assert_eq!(Vec::from_iter(members.iter().map(|it| &it["path"])), ["process-1", "process-2"]);
    for (member, process) in members.iter().zip(1..) {
        assert_eq!(member["process"], process);
        let region = member["regions"][0]["path"].as_str().unwrap();
        scratch.shell(&format!("$PINBALL replay out/process-{process}/{region}")).assert_exit(0);
    }
    assert!(scratch.shell(command).assert_exit(0).stderr().contains("done before"));
}

/// One instruction, three rounds of 8, and Sniper's marks at the counts 26 and 29.
const MARKED: &str = "mov ecx, 3; again: mov ebx, 0x111; .byte 0x64, 0x67, 0x90; nop; nop
    mov ebx, 0x222; .byte 0x64, 0x67, 0x90; dec ecx; jnz again
    mov eax, 1; xchg bx, bx; nop; inc eax; xchg bx, bx";

#[test]
fn a_range_ends_at_a_point_and_marks_are_points() {
    let scratch = record_assembly(MARKED);
    let cases = [
        ("slice run --start @ssc:0x111:2 --end @SSC:546", 11, 4),
        ("slice run --start @ssc:0x111 --end @ssc:0x111:2", 3, 16),
        ("slice run --start @roi-start --end @roi-end", 27, 3),
        ("slice run --start again --end again", 1, 8),
        ("slice run --start 5 --end 12", 5, 7),
        ("record --start @roi-start --end @roi-end -o part -- ./code #", 27, 3),
        ("record --start again:2 --end @ssc:0x222 -o part -- ./code #", 9, 6),
    ];
    for (command, start, length) in cases {
        scratch.shell(&format!("rm -rf part; $PINBALL {command} -o part")).assert_exit(0);
        let region = &scratch.pinball(&["info", "part", "--json"]).json()["region"];
        assert!(region["start"] == start && region["length"] == length, "{command}: {region}");
    }
    let traced = scratch
        .shell("$PINBALL trace run --format instructions --end @roi-start -o - | grep -vc '^#'");
    assert_eq!(traced.stdout(), "27\n");
    scratch
        .shell("$PINBALL slice run --start 9 --end 9 -o x")
        .assert_exit(2)
        .assert_says("not after");
    scratch
        .shell("$PINBALL slice run --start @ssc:0x111:4 --length 1 -o x")
        .assert_exit(2)
        .assert_says("from 1 to 3");
}
