//! The traces for DynamoRIO, Sniper and the DRAM simulators, of programs with known answers.

use std::collections::BTreeMap;
use std::fs;

use crate::support::Scratch;
use crate::trace::record_assembly;

/// It starts at 0x401000, and the exit after it is three instructions.
const KNOWN: &str = "mov esi, 0x500000; mov edi, 0x500100; mov ecx, 2; rep movsw; rep movsb
    mov esp, 0x500800; add [rsi], eax; push [rdi]; pop [rsi]; mov cl, 2; again: dec cl; jnz again
    lea rax, [leaf]; call rax; jmp over; leaf: ret; over:";

fn trace(scratch: &Scratch, options: &str) -> Vec<u8> {
    scratch.shell(&format!("$PINBALL trace run {options} -o -")).assert_exit(0).0.stdout
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The type, size and address of each entry.
fn entries(bytes: &[u8]) -> Vec<[u64; 3]> {
    assert!(bytes.len().is_multiple_of(12));
    bytes.chunks(12).map(|it| [&it[..2], &it[2..4], &it[4..]].map(number)).collect()
}

#[test]
fn drmemtrace_has_each_instruction_with_its_kind_encoding_and_accesses() {
    let all = entries(&trace(&record_assembly(KNOWN), "--format drmemtrace"));
    let words = all.iter().filter_map(|&[kind, size, address]| {
        Some(match (kind, size) {
            (0 | 1, _) => format!("{}{size}@{:x}", ["r", "w"][kind as usize], address & 0xfff),
            (28, 29) => format!("to:{:x}", address & 0xfff),
            (28, 25) => format!("call:{address}"),
            (28 | 47, _) => return None,
            _ => kind.to_string(),
        })
    });
    let expected = "25 22 24 10 10 10 10 r2@0 w2@100 29 r2@2 w2@102 10 10 10 r4@4 w4@4 10 r8@104 w8@7f8 \
        10 r8@7f8 w8@4 10 10 48 10 49 10 to:31 15 w8@7f8 to:2f 16 r8@7f8 11 10 10 10 call:60 23 26";
    assert_eq!(Vec::from_iter(words).join(" "), expected);
    let first = all.iter().position(|entry| entry[0] == 10).unwrap();
    assert_eq!(all[first - 1..=first], [[47, 5, 0x5000_00be], [10, 5, 0x40_1000]]);
}

/// The barrier keeps both threads in every slice, however busy the machine is.
const TWO_THREADS: &str = r#"
#include <pthread.h>
#include <signal.h>
static volatile long sum;
static pthread_barrier_t both;
static void handle(int number) { sum++; }
static void *work(void *rounds) {
    for (long at = 0; at < (long)rounds; at++) {
        if (sum += at, at % 20000 == 0) raise(SIGUSR1);
        if (at % 5000 == 0) pthread_barrier_wait(&both);
    }
    return 0;
}
int main(void) {
    pthread_t other;
    signal(SIGUSR1, handle);
    pthread_barrier_init(&both, 0, 2);
    pthread_create(&other, 0, work, (void *)400000);
    work((void *)400000);
    return pthread_join(other, 0);
}"#;

fn two_threads() -> Scratch {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("two", "-O1 -w -pthread", TWO_THREADS)]).assert_exit(0);
    scratch
}

#[test]
fn drmemtrace_gives_each_thread_a_file_in_which_no_jump_is_unexplained() {
    let scratch = two_threads();
    let threads = scratch.pinball(&["profile", "run", "--view", "threads", "--json"]).json();
    scratch
        .shell("$PINBALL trace run --format drmemtrace --start 1 --length 5 -o traces")
        .assert_exit(0);
    scratch.shell("$PINBALL trace run --format drmemtrace -o traces").assert_exit(0);
    assert_eq!(fs::read_dir(scratch.path("traces")).unwrap().count(), 2);
    for thread in 0..2 {
        let file = format!("traces/drmemtrace.{}.trace.gz", thread + 1);
        let (mut instructions, mut expected, mut handlers) = (0, None, [0, 0]);
        let (mut encodings, mut pending) = (BTreeMap::new(), 0);
        for [kind, size, address] in entries(&scratch.run("zcat", &[&file]).assert_exit(0).0.stdout)
        {
            match (kind, size) {
                (47, _) => pending += size,
                (28, 0 | 1) => {
                    (handlers[size as usize], expected) = (handlers[size as usize] + 1, None)
                }
                (10..=16 | 48 | 49, _) => {
                    encodings
                        .extend((pending != 0).then(|| (address, std::mem::take(&mut pending))));
                    assert!(encodings[&address] == size && expected.is_none_or(|it| it == address));
                    (instructions, expected) =
                        (instructions + 1, [10, 49].contains(&kind).then_some(address + size));
                }
                _ => {}
            }
        }
        assert_eq!(threads["threads"][thread]["instructions"], instructions);
        assert_eq!(handlers, [20, 20]);
    }
}

/// Each instruction's address, its flags as the long form has them, and its operands' addresses.
fn sift(bytes: &[u8]) -> Vec<(u64, u8, Vec<u64>)> {
    assert_eq!(bytes[..16], *b"SIFT\0\0\0\0\x04\0\0\0\0\0\0\0");
    let (mut rest, mut next, mut found, mut code) = (&bytes[16..], 0, Vec::new(), BTreeMap::new());
    let mut take = |length: usize| rest.split_off(..length).unwrap();
    loop {
        let (address, length, flags) = match take(1)[0] {
            0 if take(1)[0] == 0xff => return found,
            0 => {
                let length = number(take(4)) as usize - 8;
                assert!(code.insert(number(take(8)), take(length).len() as u8).is_none());
                continue;
            }
            long if long & 15 == 0 => {
                let flags = take(1)[0];
                (number(take(8)), long >> 4, flags)
            }
            short => (next, short & 15, short >> 4 | 0x20),
        };
        assert_eq!(code[&address], length);
        next = address + u64::from(length);
        found.push((address, flags & !3, (0..flags & 3).map(|_| number(take(8))).collect()));
    }
}

