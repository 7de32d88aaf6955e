//! The user's cache of translations and compressed pieces changes nothing but the time.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::support::{Ran, Scratch};

/// Prints its constant, or with an argument counts that constant's bits with `popcnt`.
const SOURCE: &str = r#"
    #include <stdio.h>
    int main(int argc, char **argv) {
        long value = VALUE;
        for (int i = 1; i < argc; i++) asm volatile("crc32q %0, %0; popcnt %0, %0" : "+r"(value));
        printf("%ld\n", value);
    }"#;

/// Runs a script with a cache of its own.
fn with_cache(scratch: &Scratch, script: &str) -> Ran {
    scratch.shell(&format!("set -e; export PINBALL_CACHE=$PWD/cache; {script}")).assert_exit(0)
}

/// Records and replays a command, and returns what `info` says of it.
fn round_trip(scratch: &Scratch, command: &str, output: &str) -> Value {
    let script = format!("$PINBALL record --force -o run -- {command}; $PINBALL replay run");
    assert_eq!(with_cache(scratch, &script).stdout(), output.repeat(2));
    scratch.pinball(&["info", "--json", "run"]).json()
}

fn entries(scratch: &Scratch) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(scratch.path("cache")).unwrap().map(|it| it.unwrap().path());
    let mut all: Vec<_> = paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect();
    all.sort();
    all
}

#[test]
fn a_warm_a_damaged_and_a_stale_cache_give_the_same_recording() {
    let scratch = Scratch::new();
    let program = scratch.compile("constant", "-O1 -DVALUE=41", SOURCE);
    let cold = round_trip(&scratch, &program, "41\n");
    let report = with_cache(&scratch, "$PINBALL cache --json").json();
    assert_eq!(report["translations"]["entries"], 1);
    assert!(report["pieces"]["entries"].as_u64() > Some(0));

    let warm = round_trip(&scratch, &program, "41\n");
    assert!(cold["instructions"].as_u64() > Some(1000));
    assert_eq!(warm["instructions"], cold["instructions"]);
    for (path, mut bytes) in entries(&scratch) {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 0x10;
        fs::write(path, bytes).unwrap();
    }
    assert_eq!(round_trip(&scratch, &program, "41\n")["instructions"], cold["instructions"]);

    scratch.compile("constant", "-O1 -DVALUE=42", SOURCE);
    round_trip(&scratch, &program, "42\n");
    let without = with_cache(&scratch, "$PINBALL cache --clear >&2; $PINBALL replay run");
    assert_eq!(without.stdout(), "42\n");
    assert_eq!(with_cache(&scratch, "$PINBALL cache --json").json()["bytes"], 0);
}

#[test]
fn a_pinball_lists_the_features_of_its_own_run() {
    let scratch = Scratch::new();
    let program = scratch.compile("constant", "-O1 -DVALUE=0", SOURCE);
    let uses_popcnt = |arguments: &str| {
        round_trip(&scratch, &format!("{program} {arguments}"), "0\n");
        let manifest = fs::read(scratch.path("run/manifest.json")).unwrap();
        let manifest: Value = serde_json::from_slice(&manifest).unwrap();
        manifest["header"]["cpu"]["needed"].as_array().unwrap().contains(&"popcnt".into())
    };
    assert_eq!(["twice over", "", "once"].map(uses_popcnt), [true, false, true]);
}

#[test]
fn a_replay_leaves_the_cache_alone() {
    let scratch = Scratch::new();
    scratch.record(&["sh", "-c", "ls; ls; ls"]).assert_exit(0);
    round_trip(&scratch, "true", "");
    let before = entries(&scratch);
    with_cache(&scratch, "$PINBALL replay run");
    assert!(entries(&scratch) == before);
}

