//! `pinpoints` with several configuration files.

use std::fs;

use serde_json::{Value, json};

use crate::support::Scratch;

fn configure(scratch: &Scratch, file: &str, name: &str, command: &str) {
    fs::create_dir_all(scratch.path(file).parent().unwrap()).unwrap();
    let text = format!("[Parameters]\nprogram_name: {name}\ninput_name: ref\ncommand: {command}\n");
    fs::write(scratch.path(file), text).unwrap();
}

fn members(scratch: &Scratch, suite: &str) -> Value {
    serde_json::from_slice(&fs::read(scratch.path(suite).join("suite.json")).unwrap()).unwrap()
}

#[test]
fn each_member_runs_in_its_own_directory_and_one_can_be_tried_again() {
    let scratch = Scratch::new();
    configure(&scratch, "spec/a/config.cfg", "a", "./program <input >output");
    configure(&scratch, "spec/b/config.cfg", "b", "./program input >output");
    configure(&scratch, "spec/c/config.cfg", "c", "cat input >output");
    scratch
        .shell("for it in a b c; do echo $it >spec/$it/input; done; cp /bin/cat spec/a/program")
        .assert_exit(0);
    let all = scratch.shell("$PINBALL pinpoints -o suite --jobs 2 --cfg spec/*/config.cfg");
    all.assert_exit(1).assert_says("b.ref: it ended with exit status: 1 in the phase log");
    let again = "cp /bin/cat spec/b/program; $PINBALL pinpoints -o suite --cfg spec/b/config.cfg";
    scratch.shell(again).assert_exit(0);
    assert_eq!(scratch.shell("cat spec/*/output").stdout(), "a\nb\nc\n");
    let (members, page) =
        (members(&scratch, "suite"), fs::read_to_string(scratch.path("suite/report.html")));
    assert_eq!(page.unwrap().matches(">passed<").count(), 3);
    for (member, name) in members.as_array().unwrap().iter().zip(["a.ref", "b.ref", "c.ref"]) {
        assert_eq!((&member["path"], &member["failure"]), (&json!(name), &Value::Null));
        assert!(member["instructions"].as_u64() > Some(0) && member["regions"][0].is_object());
        assert!(member["phases"].as_array().unwrap().iter().all(|it| it["seconds"].is_f64()));
    }
}

#[test]
fn tracing_cfg_among_the_files_holds_their_defaults() {
    let scratch = Scratch::new();
    configure(&scratch, "a.cfg", "a", "true");
    configure(&scratch, "b.cfg", "b", "true");
    fs::write(scratch.path("tracing.cfg"), "[Parameters]\nslice_size: 20000\nnum_cores: 4\n")
        .unwrap();
    let suite = scratch.shell("$PINBALL pinpoints -o suite --cfg *.cfg");
    suite.assert_exit(0).assert_says("num_cores is not honoured");
    let members = members(&scratch, "suite");
    let lengths = members.as_array().unwrap().iter().map(|it| &it["regions"][0]["length"]);
    assert!(lengths.eq([&json!(20000); 2]));
}

#[test]
fn a_member_that_fills_the_disk_leaves_room_for_the_others() {
    let scratch = Scratch::new();
    if !scratch.shell("unshare -rm mount -t tmpfs none .").0.status.success() {
        return eprintln!("skipped: it needs a mount namespace");
    }
    configure(&scratch, "a.cfg", "a", "head -c 30M /dev/urandom >/dev/null");
    configure(&scratch, "b.cfg", "b", "true");
    let lines = "mkdir disk; mount -t tmpfs -o size=12M none disk
        $PINBALL pinpoints -o disk/suite --jobs 2 --cfg a.cfg b.cfg
        $PINBALL pinpoints -o disk/one --until cluster -- true 2>/dev/null >&2
        head -c 12M /dev/zero >disk/filler 2>/dev/null; truncate -s -60K disk/filler
        $PINBALL pinpoints -o disk/one -- true";
    let ran = scratch.run("unshare", &["-rm", "sh", "-c", lines]).assert_exit(1);
    assert!(ran.stdout().starts_with("a.ref: failed\nb.ref: passed"), "{}", ran.stdout());
    let last = ran.stderr().lines().last().unwrap().to_owned();
    assert!(
        last.starts_with("slice") && last.contains("disk is full") && !last.contains("record"),
        "{last}"
    );
}

/// Runs each job at once, and numbers them from 1. The first job of the member `broken` fails.
const SBATCH: &str = r#"#!/bin/sh
    case "$*" in *broken*) cat >/dev/null;; *) sh >&2;; esac
    echo >>jobs; wc -l <jobs"#;
/// Job 2 is in a hidden partition, and was cancelled. All others have been forgotten.
const SQUEUE: &str = r#"#!/bin/sh
    case " $* " in *" --all "*) [ -e hides ] && echo 2 CANCELLED;; esac; true"#;

#[test]
fn slurm_jobs_that_are_hidden_or_forgotten_are_judged_by_how_they_ended() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("sbatch"), SBATCH).unwrap();
    std::fs::write(scratch.path("squeue"), SQUEUE).unwrap();
    configure(&scratch, "good.cfg", "good", "seq 20000");
    configure(&scratch, "broken.cfg", "broken", "seq 20000");
    let run = |files: &str| {
        scratch.shell(&format!(
            "chmod +x sbatch squeue; rm -f jobs
            PATH=$PWD:$PATH $PINBALL pinpoints -o suite --slice-size 100k --executor slurm --cfg {files}"
        ))
    };
    run("good.cfg broken.cfg").assert_exit(1).assert_says("Slurm has forgotten");
    run("good.cfg").assert_exit(0);
    scratch.shell("touch hides");
    run("good.cfg").assert_exit(1).assert_says("CANCELLED");
}