#[test]
fn sift_has_an_address_for_each_operand_in_snipers_order() {
    let all = sift(&trace(&record_assembly(KNOWN), "--format sift"));
    let word = |(_, flags, addresses): &(u64, u8, Vec<u64>)| {
        let addresses = String::from_iter(addresses.iter().map(|it| format!(":{:x}", it & 0xfff)));
        format!("{flags:x}{addresses}")
    };
    let expected = "20 20 20 30:100:0 30:102:2 10:0:0 20 20:4 20:104:7f8 20:4:7f8 20 20 2c 20 24 \
        20 20:7f8 20:7f8 20 20 20 20";
    assert_eq!(Vec::from_iter(all.iter().map(word)).join(" "), expected);
    assert_eq!(all[0].0, 0x40_1000);
}

#[test]
fn sift_gives_code_that_replaces_other_code_another_address() {
    let scratch = record_assembly(
        "mov eax, 10; mov edi, 0x500000; mov esi, 4096; mov edx, 7; syscall
        mov dword ptr [rdi], 0xc390; call rdi; mov dword ptr [rdi], 0xc3c031; call rdi",
    );
    let generated = sift(&trace(&scratch, "--format sift"))
        .into_iter()
        .map(|it| it.0)
        .filter(|&it| it >= 0x50_0000);
    assert_eq!(Vec::from_iter(generated), [0x50_0000, 0x50_0001, 0x1_0050_0000, 0x50_0002]);
}

#[test]
fn dram_has_the_misses_and_write_backs_of_a_cache_of_the_given_size() {
    // Two passes write 64 lines, and the code takes one.
    let scratch = record_assembly(
        "mov edx, 2; pass: mov edi, 0x500000; line: mov [rdi], al; add edi, 64; cmp edi, 0x501000
        jne line; dec edx; jnz pass",
    );
    let lines = |options: &str| {
        let text = String::from_utf8(trace(&scratch, &format!("--format dram {options}"))).unwrap();
        Vec::from_iter(text.lines().map(str::to_owned))
    };
    let count = |lines: &[String], kind| lines.iter().filter(|line| line.starts_with(kind)).count();
    let (roomy, small) = (lines(""), lines("--cache-size 1K"));
    assert_eq!(
        (&roomy[..2], roomy.len()),
        (&["LD 0x401000", "LD 0x500000"].map(String::from)[..], 65)
    );
    assert_eq!([count(&small, "LD"), count(&small, "ST")], [1 + 128, 128 - 15]);
    assert_eq!(lines("--syntax dramsim3")[2], "0x500040 READ 6");
    assert_eq!(
        lines("--syntax ramulator-cpu --cache-size 1K")[16],
        format!("3 {} {}", 0x50_03c0, 0x50_0000)
    );
}

#[test]
fn pinpoints_writes_each_format_and_gives_each_thread_a_warm_up() {
    let scratch = two_threads();
    let table = |format: &str| {
        let options = format!("--from run -o out --slice-size 500k --max-k 2 --trace {format}");
        scratch.shell(&format!("$PINBALL pinpoints {options}")).assert_exit(0);
        let text = fs::read_to_string(scratch.path("out/traces.csv")).unwrap();
        let rows = Vec::from_iter(
            text.lines().skip(1).map(|row| Vec::from_iter(row.split(',').map(str::to_owned))),
        );
        assert_eq!(fs::read_dir(scratch.path("out/traces")).unwrap().count(), rows.len());
        assert!(
            rows.iter()
                .all(|row| row[0].ends_with(format) && scratch.path("out").join(&row[0]).exists())
        );
        assert!(
            (rows.iter().map(|row| row[1].parse::<f64>().unwrap()).sum::<f64>() - 1.0).abs() < 1e-9
        );
        rows
    };
    assert!(table("dram").iter().chain(&table("drmemtrace")).all(|row| row[4] == "all"));
    let rows = table("sift");
    let heaviest =
        rows.iter().max_by_key(|row| (row[1].parse::<f64>().unwrap() * 1e6) as u64).unwrap();
    let region = heaviest[0].split('.').next().unwrap();
    let threads =
        Vec::from_iter(rows.iter().filter(|row| row[0].split('.').next() == Some(region)));
    assert!(threads.len() == 2 && threads[0][4] != threads[1][4], "{rows:?}");
    assert!(threads.iter().all(|row| row[2].parse::<u64>().unwrap() >= 50_000), "{rows:?}");

    // Thread 1 of each region has the CPI 3, and thread 0 the CPI 1.
    let cpi = |row: &Vec<String>| 1.0 + 2.0 * row[4].parse::<f64>().unwrap();
    let results = String::from_iter(rows.iter().map(|row| format!("{},{}\n", row[0], cpi(row))));
    fs::write(scratch.path("results.csv"), format!("file,cpi\n{results}")).unwrap();
    let combined =
        scratch.pinball(&["combine", "out", "results.csv", "--json"]).assert_exit(0).json();
    let expected: f64 = rows.iter().map(|row| cpi(row) * row[1].parse::<f64>().unwrap()).sum();
    assert!((combined["cpi"].as_f64().unwrap() - expected).abs() < 1e-9);
}