#[test]
fn runs_share_a_small_cache_at_once() {
    let scratch = Scratch::new();
    let script = "export PINBALL_CACHE_MB=3
        seq 12 | xargs -P12 -I{} $PINBALL record -o run{} -- sh -c 'seq {} | tail -1' | sort -n
        seq 12 | xargs -I{} $PINBALL replay run{}";
    let numbers: String = (1..=12).map(|it| format!("{it}\n")).collect();
    assert_eq!(with_cache(&scratch, script).stdout(), numbers.repeat(2));
    let bytes = with_cache(&scratch, "$PINBALL cache --json").json()["bytes"].as_u64().unwrap();
    assert!((1..=3 << 20).contains(&bytes), "{bytes}");
}

#[test]
fn a_cache_that_is_off_or_open_to_others_is_not_used() {
    let scratch = Scratch::new();
    with_cache(&scratch, "mkdir -m 777 cache");
    round_trip(&scratch, "echo a", "a\n");
    assert!(entries(&scratch).is_empty());
    let shown = scratch.shell("PINBALL_CACHE=$PWD/cache $PINBALL cache");
    shown.assert_exit(2).assert_says("chmod go-w");

    for cache in ["off", "/proc/nowhere"] {
        let script =
            format!("HOME=$PWD PINBALL_CACHE={cache} $PINBALL record --force -o run echo b");
        assert_eq!(scratch.shell(&script).assert_exit(0).stdout(), "b\n");
    }
    assert!(!scratch.path(".cache").exists());
}

/// Its two segments of code call each other directly, as those of a program laid out by BOLT do.
/// It is too large to be stored whole. With an argument it rewrites the far one's constant.
const TWO_SEGMENTS: &str = r#"
    #include <stdio.h>
    #include <sys/mman.h>
    const char filler[9 << 20] = {1};
    int twice(int value) { return 2 * value; }
    int far(void);
    __asm__(".pushsection .far, \"ax\"; far: mov $" VALUE ", %edi; jmp twice; .popsection");
    int main(int argc, char **argv) {
        for (int round = 0; round < 2; round++) {
            printf("%d ", far());
            if (argc > 1 && mprotect(far, 4096, PROT_READ | PROT_WRITE | PROT_EXEC) == 0)
                ((volatile char *)far)[1] = 5;
        }
    }"#;

#[test]
fn code_that_is_linked_across_segments_follows_a_change_in_either() {
    let scratch = Scratch::new();
    for value in [1, 1, 3, 3] {
        let flags = "-O0 -no-pie -Wl,--section-start=.far=0x4000000";
        let source = format!("#define VALUE \"{value}\"\n{TWO_SEGMENTS}");
        let (program, n) = (scratch.compile("segments", flags, &source), 2 * value);
        let command = format!("sh -c '{program}; {program}; {program} rewrite; {program}; true'");
        let output = format!("{n} {n} {n} {n} {n} 10 {n} {n} ");
        round_trip(&scratch, &command, &output);
        let alone = scratch.shell("PINBALL_CACHE=off $PINBALL replay run").assert_exit(0);
        assert_eq!(alone.stdout(), output);
    }
}

#[test]
fn nothing_is_kept_of_what_a_process_maps_after_it_has_given_up_rights() {
    let scratch = Scratch::new();
    let source = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <sched.h>
        int main(int argc, char **argv) {
            if (argc > 1) unshare(0);
            return !dlopen("libm.so.6", RTLD_NOW);
        }"#;
    let program = scratch.compile("confined", "-O1", source);
    let kept = |arguments: &str| {
        round_trip(&scratch, &format!("{program} {arguments}"), "");
        let report = with_cache(&scratch, "$PINBALL cache --json; rm -r cache").json();
        ["translations", "pieces"].map(|kind| report[kind]["entries"].as_u64().unwrap())
    };
    let (free, confined) = (kept(""), kept("confine"));
    assert_eq!((free[0], confined[0]), (1, 0));
    assert!(confined[1] < free[1], "{confined:?} {free:?}");
}
