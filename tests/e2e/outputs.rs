//! What commands write: it destroys nothing, is private, and is either whole or absent.

use std::fs;

use crate::support::Scratch;

/// A scratch directory with the pinball `run`, in which a shell has run `seq`.
fn recorded() -> Scratch {
    let scratch = Scratch::new();
    scratch.record(&["sh", "-c", "seq 20000 >/dev/null; echo old"]).assert_exit(0);
    scratch
}

/// Runs a script that stops at its first failure. `await COMMAND` waits until that succeeds.
#[track_caller]
fn script(scratch: &Scratch, lines: &str) -> String {
    let prelude = r#"set -e; P=$PINBALL; await() { until "$@" 2>/dev/null; do sleep 0.02; done; }
        fails() { local status=0; "${@:2}" || status=$?; [ $status = $1 ]; }"#;
    scratch.shell(&format!("{prelude}\n{lines}")).assert_exit(0).stdout()
}

#[test]
fn force_replaces_a_pinball_only_with_a_finished_one() {
    let scratch = recorded();
    let lines = "
        mkfifo go
        $P record --force -o run -- sh -c 'touch started; read _ <go; echo new' >/dev/null &
        await test -e started
        $P replay run
        fails 125 $P record --force -o run -- true
        echo >go; wait $!
        $P replay run
        (ulimit -f 4000; fails 125 $P record --force -o run -- head -c 9M /dev/urandom >/dev/null)
        rm -r run.tmp-*
        fails 2 $P slice run --start 1 --length 9 -o run --force
        $P record --force -o run --until-failure 2 -- true
        $P slice run --start 1 --length 9 -o part
        fails 2 $P slice run --start absent --length 9 -o part --force
        $P verify part >/dev/null; $P replay run; ls";
    assert_eq!(script(&scratch, lines), "old\nnew\nnew\ngo\npart\nrun\nstarted\n");
}

#[test]
fn force_leaves_a_running_recording_alone() {
    let lines = "
        mkfifo go; echo nop >a.s
        $P record -o live -- sh -c 'touch started; read _ <go; echo live' >/dev/null &
        await test -e started
        fails 125 $P record --force -o live -- true 2>said; grep -c 'still being written' said
        fails 2 $P slice run --start 1 --length 9 -o live --force
        fails 2 $P snippet a.s -o live --force
        echo >go; wait $!; $P replay live";
    assert_eq!(script(&recorded(), lines), "1\nlive\n");
}

#[test]
fn no_output_lands_in_a_pinball_or_on_an_input() {
    let scratch = recorded();
    let files =
        "ln -s run/pages link; printf 'T:1:9\\n' >a.weights; echo a,0,1,5,9,1 >r.csv; ls run";
    let before = script(&scratch, files);
    for (command, status, cause) in [
        ("trace run --format memory -o run/pages", 2, "inside the pinball"),
        ("bbv run -o link", 2, "inside the pinball"),
        ("profile run --view memory --html run/manifest.json", 2, "inside the pinball"),
        ("profile run --view hotspots --html a --callgrind ./a", 2, "the same file"),
        ("simpoint a.weights -o run/a", 2, "inside the pinball"),
        ("simpoint a.weights -o a", 2, "is the input"),
        ("slice run --start 1 --length 9 -o run/part", 2, "inside the pinball"),
        ("slice run --regions r.csv -o run", 2, "inside the pinball"),
        ("pinpoints --from run -o run/a/b", 2, "inside the pinball"),
        ("man -o run", 2, "inside the pinball"),
        ("record -o run/inner -- true", 125, "inside the pinball"),
    ] {
        scratch.shell(&format!("$PINBALL {command}")).assert_exit(status).assert_says(cause);
    }
    assert_eq!(script(&scratch, "$P verify run >/dev/null; ls run"), before);
}

#[test]
fn an_interrupted_command_leaves_nothing() {
    let scratch = Scratch::new();
    let lines = "
        $P record -o run -- awk 'BEGIN { for (i = 0; i < 3e6; i++) n += i }'
        echo old >out
        for signal in TERM KILL; do
            for command in 'bbv run --slice-size 20' 'trace run --format instructions'; do
                $P $command -o out &
                await sh -c \"find -L /proc/$!/fd -type f -links 0 -size +1 | xargs -r readlink | grep -q $PWD\"
                kill -$signal $!; wait $! || true
            done
        done 2>/dev/null
        mkfifo a.s; mkdir bin; printf '#!/bin/sh\ntouch started; exec cat a.s' >bin/as; chmod +x bin/as
        echo nop >b.s; PATH=$PWD/bin:$PATH $P snippet b.s -o snippet &
        await test -e started
        kill -TERM $!; wait $! || true; echo >a.s; rm -r bin ?.s started
        cat out; ls";
    assert_eq!(script(&scratch, lines), "old\nout\nrun\n");
}

