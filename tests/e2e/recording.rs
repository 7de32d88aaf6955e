//! Real programs, bad input, and what a pinball costs.

use crate::support::Scratch;

fn bytes_of_run(scratch: &Scratch) -> u64 {
    scratch.pinball(&["info", "run", "--json"]).json()["bytes"].as_u64().unwrap()
}

#[test]
fn a_script_in_a_pipeline_replays_without_its_input() {
    let scratch = Scratch::new();
    let script = r"printf '#!/usr/bin/python3\nimport sys,random\nprint(sys.stdin.read().upper(), random.random())\n' > up
        chmod +x up; echo hello | $PINBALL record -o run -- ./up | cat > recorded; rm up
        $PINBALL replay run | cmp - recorded && head -1 recorded";
    assert_eq!(scratch.shell(script).assert_exit(0).stdout(), "HELLO\n");
}

#[test]
fn each_compression_replays() {
    let scratch = Scratch::new();
    for method in ["zstd", "bzip2", "none"] {
        let recorded = scratch
            .pinball(&["record", "--compress", method, "-o", method, "--", "date", "+%N"])
            .assert_exit(0);
        assert_eq!(scratch.pinball(&["replay", method]).assert_exit(0).stdout(), recorded.stdout());
    }
}

#[test]
fn a_program_that_exits_1_leaves_a_complete_pinball() {
    let scratch = Scratch::new();
    scratch.round_trip(&["false"], 1);
    let report = scratch.pinball(&["verify", "run", "--json", "--replay"]).assert_exit(0).json();
    assert_eq!((&report["complete"], &report["exit"]["code"]), (&true.into(), &1.into()));
    scratch.pinball(&["verify", "run", "--expect-exit", "0"]).assert_exit(3);
}

#[test]
fn output_is_made_again_not_stored() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        int main(void) {
            for (uint64_t i = 0, dice = 1; i < 25000000; i++) fwrite_unlocked(&(uint64_t){dice = mix(dice, i)}, 8, 1, stdout);
        }"#;
    let guest = scratch.compile("noise", "-O2", source);
    let sums = scratch
        .shell(&format!("$PINBALL record -o run -- {guest} | cksum; $PINBALL replay run | cksum"))
        .stdout();
    let sums: Vec<_> = sums.lines().collect();
    assert!(sums[0].ends_with(" 200000000") && sums[0] == sums[1], "{sums:?}");
    assert!(bytes_of_run(&scratch) < 3_000_000);
}

#[test]
fn of_a_large_file_only_what_is_touched_is_stored() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        int main(void) {
            const long size = 10L << 30, step = size / 256;
            int fd = create_file("large", size);
            if (fork() == 0) {
                uint8_t noise[4 * PAGE];
                for (long at = 0; at < size; at += step) {
                    for (long i = 0, dice = at; i < 4 * PAGE; i++) noise[i] = (dice = mix(dice, i)) >> 32;
                    CHECK(pwrite(fd, noise, sizeof noise, at) == sizeof noise);
                }
                _exit(0);
            }
            wait(NULL);
            uint8_t *file = map(size, PROT_READ, MAP_PRIVATE, fd);
            uint64_t hash = 0;
            for (long at = 0; at < size; at += step) hash = mix(hash, hash_bytes(file + at, PAGE));
            SAY("%lx", hash);
        }"#;
    scratch.round_trip(&[&scratch.compile("touch", "-O2 -static", source)], 0);
    assert!((1 << 20..2 << 20).contains(&bytes_of_run(&scratch)), "{}", bytes_of_run(&scratch));
}

#[test]
fn of_a_large_program_the_tables_are_stored_but_not_the_linkers_relocations() {
    let scratch = Scratch::new();
    let source = "int main(void) {} void *unused[400000] = {[0 ... 399999] = main};";
    let guest = scratch.compile("large", "-static -Wl,--emit-relocs", source);
    // A program is stored whole until it is ten seconds old.
    let script = "head -c 3M /dev/urandom > names
        objcopy --add-section .gnu_debugdata=names large && sleep 10.1";
    scratch.shell(script).assert_exit(0);
    scratch.pinball(&["record", "--compress", "none", "-o", "run", "--", &guest]).assert_exit(0);
    assert!((3 << 20..6 << 20).contains(&bytes_of_run(&scratch)), "{}", bytes_of_run(&scratch));
}

#[test]
fn what_cannot_be_recorded_gets_one_line_and_no_pinball() {
    let scratch = Scratch::new();
    scratch.compile("narrow", "-m32 -nostdlib -static", "void _start(void) {}");
    let setup = r"echo text > plain; cp plain junk; cp /bin/true foreign; printf '#!/bin/sh\r\n' > crlf
        printf '\267' | dd of=foreign bs=1 seek=18 conv=notrunc; chmod +x junk crlf";
    scratch.shell(setup).assert_exit(0);
    for (program, status, words) in [
        ("no-such-program", 127, "PATH"),
        ("./plain", 126, "chmod +x"),
        ("./junk", 126, "#!"),
        ("./crlf", 126, "line ends"),
        ("./narrow", 126, "32-bit"),
        ("./foreign", 126, "architecture"),
    ] {
        assert_eq!(
            scratch
                .record(&[program])
                .assert_exit(status)
                .assert_says(words)
                .stderr()
                .lines()
                .count(),
            1
        );
        assert!(!scratch.path("run").exists(), "{program}");
    }
    // Not even with --force is an earlier pinball lost to a program that never starts.
    scratch.record(&["true"]).assert_exit(0);
    scratch.record(&["./narrow"]).assert_exit(126);
    scratch.pinball(&["verify", "run"]).assert_exit(0);
}

