//! `verify`, `info` and `dump`, through the real binary.

use std::path::Path;
use std::process::Command;

use pinball_format::event::{Ending, Event, Kind, Outcome, Start, Syscall, Task, Topic};
use pinball_format::{Header, WriteOptions, Writer};
use serde_json::{Value, json};

const CLEARS_THE_SCREEN: &str = "\x1b[2J\u{9b}2J";

fn write_pinball(dir: &Path) {
    let header = Header { command: vec![CLEARS_THE_SCREEN.into()], ..Header::default() };
    let mut writer = Writer::create(dir, header, WriteOptions::default()).unwrap();
    let start =
        Start { task: Task::default(), tid: 1, count: 0, forked: false, chain: 0, components: 3 };
    let (path, outcome) = (CLEARS_THE_SCREEN.as_bytes(), Outcome::Returned { result: -2, r11: 0 });
    for (ran, kind) in [
        (0, Kind::Start(start)),
        (9, Kind::Syscall(Syscall { number: 2, arity: 2, arguments: [16; 6], path, outcome })),
        (0, Kind::Note { topic: Topic::Denied, text: CLEARS_THE_SCREEN }),
        (0, Kind::End(Ending::Code(1))),
    ] {
        writer.append(0, &Event { ran, at_call: false, digest: None, kind }).unwrap();
    }
    writer.finish(None).unwrap();
}

#[test]
fn a_failed_program_and_a_damaged_pinball_are_told_apart() {
    let root = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pinball"));
        let output = command.args(line.split(' ')).current_dir(&root).output().unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        assert!(!stdout.contains(['\x1b', '\u{9b}']), "{line} is not escaped");
        (output.status.code().unwrap(), stdout)
    };
    let json = |line, index| -> Value {
        serde_json::from_str(run(line).1.lines().nth(index).unwrap()).unwrap()
    };
    write_pinball(&root.path().join("good"));
    write_pinball(&root.path().join("bad"));
    std::fs::write(root.path().join("bad/0.address"), "").unwrap();

    let verdict = "good: complete, 10 instructions; the program exited with status 1\n";
    assert_eq!(run("verify good --expect-exit 1"), (0, verdict.into()));
    assert_eq!(run("verify good --expect-exit 0").0, 3);
    assert_eq!(run("verify good bad --expect-exit 0").0, 1);
    assert_eq!(["verify none", "info .", "dump good --process 5"].map(|it| run(it).0), [2; 3]);
    assert_eq!(json("verify good bad --json", 1)["problems"][0]["code"], "empty-address-file");

    let info = json("info good --json", 0);
    assert_eq!(
        (&info["exit"], &info["command"][0]),
        (&json!({"code": 1}), &json!(CLEARS_THE_SCREEN))
    );
    assert_eq!(json("info bad --json", 0)["complete"], false);
    assert!(run("info good").1.contains("denied"));
    assert!(run("dump good").1.contains("open(0x10, 0x10)"));
    let call = json("dump good --json", 1);
    assert_eq!(
        [&call["name"], &call["errno"], &call["count"]],
        [&json!("open"), &json!("ENOENT"), &json!(10)]
    );
}