#[test]
fn every_result_is_as_private_as_the_pinball() {
    let lines = "
        umask 0
        $P bbv run --slice-size 50k -o a.bb.xz; $P simpoint a.bb.xz -o a
        $P trace run --format memory --length 9 -o t
        $P profile run --view hotspots --html h --callgrind c >/dev/null
        for name in a b; do printf 'program_name: p\ninput_name: %s\ncommand: true' $name >$name.cfg; done
        $P pinpoints -o suite --cfg a.cfg b.cfg --trace champsim --check >/dev/null
        $P slice run --regions suite/p.a/pinpoints.csv -o regions
        rm *.cfg; find . -mindepth 1 '(' -perm /077 -o -name '*.tmp-*' ')'; find . -type f | wc -l";
    let files: u32 = script(&recorded(), lines).trim().parse().unwrap();
    assert!(files > 40);
}

#[test]
fn an_output_may_be_a_pipe_or_an_open_descriptor() {
    let lines = "
        trace() { $P trace run --format instructions --length 2 -o $1; }
        echo first >log; trace /dev/stdout >>log; trace >(wc -l); wait $!; trace /dev/null; wc -l <log";
    assert_eq!(script(&recorded(), lines), "3\n4\n");
}

#[test]
fn a_full_or_closed_stream_is_no_panic() {
    let scratch = recorded();
    fs::write(scratch.path("a.s"), "# LLVM-EXEGESIS-UNKNOWN\nnop\n").unwrap();
    fs::write(scratch.path("r.csv"), "region,cpi,remark\n1,1,fine\n").unwrap();
    // Each of these has something to say on stderr, and succeeds all the same.
    for command in [
        "bbv run -o a.bb",
        "simpoint a.bb -o a",
        "slice run --start 1 --length 9G -o part --force",
        "trace run --format memory --function absent -o t",
        "pinpoints -o out --from run",
        "combine out r.csv",
        "snippet a.s -o snippet --force",
        "-replay -replay:basename run -unknown",
        "record --force -o none --until-failure 1 -- true",
    ] {
        script(&scratch, &format!("$P {command} 2>/dev/full; $P {command} 2>&-"));
    }
    for command in [
        "--help",
        "info run",
        "dump run",
        "verify run",
        "replay run",
        "bbv run -o -",
        "profile run --view threads",
        "translate run --at 9",
        "pinpoints -o out --from run",
        "combine out r.csv",
        "snippet a.s -o snippet --force",
        "completions bash",
        "man",
    ] {
        scratch
            .shell(&format!("$PINBALL {command} >/dev/full"))
            .assert_exit(2)
            .assert_says("No space");
    }
}

#[test]
fn under_a_shell_the_busiest_process_is_taken_and_named() {
    let scratch = recorded();
    for command in [
        "bbv run -o - @",
        "profile run --view hotspots --no-time --json @",
        "trace run --format instructions --start 500k --length 9 -o - @",
        "slice run --start 500k --length 9 -o part --force @ && $PINBALL info part --json",
    ] {
        let run = |option| {
            scratch.shell(&format!("$PINBALL {}", command.replace('@', option))).assert_exit(0)
        };
        let (default, chosen) =
            (run("").assert_says("process 1 (seq 20000) is taken"), run("--process 1"));
        assert!(default.stdout() == chosen.stdout() && chosen.stderr().is_empty(), "{command}");
    }
}

#[test]
fn a_huge_wrong_file_is_refused_within_a_cap_on_memory() {
    let scratch = recorded();
    let files = "yes T | head -c 100M | gzip -1 >bomb.bb.gz || true; head -c 40M /dev/zero | gzip -1 >line.bb.gz
        yes a | head -c 15M >rows.csv || true; yes a, | tr -d '\\n' | head -c 15M >columns.csv || true";
    script(&scratch, &format!("{files}; $P pinpoints -o out --from run"));
    for (command, cause) in [
        ("simpoint bomb.bb.gz -o a", "2,000,000 slices"),
        ("simpoint line.bb.gz -o a", "a line is over the limit"),
        ("combine out rows.csv", "1,000,000 lines"),
        ("combine out columns.csv", "200,000 columns"),
        ("slice run --regions rows.csv -o a", "1,000,000 lines"),
        ("pinpoints -o a --cfg /dev/zero", "over the limit"),
    ] {
        scratch
            .shell(&format!("ulimit -d 600000; $PINBALL {command}"))
            .assert_exit(2)
            .assert_says(cause);
    }
}