#[test]
fn nothing_is_overwritten() {
    let scratch = Scratch::new();
    scratch.shell("mkdir run; echo precious > run/thesis").assert_exit(0);
    scratch.record(&["touch", "ran"]).assert_exit(125);
    scratch.pinball(&["record", "-o", "run/thesis/x", "--", "touch", "ran"]).assert_exit(125);
    assert!(scratch.path("run/thesis").exists() && !scratch.path("ran").exists());
    scratch.pinball(&["replay", "run"]).assert_exit(2).assert_says("not a pinball");
}

#[test]
fn a_program_that_would_gain_rights_is_refused_first_and_runs_natively_later() {
    if !nix::unistd::geteuid().is_root() {
        return eprintln!("skipped: it needs root");
    }
    let scratch = Scratch::new();
    scratch
        .shell("cp /usr/bin/id setuid; cp $PINBALL .; chmod u+s setuid; chmod 777 .")
        .assert_exit(0);
    let record = "setpriv --reuid 65534 --regid 65534 --clear-groups ./pinball record -o run --";
    scratch.shell(&format!("{record} ./setuid")).assert_exit(126).assert_says("set-uid");
    let recorded = scratch.shell(&format!("{record} sh -c './setuid -u; echo after'"));
    assert_eq!(recorded.assert_exit(0).assert_says("output is missing").stdout(), "0\nafter\n");
    let verified = scratch.pinball(&["verify", "run"]).assert_exit(0).stdout();
    assert!(verified.contains("./setuid ran natively") && verified.contains("output is missing"));
    let replayed = scratch.pinball(&["replay", "run"]).assert_exit(0);
    assert_eq!(replayed.assert_says("output is missing").stdout(), "after\n");
}

#[test]
fn one_process_replays_alone() {
    let scratch = Scratch::new();
    scratch.round_trip(
        &["bash", "-c", "echo parent; (echo forked); sh -c '/bin/echo vforked; :'; :"],
        0,
    );
    for (process, output) in [("0", "parent\n"), ("1", "forked\n"), ("3", "vforked\n")] {
        assert_eq!(
            scratch.pinball(&["replay", "run", "--process", process]).assert_exit(0).stdout(),
            output
        );
    }
}

#[test]
fn a_database_shared_with_an_unrecorded_process_replays() {
    let script = r#"sqlite3 db 'pragma journal_mode=wal; create table t(x)' > /dev/null
        work() { for i in $(seq 200); do echo "insert into t values($i); select count(*) from t;"; done; }
        work | sqlite3 -cmd '.timeout 60000' db > /dev/null &
        work | $PINBALL record -o run -- sqlite3 -cmd '.timeout 60000' db > recorded; wait
        $PINBALL replay run | cmp - recorded && sqlite3 db 'select count(*) from t'"#;
    assert_eq!(Scratch::new().shell(script).assert_exit(0).stdout(), "400\n");
}

#[test]
fn what_a_process_writes_to_a_file_that_it_has_mapped_is_not_logged_again() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        static uint64_t buffer[1024], seed = 1;
        NOINLINE void round_of(int fd, int appends, const uint64_t *file, int number) {
            for (int at = 0; at < 1024; at++) buffer[at] = seed = seed * 6364136223846793005 + 1;
            struct iovec halves[] = {{buffer + 512, PAGE}, {buffer, PAGE}};
            if (number % 3 == 0) CHECK(pwrite(fd, buffer, 2 * PAGE, 8) > 0);
            if (number % 3 == 1) CHECK(lseek(fd, 16, SEEK_SET) == 16 && writev(fd, halves, 2) > 0);
            if (number % 3 == 2) CHECK(pwrite(appends, buffer, PAGE, 0) > 0);
            uint64_t sum = 0;
            for (int at = 0; at < 3 * 512; at++) sum = sum * 31 + file[at];
            SAY("%lx", sum);
        }
        int main(void) {
            int fd = open("data", O_RDWR | O_CREAT | O_TRUNC, 0600), appends = open("data", O_WRONLY | O_APPEND);
            CHECK(ftruncate(fd, 3 * PAGE) == 0);
            const uint64_t *file = (void *)map(3 * PAGE, PROT_READ, MAP_SHARED, fd);
            for (int number = 0; number < 300; number++) round_of(fd, appends, file, number);
        }"#;
    let guest = scratch.compile("store", "-O1", source);
    let output = scratch.round_trip(&[&guest], 0);
    assert_eq!(output, scratch.run(&guest, &[]).stdout());
    let logged = std::fs::metadata(scratch.path("run/0.events")).unwrap().len();
    assert!(logged < 100_000, "{logged} bytes for 1.6 MB that cannot be compressed");

    let region = "$PINBALL slice run --start round_of:100 --end round_of:10 -o part &&
        $PINBALL export part --format elf -o out && ./out && $PINBALL replay part";
    let expected = String::from_iter(output.split_inclusive('\n').skip(99).take(10));
    assert_eq!(scratch.shell(region).assert_exit(0).stdout(), expected);
}

#[test]
fn system_v_memory_is_shared_with_a_child() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        #include <sys/shm.h>
        int main(void) {
            int id = shmget(IPC_PRIVATE, 5000, 0600);
            volatile uint64_t *words = shmat(id, NULL, 0), looks = 0;
            CHECK(shmctl(id, IPC_RMID, NULL) == 0);
            if (checked_fork() == 0) return words[600] = random64() | 1, 0;
            while (!words[600]) looks++;
            SAY("%lx after %lu", words[600], looks);
            CHECK(shmdt((void *)words) == 0);
        }"#;
    scratch.round_trip(&[&scratch.compile("segment", "-O2", source)], 0);
}

#[test]
fn a_region_begins_before_or_after_anonymous_memory_is_shared() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        NOINLINE void report(uint64_t *word) { SAY("%lu", *word); }
        int main(void) {
            uint64_t *word = (void *)map(PAGE, RW, MAP_SHARED, -1);
            for (*word = 40; *word < 44; ++*word) {
                report(word);
                if (checked_fork() == 0) _exit(++*word);
                CHECK(wait(NULL) > 0);
            }
        }"#;
    let guest = scratch.compile("count", "-O1", source);
    for (start, output) in [("report:1", "40\n42\n"), ("report:2", "42\n")] {
        scratch
            .pinball(&["record", "--force", "-o", "run", "--start", start, "--", &guest])
            .assert_exit(0);
        assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), output);
    }
}

#[test]
fn a_file_is_not_cloned_into_stdout() {
    let scratch = Scratch::new();
    let source = r#"#include "guest.h"
        #include <linux/fs.h>
        #include <sys/ioctl.h>
        int main(void) {
            int fd = create_file("original", PAGE);
            CHECK(ioctl(1, FICLONE, fd) == -1);
            CHECK(ioctl(1, FICLONERANGE, &(struct file_clone_range){.src_fd = fd}) == -1);
            SAY("%d", errno);
        }"#;
    let guest = scratch.compile("clone", "", source);
    let is_denied = || scratch.pinball(&["info", "run"]).stdout().contains("FICLONE into stdout");
    assert_eq!(scratch.round_trip(&[&guest], 0), scratch.run(&guest, &[]).stdout());
    assert!(!is_denied(), "a pipe is the kernel's to refuse");
    let script =
        "$PINBALL record --force -o run -- ./clone > out && $PINBALL replay run | cmp - out";
    scratch.shell(script).assert_exit(0);
    assert!(is_denied());
}

#[test]
fn a_jit_runtime_replays() {
    let program =
        "let s = 0; for (let i = 0; i < 3e7; i++) s += i % 7; console.log(s, Math.random())";
    assert!(Scratch::new().round_trip(&["node", "-e", program], 0).starts_with("89999995 "));
}

#[test]
fn rare_races_are_caught_and_replay() {
    for (race, status) in [
        ("order_violation.c", 139),
        ("lost_update.c", 1),
        ("unload_while_called.c", 139),
        ("append_without_lock.f90", 1),
        ("lock_free_stack.c", 1),
    ] {
        let scratch = Scratch::new();
        let guest = scratch.guest(&format!("races/{race}"));
        scratch
            .pinball(&[
                "record",
                "-o",
                "run",
                "--chaos",
                "1",
                "--until-failure",
                "50",
                "--",
                &guest,
            ])
            .assert_exit(status)
            .assert_says("--chaos");
        let first = scratch.pinball(&["replay", "run", "--json"]).assert_exit(0).stdout();
        (1..5).for_each(|_| {
            assert_eq!(scratch.pinball(&["replay", "run", "--json"]).stdout(), first)
        });
    }
}

#[test]
fn a_terminal_stops_continues_and_interrupts_the_program() {
    let scratch = Scratch::new();
    let session = r#"
import os, pty
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("bash", ["bash", "--norc", "-i"])
def exchange(typed, awaited):
    os.write(terminal, typed)
    seen = b""
    while awaited not in seen:
        seen += os.read(terminal, 1)
exchange(b"$PINBALL record -o run -- tr a-z A-Z\none\n", b"ONE")
exchange(b"\x1a", b"Stopped")
exchange(b"fg\ntwo\n", b"TWO")
exchange(b"\x03", b"recorded")
exchange(b"echo status $?\n", b"status 130")
"#;
    scratch.run("python3", &["-c", session]).assert_exit(0);
    assert_eq!(scratch.pinball(&["replay", "run"]).assert_exit(0).stdout(), "ONE\nTWO\n");
}
